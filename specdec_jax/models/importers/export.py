"""Writes a fine-tuned model as a checkpoint of the family that it came from.

An importer only moves numbers about. So if it is given each number's own place in the checkpoint,
it tells where each of our weights belongs, and no family needs an exporter of its own.
"""

from typing import Any

import numpy as np

from specdec_jax.models.importers.checkpoint import Checkpoint
from specdec_jax.models.importers.families import import_model
from specdec_jax.models.importers.generation_config import stored_settings

_TABLES = ("shared.weight", "embed_tokens.weight", "lm_head.weight", "lm_head.out_proj.weight")


class _Places(Checkpoint):
    """Gives the places of a tensor's numbers, counted through all the tensors asked for so far."""

    def __init__(self, real: Checkpoint):
        vars(self).update(vars(real))
        self._real, self.asked = real, list[tuple[str, np.ndarray]]()

    def differ(self, name: str, other: str) -> bool:
        return self._real.differ(name, other)

    def tensor(self, name: str) -> np.ndarray:
        first, value = sum(own.size for _, own in self.asked), self._real.tensor(name)
        self.asked.append((name, value))
        return np.arange(first, first + value.size).reshape(value.shape)


def tensors_of(weights: dict[str, np.ndarray], original: Checkpoint) -> dict[str, np.ndarray]:
    """Our float32 `weights`, under the names and in the shapes that `original` has."""
    places, tensors = _Places(original), {}
    fetch = import_model(places)[1]
    for name, value in weights.items():
        places.asked = []
        where = fetch(name, value.shape, "normal")
        if not places.asked:  # it is computed, as sinusoids are
            continue
        numbers = np.concatenate([own.ravel() for _, own in places.asked], dtype=np.float32)
        numbers[where] = value
        for stored, own in places.asked:
            tensors[stored], numbers = numbers[: own.size].reshape(own.shape), numbers[own.size :]
    # A table that was stored twice is one array in our model. transformers may read either copy.
    tables = [name for name in original.tensors if name.endswith(_TABLES)]
    for name in [name for name in tables if name not in tensors]:
        if twins := [
            twin for twin in tables if twin in tensors and not original.differ(twin, name)
        ]:
            tensors[name] = tensors[twins[0]]
    return tensors


def config_of(original: Checkpoint) -> dict[str, Any]:
    types = {key: "float32" for key in ("dtype", "torch_dtype") if key in original.config}
    return original.config | types


def generation_config_of(original: Checkpoint, changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the original's generation config with these changes, and nothing else changed."""
    settings = stored_settings(original) | changes
    if changes:
        # With this mark, transformers 4 may rebuild the settings from config.json and lose ours.
        settings.pop("_from_model_config", None)
    return settings
