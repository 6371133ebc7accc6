"""Small JSON records that carry a format version."""

import json
from collections.abc import Container, Mapping
from typing import Any

from specdec_jax.errors import SpecDecError, flag, require, shown
from specdec_jax.files.encoding import read_json
from specdec_jax.files.paths import Path, write_whole

_LARGEST_RECORD = 10_000_000  # bytes


def check_version(found: object, newest: int, where: object, oldest: int = 1) -> None:
    require(
        found in range(oldest, newest + 1),
        f"{where} has format version {shown(found)}, but this release reads versions {oldest} to "
        f"{newest}; a later one needs an upgrade of specdec_jax",
    )


def read_record(path: Path, newest: int, oldest: int = 1) -> tuple[dict[str, Any], int]:
    """The record, and its version."""
    record = read_json(path)
    version = record.pop("format_version", None)
    check_version(version, newest, path, oldest)
    return record, version


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": version, **record}, indent=2, default=str)
    write_whole(path, f"{text}\n".encode())


def is_record(path: Path, key: str) -> bool:
    """Whether we wrote this file, which is so if it is JSON with a format version and this key."""
    if not path.exists() or path.is_dir() or path.stat().length > _LARGEST_RECORD:
        return False
    try:
        return {"format_version", key} <= read_json(path).keys()
    except SpecDecError:
        return False


def differences(old: Mapping[str, Any], new: Mapping[str, Any], free: Container[str] = ()) -> str:
    """Names each setting that both have and that has changed, except the `free` ones."""
    flags = {"fingerprint": "model", "digest": "model"}
    changed = {
        flag(flags.get(name, name)): f"was {value!r} and is now {new[name]!r}"
        for name, value in old.items()
        if name not in free and value != new.get(name, value)
    }
    return "; ".join(map(" ".join, changed.items()))
