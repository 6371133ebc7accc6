"""The paper's Spec-Verification: decides which drafts are accepted.

In exact mode a draft passes if it is the verifier's best token. In relaxed mode it also passes if
it scores nearly as well. For a tree, one path is chosen first, and is then accepted as a chain is.

Shapes: B sequences in the batch, T nodes in a block, k drafts in a chain, V tokens.
"""

from typing import Protocol

import chex
import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.functional.block import Block, gather_along
from specdec_jax.functional.rules import among
from specdec_jax.kernels.ranking import score_of

# Relaxed mode scores a path by its log-probability plus this reward for each token. Without a
# reward, the shortest path would always win. This one is about the negative log-probability of an
# average token. A higher one favours longer paths, which is faster and less like beam search.
_TOKEN_REWARD = 0.3
# Up to this beta, the CPU kernels return only this many best tokens, in place of all the logits.
_CANDIDATES = 8


class AcceptanceRule(Protocol):
    """A pytree that decides which drafts pass, in the place of exact mode's rule."""

    def passes(self, scores: Array, drafts: Array) -> Array:
        """Returns `[B, k]` booleans for `drafts[B, k]`, from the verifier's `scores[B, k, V]`."""


@flax.struct.dataclass
class Relaxation:
    """A draft passes if it is among the `beta` best and scores at most `tau` below the best."""

    beta: int
    tau: float
    # If this is not 0, it is at least `beta`, and the CPU kernels return only this many best
    # tokens.
    candidates: int = flax.struct.field(pytree_node=False, default=0)

    @classmethod
    def of(cls, beta: int, tau: float) -> "Relaxation":
        return cls(beta, tau, candidates=_CANDIDATES if beta <= _CANDIDATES else 0)

    def passes(self, scores: Array, drafts: Array) -> Array:
        # This uses reductions alone, since a sort would gather a sharded vocabulary on each device.
        # Of tokens that tie, the lowest id ranks first, as in argmax.
        draft_score = score_of(scores, drafts)[..., None]
        has_lower_id = jnp.arange(scores.shape[2]) < drafts[..., None]
        rank = jnp.sum((scores > draft_score) | ((scores == draft_score) & has_lower_id), axis=2)
        return (rank < self.beta) & (scores.max(axis=2) - draft_score[:, :, 0] <= self.tau)


@flax.struct.dataclass
class Judgement:
    """An acceptance rule's verdict on each draft, and the scores by which a path is chosen.

    The log-probabilities are those after the generation rules.
    """

    passed: Array  # [B, T - 1]: whether each draft passes
    draft_logprob: Array  # [B, T - 1]
    best_logprob: Array  # [B, T]: that of the verifier's own token after each node
    second_token: Array  # [B, T]: its second choice there
    second_logprob: Array  # [B, T]

    @classmethod
    def of_scores(
        cls, block: Block, scores: Array, best: Array, rule: AcceptanceRule
    ) -> "Judgement":
        """Applies a rule to the full `scores[B, T, V]`, whose argmax is `best[B, T]`."""
        drafts = block.tokens[:, 1:]
        normalizers = jax.nn.logsumexp(scores, axis=2)
        parents_scores = block.of_parents(scores)
        passed = rule.passes(parents_scores, drafts)
        chex.assert_shape(passed, drafts.shape)
        draft_score = score_of(parents_scores, drafts)
        others = jnp.where(jnp.arange(scores.shape[2]) == best[..., None], -jnp.inf, scores)
        return cls(
            # Whatever the rule, a banned token fails, and so does a draft that was not offered.
            passed=passed.astype(bool) & (draft_score > -jnp.inf),
            draft_logprob=draft_score - block.of_parents(normalizers),
            best_logprob=scores.max(axis=2) - normalizers,
            second_token=jnp.argmax(others, axis=2).astype(jnp.int32),
            second_logprob=others.max(axis=2) - normalizers,
        )

    @classmethod
    def of_best(cls, block: Block, logprobs: Array, tokens: Array, rule: Relaxation) -> "Judgement":
        """Applies relaxed mode's rule to the n best `tokens[B, T, n]`, which come best first."""
        is_draft = block.of_parents(tokens) == block.tokens[:, 1:, None]
        is_ranked = is_draft & (jnp.arange(tokens.shape[2]) < rule.beta)
        draft_score = jnp.where(is_ranked, block.of_parents(logprobs), -jnp.inf).max(axis=2)
        best = logprobs[:, :, 0]
        passed = (draft_score > -jnp.inf) & (block.of_parents(best) - draft_score <= rule.tau)
        return cls(passed, draft_score, best, tokens[:, :, 1], logprobs[:, :, 1])


