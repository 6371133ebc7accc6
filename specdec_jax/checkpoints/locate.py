"""Finds the folder of a trained drafter, on the disk or on the hub. This module imports no JAX."""

import os
import re

from specdec_jax.drafters.card import BUNDLED, CARD, WEIGHTS, holds_drafter
from specdec_jax.files.paths import Path, path_of
from specdec_jax.options.decoding import HubOptions


def locate(name: str | os.PathLike[str], hub: HubOptions | None = None) -> Path:
    """Returns a drafter's folder. It tries a path, then a bundled name, then a hub id."""
    folder = path_of(name)
    if folder.exists():
        return folder
    if holds_drafter(BUNDLED / folder):
        return BUNDLED / folder
    if is_hub_id(name):
        from specdec_jax.checkpoints.repository import Repository

        if (repository := Repository(os.fspath(name), hub)).find(CARD):
            return repository.file(WEIGHTS).parent
    return folder


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """Returns whether a name is a hub id, like `owner/name`.

    If there is a local folder called `owner`, the name is taken for a mistyped path.
    """
    found = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@.+)?", os.fspath(name))
    return bool(found and not Path(found[1]).is_dir())
