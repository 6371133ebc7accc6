"""Decodes UTF-8 and JSON, with errors that say which input is at fault."""

import json
from typing import Any

from specdec_jax.errors import SpecDecError, first_line, require
from specdec_jax.files.paths import Path


def decode_utf8(data: bytes, where: str) -> str:
    require(
        data.count(0) * 4 <= len(data),
        f"{where} is full of zero bytes, as UTF-16 is; save it as UTF-8",
    )
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SpecDecError(f"{where} is not UTF-8 ({error.reason}); save it as UTF-8") from error


def check_text(text: str, where: str) -> None:
    """Refuses a text with a lone surrogate, which no tokenizer can read."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SpecDecError(f"{where} holds half a character: {text[:60]!r}") from error


def read_json(path: Path) -> dict[str, Any]:
    return json_object(decode_utf8(path.read_bytes(), str(path)), str(path))


def json_object(text: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpecDecError(f"{where} is not valid JSON: {first_line(error)}") from error
    require(isinstance(record, dict), f"{where} is not a JSON object")
    return record
