"""Small JSON records that carry a format version."""

import json
from pathlib import Path
from typing import Any

from specdec_jax.data.text import read_json
from specdec_jax.errors import require


def check_version(found: object, known: int, where: object) -> None:
    require(
        found == known,
        f"{where} has format version {found}, but this release reads version {known}; "
        "upgrade specdec_jax",
    )


def read_record(path: Path, version: int) -> dict[str, Any]:
    record = read_json(path)
    check_version(record.pop("format_version", None), version, path)
    return record


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format_version": version, **record}, indent=2).encode() + b"\n")


def write_whole(path: Path, data: bytes) -> None:
    """Writes so that an interruption leaves the old file or the new one, never a part."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)
