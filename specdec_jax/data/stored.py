"""Small JSON records that carry a format version."""

import json
from typing import Any

from specdec_jax.data.paths import Path, write_whole
from specdec_jax.data.text import read_json
from specdec_jax.errors import require


def check_version(found: object, newest: int, where: object) -> None:
    require(
        found in range(1, newest + 1),
        f"{where} has format version {found}, but this release reads up to version {newest}; "
        "upgrade specdec_jax",
    )


def read_record(path: Path, newest: int) -> tuple[dict[str, Any], int]:
    """The record, and its version."""
    record = read_json(path)
    version = record.pop("format_version", None)
    check_version(version, newest, path)
    return record, version


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": version, **record}, indent=2, default=str)
    write_whole(path, f"{text}\n".encode())
