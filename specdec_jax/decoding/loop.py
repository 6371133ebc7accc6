"""The speculative loop. Greedy decoding is this loop with k = 0."""

from typing import Any

import chex
import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.decoding.accept import Relaxation, passes, settle
from specdec_jax.decoding.rules import Rules, apply_rules
from specdec_jax.drafters.protocol import Drafter, Progress
from specdec_jax.models.protocol import Source, Span, Verifier


@flax.struct.dataclass
class Policy:
    """How to decode."""

    rules: Rules
    relaxation: Relaxation | None = None  # None is exact mode
    k: int = flax.struct.field(pytree_node=False, default=0)


@flax.struct.dataclass
class LoopState:
    progress: Progress
    steps: Array  # [B]: the verifier passes that each row took part in
    cache: Any
    drafter: Any


def prefill(
    verifier: Verifier, drafter: Drafter | None, source: Source, start_token: int, slots: int
) -> LoopState:
    """Encodes the sources. `slots` must exceed the cap on new tokens."""
    memory = verifier.encode(source)
    zeros = jnp.zeros_like(source.lengths)
    tokens = jnp.full((len(zeros), slots), start_token, jnp.int32)
    return LoopState(
        progress=Progress(tokens, cursor=zeros, done=source.lengths == 0),
        steps=zeros,
        cache=verifier.new_cache(memory, source.lengths, slots),
        drafter=None if drafter is None else drafter.start(verifier, source, memory, slots),
    )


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
    room = jnp.where(before.done, 0, rules.max_new_tokens - before.cursor)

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
        scores = apply_rules(rules, scored.logits, _append(before, drafts), before.cursor)
        best = verifier.kernels.argmax(scores)

    with jax.named_scope("accept"):
        passed = offered & passes(scores[:, :k], best[:, :k], drafts, policy.relaxation)
        block, count, ended = settle(drafts, passed, best, room, rules.end_tokens)
        after = Progress(_append(before, block), before.cursor + count, ended | (count == room))

    return LoopState(
        progress=after,
        steps=state.steps + ~before.done,
        cache=cache,
        drafter=(
            None
            if drafter is None
            else drafter.observe(state.drafter, scored.states, before, after)
        ),
    )


def _append(progress: Progress, block: Array) -> Array:
    """The tokens with `block[B, T]` after each cursor. What does not fit is dropped."""
    places = progress.cursor[:, None] + 1 + jnp.arange(block.shape[1])
    hits = places[:, :, None] == jnp.arange(progress.tokens.shape[1])
    spread = jnp.where(hits, block[:, :, None], 0).sum(1, dtype=jnp.int32)
    return jnp.where(hits.any(1), spread, progress.tokens)
