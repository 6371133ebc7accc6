"""The optimisers and the schedules of their learning rate."""

import math

import jax
import optax
from flax import nnx

from specdec_jax.models.builder import weight_name
from specdec_jax.training.config import IndependentConfig, TrainConfig

# The weights that an independent drafter copies from the verifier.
_COPIED = ("encoder.", "embedding.weight")


def new_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    """Its learning rate is 1: the schedule may follow the clock, so the trainer scales updates."""
    if config.optimizer == "adam":  # the paper's
        parts = [optax.clip_by_global_norm(5.0), optax.adamw(1.0, eps=1e-6, weight_decay=0.01)]
    else:
        muon = optax.contrib.muon(
            1.0,
            beta=0.9,
            weight_decay=0.01,
            consistent_rms=0.2,
            adam_b2=0.98,
            muon_weight_dimension_numbers=_new_matrices,
        )
        parts = [optax.clip_by_global_norm(1.0), muon]
    if isinstance(config, IndependentConfig):
        parts.append(optax.masked(optax.scale(config.encoder_rate), _copied))
    return optax.chain(*parts)


def _copied(weights: nnx.State) -> nnx.State:
    return jax.tree.map_with_path(lambda path, _: weight_name(path).startswith(_COPIED), weights)


def _new_matrices(weights: nnx.State) -> nnx.State:
    """Muon takes these. It leaves to Adam vectors, positions, and what is trained already."""

    def pick(path: jax.tree_util.KeyPath, array: jax.Array) -> object:
        new = array.ndim == 2 and not weight_name(path).startswith((*_COPIED, "positions"))
        return optax.contrib.MuonDimensionNumbers() if new else None

    return jax.tree.map_with_path(pick, weights)


def learning_rate(config: TrainConfig, share: float) -> float:
    """The rate after this share of the budget."""
    rising = share / config.warmup + 0.01
    if config.schedule == "linear":
        return config.learning_rate * min(rising, 1 - share)
    return config.learning_rate * min(rising, math.sqrt(config.warmup / max(share, config.warmup)))
