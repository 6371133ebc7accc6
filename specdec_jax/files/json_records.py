"""The user's JSON records, read and written again without a change to any value that JSON has."""

import base64
import collections
import datetime
import decimal
import json
from typing import Any

from specdec_jax.errors import SpecDecError, first_line, require


def parse_record(text: str, place: str) -> dict[str, Any]:
    def with_unique_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(items)
        if len(record) < len(items):
            [(key, _)] = collections.Counter(key for key, _ in items).most_common(1)
            raise SpecDecError(f"{place} has the key {key!r} more than once; keep one of them")
        return record

    try:
        record = json.loads(text, parse_float=_exact_number, object_pairs_hook=with_unique_keys)
    except SpecDecError:
        raise
    except (ValueError, RecursionError, ArithmeticError) as error:
        raise SpecDecError(f"{place} is not valid JSON: {first_line(error)}") from error
    require(isinstance(record, dict), f"{place} is not a JSON object")
    return record


def _exact_number(text: str) -> float | decimal.Decimal:
    """Returns a float, unless writing that float again would give another number."""
    exact, rounded = decimal.Decimal(text), float(text)
    return rounded if decimal.Decimal(repr(rounded)) == exact else exact


def to_json(value: Any, allow_nan: bool = False) -> str:
    """Does what `json.dumps` does, and also writes decimals and the types that Parquet has.

    JSON has no NaN or infinity, so those become null, unless `allow_nan` asks for Python's words.
    """
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=allow_nan)
    except (TypeError, ValueError):
        pass  # The json module cannot write some part of the value, so we go piece by piece.
    if isinstance(value, dict):
        items = [f"{to_json(key)}: {to_json(item, allow_nan)}" for key, item in value.items()]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join([to_json(item, allow_nan) for item in value]) + "]"
    if isinstance(value, float):
        return "null"
    if isinstance(value, decimal.Decimal):
        return str(value)
    if isinstance(value, bytes):
        return to_json(base64.b64encode(value).decode())
    if isinstance(value, datetime.date | datetime.time):
        return to_json(value.isoformat())
    return to_json(str(value))
