"""Dropout and label smoothing."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.models.layers import Dropout, keep_all


def dropout(key: Array, rate: float) -> Dropout:
    calls = itertools.count()

    def drop(x: Array) -> Array:
        dropped = jax.random.bernoulli(jax.random.fold_in(key, next(calls)), rate, x.shape)
        return jnp.where(dropped, 0, x / (1 - rate))

    return drop if rate else keep_all


def smoothed_cross_entropy(logits: Array, targets: Array, smoothing: float) -> Array:
    """For each target, with this share of its probability spread over all classes."""
    right = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, axis=-1) - (1 - smoothing) * right - smoothing * logits.mean(-1)
