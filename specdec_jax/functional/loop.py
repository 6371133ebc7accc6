"""The speculative loop: draft, verify, accept. Greedy decoding is this loop with k = 0.

Shapes: B rows of the batch, T nodes of a block, V tokens, and `slots` places for an output.
"""

import dataclasses
from typing import Any

import chex
import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.protocol import NO_GUESS, Drafter, Progress, is_watching
from specdec_jax.functional.acceptance import choose_path, passes, settle
from specdec_jax.functional.block import Block, along, written
from specdec_jax.functional.policies import Drafts, Policy
from specdec_jax.functional.rules import Prefixes, apply_rules, best_allowed
from specdec_jax.functional.sampling import perturb
from specdec_jax.functional.target import log_probabilities
from specdec_jax.models.protocol import Scored, Verifier


@flax.struct.dataclass
class History:
    """A record of each step, stored at the cursor from which the step began."""

    settled: Array  # [B, slots]: how many tokens it settled; 0 where no step began
    drafts: Array  # [B, slots, drafts]: its chain, or the path of its tree that was chosen


@flax.struct.dataclass
class LoopState:
    """The first axis of every array in it is the row, so rows can be replaced one by one."""

    progress: Progress
    source_lengths: Array  # [B]
    prefix_lengths: Array  # [B]
    seeds: Array  # [B]: each row's own, for sampling
    tickets: Array  # [B]: the host's number for each row's source
    history: History
    logprobs: Array | None  # [B, slots - 1]: of each output token, if they are asked for
    cache: Any  # the verifier's
    drafter: Any = None  # the drafter's state; None while the drafter rests


def run(
    verifier: Verifier,
    drafter: Drafter | None,
    state: LoopState,
    policy: Policy,
    budget: Array,
    awaited: Array,
) -> tuple[Array, LoopState]:
    """Steps until `awaited` rows are done or `budget` steps are spent. Also gives the steps."""

    def unfinished(carry: tuple[Array, LoopState]) -> Array:
        return (carry[0] < budget) & (carry[1].progress.done.sum() < awaited)

    def advance(carry: tuple[Array, LoopState]) -> tuple[Array, LoopState]:
        return carry[0] + 1, step(verifier, drafter, carry[1], policy)

    with jax.named_scope("steps"):
        return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), state))


def step(
    verifier: Verifier, drafter: Drafter | None, state: LoopState, policy: Policy
) -> LoopState:
    """Drafts a block, verifies it in one pass, and settles some tokens in each running row."""
    before, rules = state.progress, policy.rules
    room = jnp.where(before.done, 0, rules.caps(state.source_lengths) - before.cursor)

    block, state = _draft(verifier, drafter, state, policy.drafts)
    scores, best, scored, cache = _verify(verifier, state, block, room, policy)
    with jax.named_scope("accept"):
        drafts, passed = block.tokens[:, 1:], passes(block, scores, best, policy.acceptance)
        if block.parents is not None:  # one path of the tree stays, and is a chain from here on
            judged_by = None if policy.acceptance is None else scores
            path, passed = choose_path(block, passed, judged_by, room, rules.end_tokens)
            drafts = jnp.where(path > 0, along(block.tokens, path), NO_GUESS)[:, 1:]
            best, scored = jax.tree.map(lambda part: along(part, path), (best, scored))
            cache = verifier.follow(cache, before.cursor, path)
        tokens, count, ended = settle(drafts, passed, best, room, rules.end_tokens)
        after = Progress(
            written(before.tokens, tokens, before.cursor + 1),
            before.cursor + count,
            ended | (count == room),
        )
        history = _record(state.history, before, count, drafts)

    state = dataclasses.replace(state, progress=after, history=history, cache=cache)
    if state.logprobs is not None:
        own = log_probabilities(verifier, scored.logits, tokens)
        state = dataclasses.replace(state, logprobs=written(state.logprobs, own, before.cursor))
    if drafter is None or not (policy.drafts.size or is_watching(drafter)):
        return state
    return dataclasses.replace(
        state, drafter=drafter.observe(state.drafter, scored.states, before, after)
    )


@jax.named_scope("draft")
def _draft(
    verifier: Verifier, drafter: Any, state: LoopState, wanted: Drafts
) -> tuple[Block, LoopState]:
    progress, size = state.progress, wanted.size
    last = jnp.take_along_axis(progress.tokens, progress.cursor[:, None], axis=1, mode="clip")
    if not size:
        return Block(last, depth=0), state
    arguments = verifier, state.drafter, progress, size
    if wanted.tree:
        drafts = drafter.draft_tree(*arguments)
    elif wanted.least_chance:
        drafts = drafter.draft_likely(*arguments, wanted.least_chance)
    else:
        drafts = drafter.draft(*arguments)
    if isinstance(drafts, tuple):  # drafting has changed its state
        drafts, state = drafts[0], dataclasses.replace(state, drafter=drafts[1])
    chex.assert_shape(jax.tree.leaves(drafts), (len(last), size))
    if not wanted.tree:
        return Block.chain(last, jnp.asarray(drafts, jnp.int32), verifier.vocab_size), state
    drafts = dataclasses.replace(drafts, depth=min(drafts.depth, wanted.depth or size))
    return Block.tree(last, drafts, verifier.vocab_size), state


@jax.named_scope("verify")
def _verify(
    verifier: Verifier, state: LoopState, block: Block, room: Array, policy: Policy
) -> tuple[Array, Array, Scored, Any]:
    """One pass over the block.

    For each node it gives the scores `[B, T, V]` of the next token, their argmax, and the pass
    itself; and then the new cache. Exact mode reads no scores, so there they are not computed.
    """
    rules, span = policy.rules, block.span(state.progress.cursor, room)
    scored, cache = verifier.score(state.cache, block.tokens.clip(0), span)
    positions, caps = span.positions(block.tokens.shape[1]), rules.caps(state.source_lengths)
    prefixes = Prefixes(
        block.paths(state.progress), positions[:, :, None], caps, state.prefix_lengths
    )
    scores = apply_rules(rules, scored.logits, prefixes)
    if policy.sampling is not None:
        scores = perturb(policy.sampling, scores, state.seeds, positions)
    if policy.sampling is None and policy.acceptance is None and not policy.logprobs:
        best = best_allowed(
            rules, lambda limits: verifier.best(scored, limits, span.live), prefixes
        )
    else:
        best = verifier.kernels.argmax(scores)
    return scores, best, scored, cache


def _record(history: History, before: Progress, count: Array, drafts: Array) -> History:
    here = before.cursor[:, None] == jnp.arange(history.settled.shape[1])
    spare = history.drafts.shape[2] - drafts.shape[1]
    drafts = jnp.pad(drafts, ((0, 0), (0, spare)), constant_values=NO_GUESS)
    return History(
        jnp.where(here, count[:, None].astype(jnp.int32), history.settled),
        jnp.where(here[:, :, None], drafts[:, None], history.drafts),
    )
