"""The optimisers and the schedules of their learning rate."""

import functools
import math

import jax
import optax
from flax import nnx

from specdec_jax.models.builder import weight_name
from specdec_jax.training.config import TrainConfig
from specdec_jax.training.kinds import IndependentConfig

# The weights that an independent drafter copies from the verifier.
_COPIED = ("encoder.", "embedding.weight")
_TABLES = ("embedding.weight", "head.weight", "positions")


def new_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    """Its learning rate is 1: the schedule may follow the clock, so the trainer scales updates."""
    if config.optimizer == "adam":  # the paper's
        adam = optax.adamw(1.0, b2=config.adam_beta2, eps=1e-6, weight_decay=0.01)
        parts = [optax.clip_by_global_norm(5.0), adam]
    else:
        copied = _COPIED if isinstance(config, IndependentConfig) else ()
        muon = optax.contrib.muon(
            1.0,
            beta=0.9,
            weight_decay=0.01,
            consistent_rms=0.2,
            adam_b2=0.98,
            muon_weight_dimension_numbers=functools.partial(_new_matrices, copied),
        )
        parts = [optax.clip_by_global_norm(1.0), muon]
    if isinstance(config, IndependentConfig):
        parts.append(optax.masked(optax.scale(config.encoder_rate), _copied))
    return optax.chain(*parts)


def _copied(weights: nnx.State) -> nnx.State:
    return jax.tree.map_with_path(lambda path, _: weight_name(path).startswith(_COPIED), weights)


def _new_matrices(copied: tuple[str, ...], weights: nnx.State) -> nnx.State:
    """Muon takes these. It leaves to Adam vectors, tables, and what was `copied`."""

    def pick(path: jax.tree_util.KeyPath, array: jax.Array) -> object:
        name = weight_name(path)
        new = array.ndim == 2 and not name.startswith(copied) and not name.endswith(_TABLES)
        return optax.contrib.MuonDimensionNumbers() if new else None

    return jax.tree.map_with_path(pick, weights)


def learning_rate(config: TrainConfig, share: float) -> float:
    """The rate after this share of the budget."""
    rising = share / config.warmup + 0.01
    if config.schedule == "linear":
        return config.learning_rate * min(rising, 1 - share)
    return config.learning_rate * min(rising, math.sqrt(config.warmup / max(share, config.warmup)))
