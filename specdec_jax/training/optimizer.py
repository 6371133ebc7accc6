"""The optimisers and the schedules of their learning rate."""

import functools
import math

import jax
import optax
from flax import nnx

from specdec_jax.models.builder import weight_name
from specdec_jax.options.training import TrainConfig

_TABLES = ("embedding.weight", "head.weight", "positions")


def new_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    """Returns the optimiser, with a learning rate of 1.

    The schedule may follow the clock, so the trainer scales each update by `learning_rate`.
    """
    if config.optimizer == "adam":  # These settings are the paper's.
        adam = optax.adamw(1.0, b2=config.adam_beta2, eps=1e-6, weight_decay=0.01)
        parts = [optax.clip_by_global_norm(5.0), adam]
    else:
        muon = optax.contrib.muon(
            1.0,
            beta=0.9,
            weight_decay=0.01,
            consistent_rms=0.2,
            adam_b2=0.98,
            muon_weight_dimension_numbers=functools.partial(_new_matrices, config.COPIED),
        )
        parts = [optax.clip_by_global_norm(1.0), muon]
    if config.COPIED:
        scale = optax.scale(vars(config)["encoder_rate"])
        parts.append(optax.masked(scale, functools.partial(_copied, config.COPIED)))
    return optax.chain(*parts)


def _copied(names: tuple[str, ...], weights: nnx.State) -> nnx.State:
    return jax.tree.map_with_path(lambda path, _: weight_name(path).startswith(names), weights)


def _new_matrices(copied: tuple[str, ...], weights: nnx.State) -> nnx.State:
    """Marks the weights that Muon trains. Adam trains vectors, tables and `copied` weights."""

    def pick(path: jax.tree_util.KeyPath, array: jax.Array) -> object:
        name = weight_name(path)
        new = array.ndim == 2 and not name.startswith(copied) and not name.endswith(_TABLES)
        return optax.contrib.MuonDimensionNumbers() if new else None

    return jax.tree.map_with_path(pick, weights)


def learning_rate(config: TrainConfig, spent: float) -> float:
    """Returns the learning rate once this fraction of the budget is spent."""
    rising = spent / config.warmup + 0.01
    if config.schedule == "linear":
        return config.learning_rate * min(rising, 1 - spent)
    return config.learning_rate * min(rising, math.sqrt(config.warmup / max(spent, config.warmup)))
