"""Encodes new sources, and makes rows for them that wait for a place in the batch."""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.decoding.loop import History, LoopState
from specdec_jax.drafters.protocol import Drafter, Progress
from specdec_jax.models.protocol import Source, Verifier


@dataclasses.dataclass(frozen=True)
class StateShape:
    """What stays the same for as long as a state lives. Each value compiles its own programs."""

    rows: int  # of each data shard
    source_slots: int
    output_slots: int
    k: int
    drafting: bool  # whether it holds a state for the drafter
    start_token: int


@flax.struct.dataclass
class Arrivals:
    source: Source
    seeds: Array  # [n]
    tickets: Array  # [n]: the host's number for each, from 1. Rows that only pad have 0


def prefill(
    verifier: Verifier, drafter: Drafter | None, arrivals: Arrivals, shape: StateShape
) -> LoopState:
    """A row for each source, with no output yet, and with no slots for one in its cache."""
    source, slots = arrivals.source, shape.output_slots + 1
    memory, zeros = verifier.encode(source), jnp.zeros((len(source.ids), slots), jnp.int32)
    cache, drafting = verifier.new_cache(memory, source.lengths, 0), None
    if drafter is not None and shape.drafting:
        ids, memory = (_widened(part, shape.source_slots) for part in (source.ids, memory))
        drafting = drafter.start(verifier, Source(ids, source.lengths), memory, slots)
    like = jax.eval_shape(lambda: verifier.empty_cache(len(memory), shape.source_slots, 0))
    return LoopState(
        progress=Progress(zeros + shape.start_token, zeros[:, 0], done=source.lengths == 0),
        source_lengths=source.lengths,
        seeds=arrivals.seeds,
        tickets=arrivals.tickets,
        history=History(zeros, jnp.zeros((*zeros.shape, shape.k), jnp.int32)),
        cache=jax.tree.map(lambda part, whole: _padded(part, whole.shape), cache, like),
        drafter=drafting,
    )


def empty_state(
    verifier: Verifier, drafter: Drafter | None, like: LoopState, shape: StateShape
) -> LoopState:
    """A whole batch for such rows as `like`, all of whose rows are done."""
    state = jax.tree.map(lambda part: jnp.zeros((shape.rows, *part.shape[1:]), part.dtype), like)
    return dataclasses.replace(
        state,
        progress=dataclasses.replace(state.progress, done=~state.progress.done),
        cache=verifier.empty_cache(shape.rows, shape.source_slots, shape.output_slots),
    )


def _widened(array: Array, slots: int) -> Array:
    return _padded(array, (len(array), slots, *array.shape[2:]))


def _padded(array: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(array, [(0, size - own) for own, size in zip(array.shape, shape, strict=True)])
