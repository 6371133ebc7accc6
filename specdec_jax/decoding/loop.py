"""The speculative loop. Greedy decoding is this loop with k = 0."""

import dataclasses
from typing import Any

import chex
import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.decoding.accept import Relaxation, passes, settle
from specdec_jax.decoding.rules import Rules, apply_rules
from specdec_jax.decoding.sampling import Sampling, perturb
from specdec_jax.drafters.protocol import NO_GUESS, Drafter, Progress
from specdec_jax.models.protocol import Source, Span, Verifier


@flax.struct.dataclass
class Policy:
    """How to decode."""

    rules: Rules
    relaxation: Relaxation | None = None  # None is exact mode
    k: int = flax.struct.field(pytree_node=False, default=0)
    sampling: Sampling | None = None


@flax.struct.dataclass
class History:
    """Each step of each row, kept at the cursor from which it began."""

    settled: Array  # [B, slots]: how many tokens it settled; 0 where no step began
    drafts: Array  # [B, slots, widest k], padded with NO_GUESS


@flax.struct.dataclass
class LoopState:
    """The first axis of every array in it is the row."""

    progress: Progress
    source_lengths: Array  # [B]
    seeds: Array  # [B]: each row's own, for sampling
    history: History
    cache: Any
    drafter: Any = None


def prefill(
    verifier: Verifier, source: Source, seeds: Array, start_token: int, slots: int, widest: int
) -> tuple[LoopState, Array]:
    """A state with no drafter yet, and the encoder's output for starting one.

    `slots` must exceed the cap on new tokens, and no k may exceed `widest`.
    """
    memory, shape = verifier.encode(source), (len(seeds), slots)
    tokens = jnp.full(shape, start_token, jnp.int32)
    state = LoopState(
        progress=Progress(tokens, jnp.zeros_like(source.lengths), done=source.lengths == 0),
        source_lengths=source.lengths,
        seeds=seeds,
        history=History(jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, widest), jnp.int32)),
        cache=verifier.new_cache(memory, source.lengths, slots),
    )
    return state, memory


def run(
    verifier: Verifier,
    drafter: Drafter | None,
    state: LoopState,
    policy: Policy,
    budget: Array | int,
) -> LoopState:
    """Steps until every row is done or `budget` steps are spent. The result can be run again."""

    def unfinished(carry: tuple[Array, LoopState]) -> Array:
        return (carry[0] < budget) & ~carry[1].progress.done.all()

    def advance(carry: tuple[Array, LoopState]) -> tuple[Array, LoopState]:
        return carry[0] + 1, step(verifier, drafter, carry[1], policy)

    return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), state))[1]


def step(
    verifier: Verifier, drafter: Drafter | None, state: LoopState, policy: Policy
) -> LoopState:
    """Drafts k tokens, verifies them in one pass, and settles 1 to k + 1 in each running row."""
    before, rules, k = state.progress, policy.rules, policy.k
    caps = rules.caps(state.source_lengths)
    room = jnp.where(before.done, 0, caps - before.cursor)

    with jax.named_scope("draft"):
        drafts = jnp.zeros((len(room), 0), jnp.int32)
        if drafter is not None and k:
            drafts = drafter.draft(verifier, state.drafter, before, k).astype(jnp.int32)
        chex.assert_shape(drafts, (len(room), k))
        offered = jnp.cumprod((drafts >= 0) & (drafts < verifier.vocab_size), axis=1) > 0
        drafts = jnp.where(offered, drafts, 0)

    with jax.named_scope("verify"):
        last = jnp.take_along_axis(before.tokens, before.cursor[:, None], axis=1)
        span = Span(before.cursor, jnp.minimum(1 + offered.sum(1, dtype=jnp.int32), room))
        scored, cache = verifier.score(state.cache, jnp.concatenate([last, drafts], axis=1), span)
        scores = apply_rules(rules, scored.logits, _append(before, drafts), before.cursor, caps)
        if policy.sampling is not None:
            scores = perturb(policy.sampling, scores, state.seeds, before.cursor)
        best = verifier.kernels.argmax(scores)

    with jax.named_scope("accept"):
        passed = offered & passes(scores[:, :k], best[:, :k], drafts, policy.relaxation)
        block, count, ended = settle(drafts, passed, best, room, rules.end_tokens)
        after = Progress(_append(before, block), before.cursor + count, ended | (count == room))
        history = _record(state.history, before, count, jnp.where(offered, drafts, NO_GUESS))

    state = dataclasses.replace(state, progress=after, history=history, cache=cache)
    if drafter is None:
        return state
    observed = drafter.observe(state.drafter, scored.states, before, after)
    return dataclasses.replace(state, drafter=observed)


def _append(progress: Progress, block: Array) -> Array:
    """The tokens with `block[B, T]` after each cursor. What does not fit is dropped."""
    places = progress.cursor[:, None] + 1 + jnp.arange(block.shape[1])
    hits = places[:, :, None] == jnp.arange(progress.tokens.shape[1])
    spread = jnp.where(hits, block[:, :, None], 0).sum(1, dtype=jnp.int32)
    return jnp.where(hits.any(1), spread, progress.tokens)


def _record(history: History, before: Progress, count: Array, drafts: Array) -> History:
    _, slots, widest = history.drafts.shape
    here = before.cursor[:, None] == jnp.arange(slots)
    drafts = jnp.pad(drafts, ((0, 0), (0, widest - drafts.shape[1])), constant_values=NO_GUESS)
    return History(
        jnp.where(here, count[:, None].astype(jnp.int32), history.settled),
        jnp.where(here[:, :, None], drafts[:, None], history.drafts),
    )
