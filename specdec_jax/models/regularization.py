"""Dropout and label smoothing."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.models.layers import Dropout, no_dropout


def dropout(key: Array, rate: float) -> Dropout:
    """Returns a function that applies dropout, with new random numbers in each call."""
    calls = itertools.count()

    def drop(x: Array) -> Array:
        dropped = jax.random.bernoulli(jax.random.fold_in(key, next(calls)), rate, x.shape)
        return jnp.where(dropped, 0, x / (1 - rate))

    return drop if rate else no_dropout


def smoothed_cross_entropy(logits: Array, targets: Array, smoothing: float) -> Array:
    """Returns each target's loss, with the fraction `smoothing` spread over all the classes."""
    right = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, axis=-1) - (1 - smoothing) * right - smoothing * logits.mean(-1)
