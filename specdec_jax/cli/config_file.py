"""Reads a YAML config as flags, so that it gets the command line's types and checks."""

import difflib
from pathlib import Path

import yaml

from specdec_jax.data.stored import check_version
from specdec_jax.data.text import decode_utf8
from specdec_jax.errors import SpecDecError, require

FORMAT_VERSION = 1


def read_flags(path: Path, known: list[str]) -> dict[str, str]:
    """The file's values as text, each under one of the `known` names."""
    try:
        values = yaml.safe_load(decode_utf8(path.read_bytes(), str(path)))
    except yaml.YAMLError as error:
        raise SpecDecError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(values, dict), f"{path} must hold lines of the form `key: value`")
    check_version(values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    flags = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise SpecDecError(f"{path} has the unknown key {key!r}; the nearest is {nearest!r}")
        require(
            not isinstance(value, dict | list | bool),
            f"{path}: {key} must be a number or text; put text in quotes",
        )
        if value is not None:
            flags[name] = str(value)
    return flags
