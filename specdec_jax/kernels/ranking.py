"""The best tokens and the log-probabilities of given logits, in plain JAX."""

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.kernels.limits import Limits
from specdec_jax.kernels.protocol import Normalization

_LARGEST_GPU_TOP_K = 16  # For a larger k, XLA sorts the whole axis on a GPU.
_GROUP_SIZE = 64


def top_tokens(
    logits: Array, limits: Limits, count: int, normalize: Normalization
) -> tuple[Array, Array]:
    """Returns the scores and ids of the best `count` tokens of `logits[B, T, V]`, best first."""
    scores = limits.applied(jax.nn.log_softmax(logits) if "before" in normalize else logits)
    if "after" in normalize:
        scores = jax.nn.log_softmax(scores)
    return top_k(scores, count)


def top_k(scores: Array, count: int) -> tuple[Array, Array]:
    """Gives what `jax.lax.top_k` gives, and never sorts the whole vocabulary."""
    if count == 1:  # Reductions also work on a sharded vocabulary without gathering it.
        best = jnp.argmax(scores, axis=-1, keepdims=True).astype(jnp.int32)
        return scores.max(axis=-1, keepdims=True), best
    *batch, size = scores.shape
    if count <= _LARGEST_GPU_TOP_K or size <= count * _GROUP_SIZE:
        values, indices = jax.lax.top_k(scores, count)
        return values, indices

    # The best `count` scores all lie in the `count` groups that have the highest maxima.
    padding = [(0, 0)] * len(batch) + [(0, -size % _GROUP_SIZE)]
    groups = jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*batch, -1, _GROUP_SIZE)
    chosen = jax.lax.top_k(groups.max(axis=-1), count)[1]
    chosen = jnp.sort(chosen, axis=-1)  # This keeps the lowest id first in a tie.
    finalists = jnp.take_along_axis(groups, chosen[..., None], axis=-2, mode="clip")
    values, indices = jax.lax.top_k(finalists.reshape(*batch, -1), count)
    group = jnp.take_along_axis(chosen, indices // _GROUP_SIZE, axis=-1, mode="clip")
    return values, group * _GROUP_SIZE + indices % _GROUP_SIZE


def score_of(scores: Array, tokens: Array) -> Array:
    """Returns each token's own entry of `scores[..., V]`, or -inf for a negative token.

    It compares and reduces, because a gather would collect a sharded vocabulary on each device.
    """
    return jnp.where(jnp.arange(scores.shape[-1]) == tokens[..., None], scores, -jnp.inf).max(-1)


def log_probabilities(logits: Array, tokens: Array) -> Array:
    """Returns the log-probability of `tokens[B, T, n]` under `logits[B, T, V]`."""
    return score_of(logits[:, :, None], tokens) - jax.nn.logsumexp(logits, -1, keepdims=True)
