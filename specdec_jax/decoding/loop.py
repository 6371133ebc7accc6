"""The speculative loop: draft, verify, accept. Greedy decoding is this loop with k = 0.

Shapes: B rows of the batch, k drafts, V tokens in the vocabulary, and `slots` places for an output.
"""

import dataclasses
from typing import Any

import chex
import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.decoding.policy import Policy
from specdec_jax.decoding.rules import apply_rules
from specdec_jax.decoding.sampling import perturb
from specdec_jax.decoding.spec_verification import passes, settle
from specdec_jax.drafters.protocol import NO_GUESS, Drafter, Progress, is_watching
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Verifier


@flax.struct.dataclass
class History:
    """A record of each step, stored at the cursor from which the step began."""

    settled: Array  # [B, slots]: how many tokens it settled; 0 where no step began
    drafts: Array  # [B, slots, k]


@flax.struct.dataclass
class LoopState:
    """The first axis of every array in it is the row, so rows can be replaced one by one."""

    progress: Progress
    source_lengths: Array  # [B]
    seeds: Array  # [B]: each row's own, for sampling
    tickets: Array  # [B]: the host's number for each row's source
    history: History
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
    """Drafts k tokens, verifies them in one pass, and settles 1 to k + 1 in each running row."""
    before, rules = state.progress, policy.rules
    room = jnp.where(before.done, 0, rules.caps(state.source_lengths) - before.cursor)

    drafts = _draft(verifier, drafter, state, policy.k)
    scores, hidden, cache = _verify(verifier, state, drafts, room, policy)
    with jax.named_scope("accept"):
        best = verifier.kernels.argmax(scores)
        passed = passes(scores[:, :-1], best[:, :-1], drafts, policy.relaxation)
        block, count, ended = settle(drafts, passed, best, room, rules.end_tokens)
        after = Progress(_append(before, block), before.cursor + count, ended | (count == room))
        history = _record(state.history, before, count, drafts)

    state = dataclasses.replace(state, progress=after, history=history, cache=cache)
    if drafter is None or (policy.k == 0 and not is_watching(drafter)):
        return state
    return dataclasses.replace(state, drafter=drafter.observe(state.drafter, hidden, before, after))


@jax.named_scope("draft")
def _draft(verifier: Verifier, drafter: Drafter | None, state: LoopState, k: int) -> Array:
    """`[B, k]` tokens. From a row's first that is not in the vocabulary on, all are NO_GUESS."""
    if drafter is None or k == 0:
        return jnp.zeros((len(state.seeds), 0), jnp.int32)
    drafts = drafter.draft(verifier, state.drafter, state.progress, k).astype(jnp.int32)
    chex.assert_shape(drafts, (len(state.seeds), k))
    offered = jnp.cumprod((drafts >= 0) & (drafts < verifier.vocab_size), axis=1) > 0
    return jnp.where(offered, drafts, NO_GUESS)


@jax.named_scope("verify")
def _verify(
    verifier: Verifier, state: LoopState, drafts: Array, room: Array, policy: Policy
) -> tuple[Array, Array, Any]:
    """One pass over each row's last settled token and its drafts.

    Gives the `[B, k + 1, V]` scores of the token after each, the hidden states, and the new cache.
    """
    progress, rules, cursor = state.progress, policy.rules, state.progress.cursor
    span = Span(cursor, jnp.minimum(1 + (drafts >= 0).sum(1, dtype=jnp.int32), room))
    last, drafts = jnp.take_along_axis(progress.tokens, cursor[:, None], axis=1), drafts.clip(0)
    scored, cache = verifier.score(state.cache, jnp.concatenate([last, drafts], axis=1), span)
    caps = rules.caps(state.source_lengths)
    scores = apply_rules(rules, scored.logits, _append(progress, drafts), cursor, caps)
    if policy.sampling is not None:
        scores = perturb(policy.sampling, scores, state.seeds, cursor)
    return scores, scored.states, cache


def _append(progress: Progress, block: Array) -> Array:
    """The tokens with `block[B, T]` after each cursor. What does not fit is dropped."""
    places = progress.cursor[:, None] + 1 + jnp.arange(block.shape[1])
    hits = places[:, :, None] == jnp.arange(progress.tokens.shape[1])
    spread = jnp.where(hits, block[:, :, None], 0).sum(1, dtype=jnp.int32)
    return jnp.where(hits.any(1), spread, progress.tokens)


def _record(history: History, before: Progress, count: Array, drafts: Array) -> History:
    here = before.cursor[:, None] == jnp.arange(history.settled.shape[1])
    return History(
        jnp.where(here, count[:, None].astype(jnp.int32), history.settled),
        jnp.where(here[:, :, None], drafts[:, None], history.drafts),
    )