def choose_path(
    block: Block,
    passed: Array,
    judgement: Judgement | None,
    tokens_left: Array,
    end_tokens: tuple[int, ...],
    fork_margin: Array | None = None,
) -> tuple[Array, Array]:
    """Chooses the one path of a tree whose drafts are accepted.

    Args:
        block: The tree, with T nodes.
        passed: `[B, T - 1]`, whether each draft passed, whatever became of its ancestors.
        judgement: With None, the longest passing path is chosen. Otherwise the best scoring is.
        tokens_left: `[B]`, how many more tokens each output may get.
        end_tokens: The tokens that end an output.
        fork_margin: `[B]`, the score with which a path from a fork's second root starts.

    Returns:
        The path's node at each depth `[B, depth + 1]`, and whether each of its drafts is accepted
        `[B, depth]`. The path goes on to a leaf after the last accepted draft, so that a trace can
        show the rejected ones.
    """
    assert block.sees is not None and block.depths is not None and block.parents is not None
    sees, depths = block.sees, block.depths
    nodes = jnp.arange(block.tokens.shape[1])
    is_root = depths == 0
    passed = jnp.where(is_root, block.tokens >= 0, jnp.pad(passed, ((0, 0), (1, 0))))
    is_end = among(block.tokens, end_tokens) & ~is_root
    follows_end = ~is_root & jnp.take_along_axis(is_end, block.parents, 1, mode="clip")
    passed &= (depths <= tokens_left[:, None]) & ~follows_end

    # For each node, this counts the drafts on the way to it that come before the first failure.
    is_failed_ancestor = sees & ~passed[:, None]
    accepted = jnp.where(is_failed_ancestor, depths[:, None] - 1, depths[:, :, None]).min(axis=2)
    if judgement is None:
        eligible = accepted >= 0
        priority = accepted * len(nodes) + depths  # Among equally good paths, the deepest wins.
    else:
        final = is_end | (depths == tokens_left[:, None])
        last = _best_end(block, accepted == depths, final, judgement, fork_margin)
        eligible = jnp.take_along_axis(sees, last[:, None, None], 2, mode="clip")[:, :, 0]
        accepted = jnp.minimum(accepted, gather_along(depths, last[:, None]))
        priority = depths
    leaf = jnp.argmax(jnp.where(eligible & (block.tokens >= 0), priority, -1), axis=1)[:, None]

    on_path = jnp.take_along_axis(sees, leaf[:, :, None], axis=1, mode="clip")
    levels = jnp.arange(block.depth + 1, dtype=jnp.int32)
    path = jnp.where(on_path & (depths[:, None] == levels[:, None]), nodes, 0).max(axis=2)
    return path, levels[1:] <= jnp.take_along_axis(accepted, leaf, axis=1, mode="clip")


def _best_end(
    block: Block, reached: Array, final: Array, judgement: Judgement, fork_margin: Array | None
) -> Array:
    """Returns the last node `[B]` of the best scoring path whose drafts all pass.

    `reached[B, T]` marks the nodes at which such a path can stop. Its score includes the verifier's
    own next token, unless the node is `final[B, T]`. So a path after which the verifier is unsure
    loses, as in beam search. A path never stops where that next token is among the drafts.
    """
    assert block.sees is not None and block.parents is not None
    nodes, is_root = jnp.arange(reached.shape[1]), block.depths == 0
    draft_score, best = judgement.draft_logprob, judgement.best_logprob
    gains = jnp.pad(draft_score + _TOKEN_REWARD, ((0, 0), (1, 0)))
    if fork_margin is not None:
        gains = jnp.where(is_root & (nodes > 0), fork_margin[:, None], gains)
    path_scores = jnp.where(block.sees & reached[:, None], gains[:, None], 0).sum(axis=2)
    path_scores += jnp.where(final, 0, best + _TOKEN_REWARD)
    agreed = reached & ~is_root & jnp.pad(draft_score >= block.of_parents(best), ((0, 0), (1, 0)))
    goes_on = (agreed[:, None] & (block.parents[:, None] == nodes[:, None])).any(axis=2)
    return jnp.argmax(jnp.where(reached & ~goes_on, path_scores, -jnp.inf), axis=1)


def accepted_tokens(
    drafts: Array, passed: Array, best: Array, tokens_left: Array, end_tokens: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    """Keeps the drafts before the first that failed, and the verifier's own token in its place.

        drafts  5 8 3      passed  y y n      best  5 8 4 9   ->   tokens  5 8 4 _   count  3

    Returns:
        The tokens `[B, k + 1]`, how many of them are accepted `[B]`, and whether the last of those
        is an end token `[B]`. The count is at most `tokens_left[B]`, and stops at an end token.
    """
    chex.assert_shape(best, (len(drafts), drafts.shape[1] + 1))
    positions = jnp.arange(best.shape[1])
    accepted = _first_true(~passed)
    tokens = jnp.where(positions < accepted[:, None], jnp.pad(drafts, ((0, 0), (0, 1))), best)
    end = _first_true(among(tokens, end_tokens))
    count = jnp.minimum(jnp.minimum(accepted, end) + 1, tokens_left)
    return tokens, count, end < count


def _first_true(mask: Array) -> Array:
    """Returns the index of the first true value in each row of `mask[B, n]`, or n."""
    length = mask.shape[1]
    return jnp.min(jnp.where(mask, jnp.arange(length, dtype="int32"), length), 1, initial=length)
