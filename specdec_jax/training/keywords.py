"""Runs training from Python's keywords. Importing this module imports no JAX."""

import numbers
import os
import pathlib
import sys
import time
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from specdec_jax.errors import for_the_user, require
from specdec_jax.files.paths import Path, is_remote
from specdec_jax.options.checks import option_types, require_known
from specdec_jax.options.decoding import HostOptions
from specdec_jax.options.text_list import TextList
from specdec_jax.training import settings
from specdec_jax.training.run_kinds import CONFIGS

TRAIN_OPTIONS: dict[str, Any] = {"config": str} | {
    name: kind
    for config in CONFIGS.values()
    for name, kind in option_types(config).items()
    if name not in option_types(HostOptions)
}
_LOADED_BY_NAME = ("model", "start_from")


def train_from_keywords(keywords: Mapping[str, Any]) -> Path | pathlib.Path:
    """Does what `specdec train` does, and returns the output folder. None means "not given"."""
    started = time.monotonic()
    require_known(keywords, TRAIN_OPTIONS)
    values = {name: _checked(name, value) for name, value in keywords.items() if value is not None}
    config, given = settings.from_keywords(values)
    print(config.opening_line, file=sys.stderr, flush=True)

    from specdec_jax.training.start import run

    print(for_the_user(run(config, given, started)), file=sys.stderr)
    return config.output if is_remote(config.output) else pathlib.Path(config.output)


def _checked(name: str, value: Any) -> Any:
    """Returns a keyword's value, and refuses an object, which would be read as its `str`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return value
    if name in ("input", "target"):
        return TextList(name, value)
    if typing.get_origin(TRAIN_OPTIONS[name]) is tuple and isinstance(value, list | tuple):
        return value
    found = type(value).__name__
    require(
        name not in _LOADED_BY_NAME,
        f"{name} must be a hub id or a folder, not {found}; training loads the weights itself, "
        "so give the name that they were loaded from",
    )
    require(
        isinstance(value, numbers.Real | np.bool_), f"{name} must be a number or text, not {found}"
    )
    return value
