"""Continuous batching on the device: waiting rows take the places of finished ones.

The host takes no part between steps, so the device never waits for it.
"""

import dataclasses
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.protocol import Drafter, Progress, is_watching
from specdec_jax.functional import loop
from specdec_jax.functional.loop import History, LoopState
from specdec_jax.functional.policies import Policy
from specdec_jax.functional.prefill import Arrivals, StateShape, prefill
from specdec_jax.models.protocol import Verifier


@flax.struct.dataclass
class Outputs:
    """The parts of some rows that the host reads."""

    tickets: Array
    progress: Progress
    history: History
    logprobs: Array | None
    seen: Any  # the state of a watching drafter

    @classmethod
    def of(cls, state: LoopState, drafter: Drafter | None) -> "Outputs":
        seen = state.drafter if is_watching(drafter) else None
        return cls(state.tickets, state.progress, state.history, state.logprobs, seen)


@flax.struct.dataclass
class Handover:
    """What has become of some waiting rows."""

    displaced: Outputs  # for each of them, the finished row whose place it took
    remaining: Array  # [1]: how many still wait
    steps: Array  # [1]: the loop's, since they came


def rows_at_once(rows: int) -> int:
    """The rows that change together. Fewer would stop the loop more often, and more would idle."""
    return max(1, rows // 16)


def admit(
    verifier: Verifier, drafter: Drafter | None, arrivals: Arrivals, shape: StateShape
) -> tuple[LoopState, Handover]:
    """Encodes the sources, and gives their waiting rows."""
    waiting, count = prefill(verifier, drafter, arrivals, shape), (arrivals.tickets > 0).sum()
    nobody = jax.tree.map(jnp.zeros_like, Outputs.of(waiting, drafter))
    return waiting, Handover(nobody, count[None].astype(jnp.int32), jnp.zeros(1, jnp.int32))


def run(
    verifier: Verifier,
    drafter: Drafter | None,
    changing: tuple[LoopState, Handover],
    waiting: LoopState,
    policy: Policy,
    budget: Array,
    drain: Array,
) -> tuple[LoopState, Handover]:
    """Steps until no row waits or, with `drain`, until all are done; at most `budget` times."""
    rows, limit = len(changing[0].tickets), changing[1].steps[0] + budget
    group, count = rows_at_once(rows), (waiting.tickets > 0).sum(dtype=jnp.int32)

    def can_swap(carry: tuple[LoopState, Handover]) -> Array:
        return (carry[1].remaining[0] > 0) & (carry[0].progress.done.sum() >= group)

    def swap(carry: tuple[LoopState, Handover]) -> tuple[LoopState, Handover]:
        state, handover = carry
        first, done = count - handover.remaining[0], state.progress.done
        # The places of the first `group` finished rows.
        places = (jnp.cumsum(done) <= jnp.arange(group)[:, None]).sum(axis=1, dtype=jnp.int32)
        displaced = jax.tree.map(
            lambda kept, part: jax.lax.dynamic_update_slice_in_dim(kept, part[places], first, 0),
            handover.displaced,
            Outputs.of(state, drafter),
        )
        state = _taken(verifier, state, waiting, first + jnp.arange(group), places)
        return state, Handover(displaced, handover.remaining - group, handover.steps)

    def awaited(handover: Handover) -> Array:
        """How many rows must be done before there is anything to do but step."""
        return jnp.where(handover.remaining[0] > 0, group, jnp.where(drain, rows, 0))

    def has_work(carry: tuple[LoopState, Handover]) -> Array:
        unfinished = carry[0].progress.done.sum() < awaited(carry[1])
        return can_swap(carry) | (unfinished & (carry[1].steps[0] < limit))

    def work(carry: tuple[LoopState, Handover]) -> tuple[LoopState, Handover]:
        state, handover = jax.lax.while_loop(can_swap, swap, carry)
        left = limit - handover.steps[0]
        steps, state = loop.run(verifier, drafter, state, policy, left, awaited(handover))
        return state, dataclasses.replace(handover, steps=handover.steps + steps)

    return jax.lax.while_loop(has_work, work, changing)


def _taken(
    verifier: Verifier, state: LoopState, waiting: LoopState, rows: Array, places: Array
) -> LoopState:
    """The state with these `rows` of the waiting ones at `places`."""
    cache = verifier.take_rows(state.cache, waiting.cache, rows, places, waiting.progress.cursor)
    rest = (dataclasses.replace(each, cache=None) for each in (state, waiting))
    state = jax.tree.map(lambda old, new: old.at[places].set(new[rows], unique_indices=True), *rest)
    return dataclasses.replace(state, cache=cache)
