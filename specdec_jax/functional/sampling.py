"""Sampling as an argmax, so that the loop verifies it as it does greedy decoding.

The best of scores plus Gumbel noise is a sample from their softmax. The noise depends only on the
job's seed, the row's seed and the output position, so no drafter, k or batch changes the sample.
"""

import zlib
from collections.abc import Callable, Sequence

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


def perturb(sampling: Sampling, scores: Array, seeds: Array, positions: Array) -> Array:
    """Adds noise to `scores[B, T, V]`, which are for these `positions[B, T]` of the output."""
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

    return scores + jax.vmap(jax.vmap(noise, (None, 0)))(seeds, positions)


@jax.named_scope("cut")
def _leading(scores: Array, weights: Array, limit: Array | float) -> Array:
    """Keeps the best tokens until their weights reach `limit`. No score may be above 0.

    It finds the lowest score to keep digit by digit, from that float's bits. This needs only
    sums, which work on a sharded vocabulary as a sort does not.
    """
    depths = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)  # they keep their order

    def search(bits: int, totals: Callable[[Array, Array, int], Array], unroll: bool) -> Array:
        def refine(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            (cut, above), shift = found, jnp.int32(32 - bits * (index + 1))
            # A token whose earlier digits are not the cut's falls outside the range of a digit.
            each = totals((depths >> shift) - (cut >> shift), weights, 1 << bits)
            before = above + jnp.cumsum(each, axis=2) - each
            # The first digit holds the sign, which is never set.
            fits = (before < limit) & ((index > 0) | (jnp.arange(1 << bits) < 1 << bits - 1))
            digit = fits.sum(axis=-1, keepdims=True, dtype=jnp.int32) - 1
            return cut + (digit << shift), jnp.where(fits, before, 0).max(axis=-1, keepdims=True)

        zeros = jnp.zeros((*scores.shape[:2], 1), jnp.int32)
        return jax.lax.fori_loop(0, 32 // bits, refine, (zeros, zeros), unroll=unroll)[0]

    cut = jax.lax.platform_dependent(
        cpu=lambda: search(8, _by_scatter, False), default=lambda: search(4, _by_comparing, True)
    )
    return jnp.where(depths <= cut, scores, -jnp.inf)


def _by_scatter(digits: Array, weights: Array, size: int) -> Array:
    """`[B, T, size]`: the total weight of the tokens that have each digit."""

    def of_a_position(digits: Array, weights: Array) -> Array:
        places = jnp.zeros(size, jnp.int32).at[digits]
        return places.add(weights, mode="drop", wrap_negative_indices=False)

    return jax.vmap(jax.vmap(of_a_position))(digits, weights)


def _by_comparing(digits: Array, weights: Array, size: int) -> Array:
    """The same for a few digits. A TPU scatters slowly, and a GPU's threads would collide."""
    has_digit = digits[:, :, None] == jnp.arange(size)[:, None]
    return jnp.where(has_digit, weights[:, :, None], 0).sum(axis=-1, dtype=jnp.int32)
