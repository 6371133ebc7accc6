"""The paper's Spec-Verification: which drafts stay.

In exact mode a draft passes if it is the verifier's best token. In relaxed mode it may be a near
second. A new acceptance rule goes in `passes`.
"""

import chex
import flax.struct
import jax.numpy as jnp
from jax import Array

from specdec_jax.decoding.rules import among


@flax.struct.dataclass
class Relaxation:
    """A draft passes if it is among the `beta` best and scores at most `tau` below the best."""

    beta: int
    tau: float


def passes(scores: Array, best: Array, drafts: Array, relaxation: Relaxation | None) -> Array:
    """Judges `drafts[B, k]` by `scores[B, k, V]`, whose argmax is `best[B, k]`. NO_GUESS fails."""
    chex.assert_equal_shape_prefix([scores, best, drafts], 2)
    if relaxation is None:
        return drafts == best
    drafts = drafts[:, :, None]
    # This uses reductions alone, since a sort would gather a sharded vocabulary on each device.
    # Of tokens that tie, the lowest id ranks first, as in argmax.
    vocab = jnp.arange(scores.shape[2])
    score = jnp.where(vocab == drafts, scores, -jnp.inf).max(axis=2, keepdims=True)
    earlier = vocab < drafts
    rank = jnp.sum((scores > score) | ((scores == score) & earlier), axis=2)
    gap = scores.max(axis=2) - score[:, :, 0]
    return (rank < relaxation.beta) & (gap <= relaxation.tau) & jnp.isfinite(gap)


def settle(
    drafts: Array, passed: Array, best: Array, room: Array, end_tokens: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    """Keeps the drafts before the first that failed, and the verifier's own token in its place.

    Returns the block `[B, k + 1]`, how many of its tokens are settled, and whether the last of
    those is an end token. At most `room[B]` are, and none after an end token.

        drafts  5 8 3      passed  y y n      best  5 8 4 9   ->   block  5 8 4 _   count  3
    """
    chex.assert_shape(best, (len(drafts), drafts.shape[1] + 1))
    places = jnp.arange(best.shape[1])
    accepted = _first(~passed)
    block = jnp.where(places < accepted[:, None], jnp.pad(drafts, ((0, 0), (0, 1))), best)
    end = _first(among(block, end_tokens))
    count = jnp.minimum(jnp.minimum(accepted, end) + 1, room)
    return block, count, end < count


def _first(mask: Array) -> Array:
    """The index of each row's first true value, or the row's length."""
    length = mask.shape[1]
    return jnp.min(jnp.where(mask, jnp.arange(length, dtype="int32"), length), 1, initial=length)
