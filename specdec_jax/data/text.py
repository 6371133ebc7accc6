"""Reads the user's files."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec_jax.errors import SpecDecError, require


def read_rows(path: Path | None, field: str | None = None) -> list[str]:
    """One text for each line of a file or of stdin; with `field`, that key of each JSON line.

    Only a newline ends a row. Spaces at the ends are dropped, and a blank line stays as "".
    """
    with open_rows(path, field) as rows:
        return list(rows)


@contextlib.contextmanager
def open_rows(path: Path | None, field: str | None = None) -> Iterator[Iterator[str]]:
    """The rows of `read_rows`, one at a time."""
    name = path or "standard input"
    with path.open("rb") if path else contextlib.nullcontext(sys.stdin.buffer) as lines:
        yield (_row(line, f"{name}, line {n}", field) for n, line in enumerate(lines, 1))


def _row(line: bytes, where: str, field: str | None) -> str:
    text = decode_utf8(line, where).strip()
    if field is None or not text:
        return text
    record = _json_object(text, where)
    require(field in record, f"{where} has no field {field!r}; it has: {', '.join(record)}")
    require(isinstance(record[field], str), f"{where}: the field {field!r} is not text")
    return record[field].strip()


def decode_utf8(data: bytes, where: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SpecDecError(f"{where} is not UTF-8 ({error.reason}); save it as UTF-8") from error


def read_json(path: Path) -> dict[str, Any]:
    return _json_object(decode_utf8(path.read_bytes(), str(path)), str(path))


def _json_object(text: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise SpecDecError(f"{where} is not valid JSON: {error.msg}") from error
    require(isinstance(record, dict), f"{where} is not a JSON object")
    return record
