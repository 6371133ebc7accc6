"""Calls a function that the user names as `package.module:name`, for a model or a drafter.

Only a command's flags or a config may name code. A stored record or a download never does.
"""

import importlib
import os
import re
import sys
from typing import Any

from specdec_jax.errors import SpecDecError, first_line, flag, require
from specdec_jax.files.paths import Path
from specdec_jax.options.decoding import LoadOptions

_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def names_code(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and not Path(name).exists()


def call_named(name: str) -> Any:
    """Imports the module, from the working folder too, and calls the function with no arguments."""
    module_name, _, function_name = name.partition(":")
    if os.getcwd() not in sys.path:  # noqa: PTH109
        sys.path.append(os.getcwd())  # noqa: PTH109
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise SpecDecError(
            f"cannot import {module_name}, for {name}: {first_line(error)}"
        ) from error
    function = getattr(module, function_name, None)
    require(
        callable(function), f"{module_name} has no function {function_name}, which {name} names"
    )
    return function()  # type: ignore[misc]


def require_no_load_options(name: str, options: object) -> None:
    """Refuses the flags that say how to load a checkpoint, since the function makes the model."""
    for option in ("revision", "dtype", "quantize", "kernels"):
        default = getattr(LoadOptions(), option)
        require(
            getattr(options, option, default) == default,
            f"{flag(option)} has no effect on the model that {name} makes; set it there",
        )
