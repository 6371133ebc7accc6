"""Reads a YAML config as flags, so that it gets the command line's types and checks."""

import dataclasses
import typing
from typing import Any

import yaml

from specdec_jax.data.paths import Path
from specdec_jax.data.stored import check_version
from specdec_jax.data.text import decode_utf8
from specdec_jax.errors import SpecDecError, flag, nearest, require

FORMAT_VERSION = 1


def read_yaml(path: Path) -> dict[Any, Any]:
    try:
        values = yaml.safe_load(decode_utf8(path.read_bytes(), str(path)))
    except yaml.YAMLError as error:
        raise SpecDecError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(values, dict), f"{path} must hold lines of the form `key: value`")
    check_version(values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    return values


def checked(values: dict[Any, Any], where: object, *configs: type) -> dict[str, Any]:
    """The values that are set, each under the name of a field of one of the dataclasses."""
    types = {field.name: field.type for config in configs for field in dataclasses.fields(config)}
    settings = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        require(
            name in types,
            f"{where} has the unknown key {key!r}; the nearest is {nearest(name, types)!r}",
        )
        if types[name] is bool:
            require(isinstance(value, bool), f"{where}: {key} must be true or false")
        elif not (isinstance(value, list) and typing.get_origin(types[name]) is tuple):
            require(
                not isinstance(value, dict | list | bool),
                f"{where}: {key} must be a number or text; put text in quotes",
            )
        if value is not None:
            settings[name] = value
    return settings


def as_flags(values: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in values.items():
        if isinstance(value, bool):
            flags += [flag(name)] * value
        elif isinstance(value, list):
            flags += [flag(name), *map(str, value)]
        else:
            flags.append(f"{flag(name)}={value}")
    return flags
