"""Small JSON records that carry a format version."""

import dataclasses
import json
import types
import typing
from collections.abc import Container, Mapping
from typing import Any, Literal, TypeVar

from specdec_jax.errors import SpecDecError, flag, require, shown
from specdec_jax.files.encoding import read_json
from specdec_jax.files.paths import Path, write_whole

Fields = TypeVar("Fields")

_LARGEST_RECORD = 10_000_000  # This is in bytes.
_RECORD_START = b'{"format_version"'  # Apart from white space, every record starts like this.
_OF_THE_MODEL = "fingerprint", "digest"  # These checksums stand for --model in a message.
_TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "a JSON object",
    list: "a list",
    tuple: "a list",
    type(None): "null",
}


def check_version(found: object, newest: int, where: object, oldest: int = 1) -> None:
    require(
        found in range(oldest, newest + 1),
        f"{where} has format version {shown(found)}, but this release reads versions {oldest} to "
        f"{newest}; a later one needs an upgrade of specdec_jax",
    )


def read_record(path: Path, newest: int, oldest: int = 1) -> tuple[dict[str, Any], int]:
    """Returns the record and its version."""
    record = read_json(path)
    version = record.pop("format_version", None)
    check_version(version, newest, path, oldest)
    return record, version


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so those are written as null."""
    lenient = json.dumps({"format_version": version, **record}, default=str)
    text = json.dumps(json.loads(lenient, parse_constant=lambda word: None), indent=2)
    write_whole(path, f"{text}\n".encode())


def is_record(path: Path, key: str) -> bool:
    """Returns whether we wrote this file: it is JSON with a format version and this key."""
    if not path.exists() or path.is_dir() or path.stat().length > _LARGEST_RECORD:
        return False
    try:
        return {"format_version", key} <= read_json(path).keys()
    except SpecDecError:
        return False


def is_truncated_record(path: Path) -> bool:
    """Returns whether the file starts as our records do, but is not valid JSON."""
    if not path.exists() or path.is_dir() or path.stat().length > _LARGEST_RECORD:
        return False
    data = path.read_bytes()
    start = b"".join(data.split())[: len(_RECORD_START)]
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return _RECORD_START.startswith(start)
    return False


def check_types(record: Mapping[str, Any], declared: Mapping[str, Any], path: Path) -> None:
    """Refuses a record in which a field lacks the type that `declared` has for its name."""
    for name, value in record.items():
        if name in declared:
            require(
                _has_type(value, declared[name]),
                f"{path} is damaged: {name!r} must be {_described(declared[name])}, "
                f"not {shown(value)}",
            )


def as_dataclass(cls: type[Fields], record: Mapping[str, Any], path: Path) -> Fields:
    """Returns the record as a dataclass, and refuses an unknown, missing or mistyped field."""
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    for name in record:
        require(name in fields, f"{path} is damaged: it has the unknown field {shown(name)}")
    for name, field in fields.items():
        has_default = field.default is not dataclasses.MISSING
        require(name in record or has_default, f"{path} is damaged: it lacks the field {name!r}")
    check_types(record, typing.get_type_hints(cls), path)
    return cls(**record)


def _has_type(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_has_type(value, choice) for choice in arguments)
    if origin is Literal:
        return value in arguments
    if annotation is float:
        return type(value) in (int, float)
    return type(value) is (origin or annotation)  # `isinstance` would take true for a number.


def _described(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_described, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    return _TYPE_NAMES.get(origin or annotation, "absent")


def differences(old: Mapping[str, Any], new: Mapping[str, Any], free: Container[str] = ()) -> str:
    """Describes each setting that both have and that has changed, except the `free` ones.

    A name is an option's, or else a phrase that says what the setting is.
    """
    changes = {}
    for name, was in old.items():
        if name not in new or name in free:
            continue
        label = name if " " in name else flag("model" if name in _OF_THE_MODEL else name)
        if isinstance(was, dict) and isinstance(now := new[name], dict):
            for key in sorted({*was, *now}):
                if was.get(key) != now.get(key):
                    changes[f"{key} in {label}"] = was.get(key), now.get(key)
        elif was != new[name]:
            changes[label] = was, new[name]
    return "; ".join(f"{label} was {a!r} and is now {b!r}" for label, (a, b) in changes.items())
