"""The paper's Spec-Verification: which drafts stay.

In exact mode a draft passes if it is the verifier's best token. In relaxed mode it may be a near
second. Of a tree, one path is chosen, and is then accepted as a chain is.
"""

from typing import Protocol

import chex
import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.functional.block import Block, along
from specdec_jax.functional.rules import among
from specdec_jax.kernels.ranking import score_of

# In relaxed mode, a path is worth its log-probability and this much for each of its tokens.
TOKEN_REWARD = 0.5


class AcceptanceRule(Protocol):
    """Which drafts pass, in the place of exact mode's rule. It is a pytree."""

    def passes(self, scores: Array, drafts: Array) -> Array:
        """`[B, k]`, for `drafts[B, k]` and the verifier's `scores[B, k, V]` at their places."""


@flax.struct.dataclass
class Relaxation:
    """A draft passes if it is among the `beta` best and scores at most `tau` below the best."""

    beta: int
    tau: float

    def passes(self, scores: Array, drafts: Array) -> Array:
        # This uses reductions alone, since a sort would gather a sharded vocabulary on each device.
        # Of tokens that tie, the lowest id ranks first, as in argmax.
        score, earlier = (
            score_of(scores, drafts)[..., None],
            jnp.arange(scores.shape[2]) < drafts[..., None],
        )
        rank = jnp.sum((scores > score) | ((scores == score) & earlier), axis=2)
        return (rank < self.beta) & (scores.max(axis=2) - score[:, :, 0] <= self.tau)


def passes(block: Block, scores: Array, best: Array, rule: AcceptanceRule | None) -> Array:
    """Judges each draft by its parent's `scores[B, T, V]`, whose argmax is `best[B, T]`."""
    drafts = block.tokens[:, 1:]
    if rule is None or not drafts.size:
        return drafts == block.of_parents(best)
    scores = block.of_parents(scores)
    passed = rule.passes(scores, drafts)
    chex.assert_shape(passed, drafts.shape)
    # Whatever the rule, a banned token fails, and so does a draft that was not offered.
    return passed.astype(bool) & (score_of(scores, drafts) > -jnp.inf)


def choose_path(
    block: Block,
    passed: Array,
    scores: Array | None,
    tokens_left: Array,
    end_tokens: tuple[int, ...],
) -> tuple[Array, Array]:
    """The nodes of one path of a tree, by depth, and whether each of its drafts passed.

    The path goes as far as drafts pass, and then on to a leaf, which is for the trace. Without
    `scores` the longest is chosen. With them, the one that the verifier scores best is.
    """
    assert block.sees is not None and block.depths is not None and block.parents is not None
    sees, depths, nodes = block.sees, block.depths, jnp.arange(block.tokens.shape[1])
    passed = jnp.pad(passed, ((0, 0), (1, 0)), constant_values=True)
    ended = among(block.tokens, end_tokens) & (nodes > 0)
    # A node does not count if it lies past an end token, or if its parent lies past the cap.
    passed &= (depths <= tokens_left[:, None]) & (
        (nodes == 0) | ~jnp.take_along_axis(ended, block.parents, 1, mode="clip")
    )
    # For each node, how many of the drafts on the way to it pass before one fails.
    passing = jnp.where(sees & ~passed[:, None], depths[:, None] - 1, depths[:, :, None]).min(
        axis=2
    )
    if scores is None:
        eligible, worth = passing >= 0, passing
    else:
        last = _best_end(block, passing == depths, ended | (depths == tokens_left[:, None]), scores)
        eligible = jnp.take_along_axis(sees, last[:, None, None], 2, mode="clip")[:, :, 0]
        passing = jnp.minimum(passing, along(depths, last[:, None]))
        worth = jnp.zeros_like(passing)
    rank = jnp.where(eligible & (block.tokens >= 0), worth * len(nodes) + depths, -1)
    leaf = jnp.argmax(rank, axis=1)[:, None]
    on_path = jnp.take_along_axis(sees, leaf[:, :, None], axis=1, mode="clip")
    levels = jnp.arange(block.depth + 1, dtype=jnp.int32)
    path = jnp.where(on_path & (depths[:, None] == levels[:, None]), nodes, 0).max(axis=2)
    return path, levels[1:] <= jnp.take_along_axis(passing, leaf, axis=1, mode="clip")


def _best_end(block: Block, reached: Array, final: Array, scores: Array) -> Array:
    """`[B]`: the node at which the passing path that is worth most stops.

    The verifier's own next token counts too, unless the path is `final`. So a path that leads it
    into doubt loses, as in beam search. A path goes on wherever that token is among the drafts.
    """
    assert block.sees is not None and block.parents is not None
    nodes, totals = jnp.arange(reached.shape[1]), jax.nn.logsumexp(scores, axis=2)
    own = score_of(block.of_parents(scores), block.tokens[:, 1:]) - block.of_parents(totals)
    gains = jnp.pad(own + TOKEN_REWARD, ((0, 0), (1, 0)))
    worth = jnp.where(block.sees & reached[:, None], gains[:, None], 0).sum(axis=2)
    best = scores.max(axis=2) - totals
    worth += jnp.where(final, 0, best + TOKEN_REWARD)
    agreed = reached & jnp.pad(own >= block.of_parents(best), ((0, 0), (1, 0)))
    goes_on = (agreed[:, None] & (block.parents[:, None] == nodes[:, None])).any(axis=2)
    return jnp.argmax(jnp.where(reached & ~goes_on, worth, -jnp.inf), axis=1)


def accepted_tokens(
    drafts: Array, passed: Array, best: Array, tokens_left: Array, end_tokens: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    """Keeps the drafts before the first that failed, and the verifier's own token in its place.

    Returns `[B, k + 1]` tokens, how many of them stay, and whether the last of
    those is an end token. At most `tokens_left[B]` are, and none after an end token.

        drafts  5 8 3      passed  y y n      best  5 8 4 9   ->   tokens  5 8 4 _   count  3
    """
    chex.assert_shape(best, (len(drafts), drafts.shape[1] + 1))
    places = jnp.arange(best.shape[1])
    accepted = _first(~passed)
    tokens = jnp.where(places < accepted[:, None], jnp.pad(drafts, ((0, 0), (0, 1))), best)
    end = _first(among(tokens, end_tokens))
    count = jnp.minimum(jnp.minimum(accepted, end) + 1, tokens_left)
    return tokens, count, end < count


def _first(mask: Array) -> Array:
    """The index of each row's first true value, or the row's length."""
    length = mask.shape[1]
    return jnp.min(jnp.where(mask, jnp.arange(length, dtype="int32"), length), 1, initial=length)
