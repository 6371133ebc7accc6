"""Reads a YAML config, whose keys are a command's flags."""

import itertools
import textwrap
import typing
from typing import Any, Literal

import yaml

from specdec_jax.errors import SpecDecError, explained, flag, require
from specdec_jax.files.encoding import decode_utf8
from specdec_jax.files.paths import Path, path_of
from specdec_jax.files.stored import check_version
from specdec_jax.options.checks import option_types, suggestion

FORMAT_VERSION = 1
_MOST_CHARACTERS, _MOST_VALUES = 100_000, 10_000


def parse_yaml(text: str, where: object) -> Any:
    """Parses YAML.

    Aliases let a few lines stand for billions of values, so it counts them first.
    """
    require(len(text) <= _MOST_CHARACTERS, f"{where} is over {_MOST_CHARACTERS:,} characters")
    try:
        waiting, count = [yaml.compose(text, yaml.SafeLoader)], 0
        while waiting:
            node, count = waiting.pop(), count + 1
            require(
                count + len(waiting) <= _MOST_VALUES,
                f"{where} holds over {_MOST_VALUES:,} values, with its aliases written out",
            )
            if isinstance(node, yaml.CollectionNode):
                paired = isinstance(node, yaml.MappingNode)
                waiting += itertools.chain.from_iterable(node.value) if paired else node.value
        values = yaml.safe_load(text)
        repr(values)  # This raises an error for a number that is too large to print.
        return values
    except SpecDecError:
        raise
    except Exception as error:  # Bad dates, huge numbers and deep nesting each raise another type.
        problem = textwrap.shorten(str(error), 300)
        raise SpecDecError(f"{where} is not valid YAML: {problem}") from error


def read_yaml(path: Path) -> dict[Any, Any]:
    values = parse_yaml(decode_utf8(path.read_bytes(), str(path)), path)
    require(isinstance(values, dict), f"{path} must hold lines of the form `key: value`")
    check_version(values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    return values


def checked(values: dict[Any, Any], where: object, *configs: type) -> dict[str, Any]:
    """Returns the values that are set, and refuses a key that none of the `configs` has."""
    types = {name: kind for config in configs for name, kind in option_types(config).items()}
    settings = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        require(name in types, f"{where} has the unknown key {key!r}; {suggestion(name, types)}")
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


def typed(config: type, values: dict[str, Any]) -> dict[str, Any]:
    """Converts values to their fields' types. YAML has no paths, and reads 1e-4 as text."""
    types = option_types(config)
    return {name: _converted(name, value, types[name]) for name, value in values.items()}


def _converted(name: str, value: Any, kind: Any) -> Any:
    origin, choices = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in choices:
        return _converted(name, value, choices[0])
    if origin is tuple:
        listed = value if isinstance(value, list | tuple) else [value]
        return tuple(_converted(name, each, choices[0]) for each in listed)
    if origin is Literal:
        require(value in choices, f"{flag(name)} must be {' or '.join(choices)}, not {value!r}")
        return value
    with explained(f"{flag(name)} has a value of the wrong kind"):
        if kind is bool:
            return value
        if kind is Path:
            return path_of(str(value))
        return kind(str(value))
