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

# In relaxed mode, a path is worth its log-probability and this much for each of its tokens. A
# higher reward favours longer paths, and so speed. That of forks is about an average token's cost.
_TREE_REWARD, _FORK_REWARD = 0.5, 0.3
_CANDIDATES = 8


class AcceptanceRule(Protocol):
    """Which drafts pass, in the place of exact mode's rule. It is a pytree."""

    def passes(self, scores: Array, drafts: Array) -> Array:
        """`[B, k]`, for `drafts[B, k]` and the verifier's `scores[B, k, V]` at their places."""


@flax.struct.dataclass
class Relaxation:
    """A draft passes if it is among the `beta` best and scores at most `tau` below the best."""

    beta: int
    tau: float
    # A number of at least `beta`, or 0. If set, a CPU judges by this many best tokens alone.
    candidates: int = flax.struct.field(pytree_node=False, default=0)

    @classmethod
    def of(cls, beta: int, tau: float) -> "Relaxation":
        return cls(beta, tau, _CANDIDATES if beta <= _CANDIDATES else 0)

    def passes(self, scores: Array, drafts: Array) -> Array:
        # This uses reductions alone, since a sort would gather a sharded vocabulary on each device.
        # Of tokens that tie, the lowest id ranks first, as in argmax.
        score, earlier = (
            score_of(scores, drafts)[..., None],
            jnp.arange(scores.shape[2]) < drafts[..., None],
        )
        rank = jnp.sum((scores > score) | ((scores == score) & earlier), axis=2)
        return (rank < self.beta) & (scores.max(axis=2) - score[:, :, 0] <= self.tau)


@flax.struct.dataclass
class Judgement:
    """What a rule makes of a block of T nodes. Log-probabilities follow the generation rules."""

    passed: Array  # [B, T - 1]: whether each draft passes
    draft_logprob: Array  # [B, T - 1]
    best_logprob: Array  # [B, T]: that of the verifier's own token after each node
    second_token: Array  # [B, T]: its second choice there
    second_logprob: Array  # [B, T]

    @classmethod
    def of_scores(
        cls, block: Block, scores: Array, best: Array, rule: AcceptanceRule
    ) -> "Judgement":
        """Judges by all of the `scores[B, T, V]`, whose argmax is `best[B, T]`."""
        drafts, totals = block.tokens[:, 1:], jax.nn.logsumexp(scores, axis=2)
        parents_scores = block.of_parents(scores)
        passed = rule.passes(parents_scores, drafts)
        chex.assert_shape(passed, drafts.shape)
        own = score_of(parents_scores, drafts)
        others = jnp.where(jnp.arange(scores.shape[2]) == best[..., None], -jnp.inf, scores)
        return cls(
            # Whatever the rule, a banned token fails, and so does a draft that was not offered.
            passed=passed.astype(bool) & (own > -jnp.inf),
            draft_logprob=own - block.of_parents(totals),
            best_logprob=scores.max(axis=2) - totals,
            second_token=jnp.argmax(others, axis=2).astype(jnp.int32),
            second_logprob=others.max(axis=2) - totals,
        )

    @classmethod
    def of_best(cls, block: Block, logprobs: Array, tokens: Array, rule: Relaxation) -> "Judgement":
        """Judges by the best `tokens[B, T, n]` alone, which come best first."""
        is_draft = block.of_parents(tokens) == block.tokens[:, 1:, None]
        is_ranked = is_draft & (jnp.arange(tokens.shape[2]) < rule.beta)
        own = jnp.where(is_ranked, block.of_parents(logprobs), -jnp.inf).max(axis=2)
        best = logprobs[:, :, 0]
        passed = (own > -jnp.inf) & (block.of_parents(best) - own <= rule.tau)
        return cls(passed, own, best, tokens[:, :, 1], logprobs[:, :, 1])


def choose_path(
    block: Block,
    passed: Array,
    judgement: Judgement | None,
    tokens_left: Array,
    end_tokens: tuple[int, ...],
    fork_margin: Array | None = None,
) -> tuple[Array, Array]:
    """The nodes of one path of a tree, by depth, and whether each of its drafts passed.

    The path goes as far as drafts pass, and then on to a leaf, which is for the trace. Without a
    `judgement` the longest is chosen. With one, the path that the verifier scores best is, and a
    path from a second root starts with the score `fork_margin[B]`.
    """
    assert block.sees is not None and block.depths is not None and block.parents is not None
    sees, depths, nodes = block.sees, block.depths, jnp.arange(block.tokens.shape[1])
    is_root = depths == 0
    passed = jnp.where(is_root, block.tokens >= 0, jnp.pad(passed, ((0, 0), (1, 0))))
    ended = among(block.tokens, end_tokens) & ~is_root
    # A node does not count if it lies past an end token, or if its parent lies past the cap.
    passed &= (depths <= tokens_left[:, None]) & (
        is_root | ~jnp.take_along_axis(ended, block.parents, 1, mode="clip")
    )
    # For each node, how many of the drafts on the way to it pass before one fails.
    passing = jnp.where(sees & ~passed[:, None], depths[:, None] - 1, depths[:, :, None]).min(
        axis=2
    )
    if judgement is None:
        eligible, worth = passing >= 0, passing
    else:
        final = ended | (depths == tokens_left[:, None])
        last = _best_end(block, passing == depths, final, judgement, fork_margin)
        eligible = jnp.take_along_axis(sees, last[:, None, None], 2, mode="clip")[:, :, 0]
        passing = jnp.minimum(passing, along(depths, last[:, None]))
        worth = jnp.zeros_like(passing)
    rank = jnp.where(eligible & (block.tokens >= 0), worth * len(nodes) + depths, -1)
    leaf = jnp.argmax(rank, axis=1)[:, None]
    on_path = jnp.take_along_axis(sees, leaf[:, :, None], axis=1, mode="clip")
    levels = jnp.arange(block.depth + 1, dtype=jnp.int32)
    path = jnp.where(on_path & (depths[:, None] == levels[:, None]), nodes, 0).max(axis=2)
    return path, levels[1:] <= jnp.take_along_axis(passing, leaf, axis=1, mode="clip")


def _best_end(
    block: Block, reached: Array, final: Array, judgement: Judgement, fork_margin: Array | None
) -> Array:
    """`[B]`: the node at which the passing path that is worth most stops.

    The verifier's own next token counts too, unless the path is `final`. So a path that leads it
    into doubt loses, as in beam search. A path goes on wherever that token is among the drafts.
    """
    assert block.sees is not None and block.parents is not None
    nodes, is_root = jnp.arange(reached.shape[1]), block.depths == 0
    own, best = judgement.draft_logprob, judgement.best_logprob
    reward = _TREE_REWARD if fork_margin is None else _FORK_REWARD
    gains = jnp.pad(own + reward, ((0, 0), (1, 0)))
    if fork_margin is not None:
        gains = jnp.where(is_root & (nodes > 0), fork_margin[:, None], gains)
    worth = jnp.where(block.sees & reached[:, None], gains[:, None], 0).sum(axis=2)
    worth += jnp.where(final, 0, best + reward)
    agreed = reached & ~is_root & jnp.pad(own >= block.of_parents(best), ((0, 0), (1, 0)))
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
