"""Writes a fine-tuned model as a checkpoint of the family that it came from.

An importer only slices, reshapes and joins tensors, and does no arithmetic. So if it is run on
tensors that hold indices in the place of values, its result tells where each of our weights belongs
in the checkpoint. That is why no family needs an exporter.
"""

from typing import Any

import numpy as np

from specdec_jax.checkpoints.checkpoint import Checkpoint
from specdec_jax.checkpoints.generation_settings import stored_settings
from specdec_jax.checkpoints.importers.families import family_of, import_model

# These end the names of the embedding tables and of the output head, which may be tied.
_TABLES = ("shared.weight", "embed_tokens.weight", "lm_head.weight", "lm_head.out_proj.weight")


class _IndexCheckpoint(Checkpoint):
    """A checkpoint whose tensors hold indices into the concatenation of all those in `asked`."""

    def __init__(self, real: Checkpoint):
        vars(self).update(vars(real))
        self._real = real
        self.asked: list[tuple[str, np.ndarray]] = []

    def differ(self, name: str, other: str) -> bool:
        return self._real.differ(name, other)

    def tensor(self, name: str) -> np.ndarray:
        first, value = sum(tensor.size for _, tensor in self.asked), self._real.tensor(name)
        self.asked.append((name, value))
        return np.arange(first, first + value.size).reshape(value.shape)


def tensors_of(weights: dict[str, np.ndarray], original: Checkpoint) -> dict[str, np.ndarray]:
    """Returns our float32 `weights` under the names, and in the shapes, that `original` has."""
    indexed, tensors = _IndexCheckpoint(original), {}
    _, fetch = import_model(indexed)
    for name, value in weights.items():
        indexed.asked = []
        where = fetch(name, value.shape, "normal")
        if not indexed.asked:  # The weight is computed and not stored, as sinusoids are.
            continue
        numbers = np.concatenate([tensor.ravel() for _, tensor in indexed.asked], dtype=np.float32)
        numbers[where] = value
        for stored_name, tensor in indexed.asked:
            tensors[stored_name], numbers = (
                numbers[: tensor.size].reshape(tensor.shape),
                numbers[tensor.size :],
            )
    # A table that was stored twice is one array in our model. transformers may read either copy.
    tables = [name for name in original.tensors if name.endswith(_TABLES)]
    for name in [name for name in tables if name not in tensors]:
        twins = [twin for twin in tables if twin in tensors and not original.differ(twin, name)]
        if twins:
            tensors[name] = tensors[twins[0]]
    return tensors


def model_config_of(original: Checkpoint) -> dict[str, Any]:
    types = {key: "float32" for key in ("dtype", "torch_dtype") if key in original.config}
    return original.config | types | {"model_type": family_of(original)}


def generation_config_of(original: Checkpoint, changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the original's generation config with these changes, and nothing else changed."""
    settings = stored_settings(original) | changes
    settings.pop("prefix", None)  # The new model's prefix is in its config.json.
    if changes:
        # With this mark, transformers 4 may rebuild the settings from config.json and lose ours.
        settings.pop("_from_model_config", None)
    return settings
