"""Sampling as an argmax, so that the loop verifies it as it does greedy decoding.

The best of scores plus Gumbel noise is a sample from their softmax. The noise depends only on the
job's seed, the row's seed and the output position, so no drafter, k or batch changes the sample.
"""

import zlib
from collections.abc import Sequence

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@flax.struct.dataclass
class Sampling:
    seed: np.uint32
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None


def row_seed(number: int, source: Sequence[int]) -> int:
    """Differs between the rows of a job, and between sources that are row 0 of separate jobs."""
    return zlib.crc32(np.array([number, *source], "<i8").tobytes()) >> 1


def perturb(sampling: Sampling, scores: Array, seeds: Array, cursor: Array) -> Array:
    """Adds noise to `scores[B, T, V]`, which are for the output positions from `cursor[B]` on."""
    scores = (scores - scores.max(axis=-1, keepdims=True)) / sampling.temperature
    if sampling.top_k is not None:
        scores = _leading(scores, jnp.ones(scores.shape, jnp.int32), sampling.top_k)
    if sampling.top_p is not None:
        # The weights become integers, whose sum is the same in any order and so in any batch.
        weights = jnp.exp(scores)
        unit = 2.0 ** (29 - jnp.floor(jnp.log2(weights.sum(axis=-1, keepdims=True))))
        weights = jnp.round(weights * unit).astype(jnp.int32)
        scores = _leading(scores, weights, sampling.top_p * weights.sum(axis=-1, keepdims=True))

    def noise(seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(sampling.seed), seed), position)
        return jax.random.gumbel(key, scores.shape[2:], jnp.float32)

    positions = cursor[:, None] + jnp.arange(scores.shape[1])
    return scores + jax.vmap(jax.vmap(noise, (None, 0)))(seeds, positions)


@jax.named_scope("cut")
def _leading(scores: Array, weights: Array, limit: Array | float) -> Array:
    """Keeps the best tokens until their weights reach `limit`. No score may be above 0.

    It finds the lowest score to keep by a binary search over that float's bits. The search needs
    only sums, which work on a sharded vocabulary as a sort does not.
    """
    depths = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)  # they keep their order

    def refine(index: Array, cut: Array) -> Array:
        deeper = cut | (2**30 >> index).astype(jnp.int32)
        above = jnp.where(depths < deeper, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(above < limit, deeper, cut)

    cut = jax.lax.fori_loop(0, 31, refine, jnp.zeros((*scores.shape[:2], 1), jnp.int32))
    return jnp.where(depths <= cut, scores, -jnp.inf)
