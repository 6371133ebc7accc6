"""Puts new sources into the rows of the loop's state."""

import dataclasses
import functools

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
    slots: int  # for an output and its start token
    largest_k: int
    drafting: bool  # whether it holds a state for the drafter
    start_token: int


def prefill(
    verifier: Verifier, drafter: Drafter | None, source: Source, seeds: Array, shape: StateShape
) -> LoopState:
    """Encodes the sources. Gives a state with a row for each, and no output yet."""
    memory, zeros = verifier.encode(source), jnp.zeros((len(seeds), shape.slots), jnp.int32)
    drafting = drafter if shape.drafting else None
    return LoopState(
        progress=Progress(zeros + shape.start_token, zeros[:, 0], done=source.lengths == 0),
        source_lengths=source.lengths,
        seeds=seeds,
        history=History(zeros, jnp.zeros((*zeros.shape, shape.largest_k), jnp.int32)),
        cache=verifier.new_cache(memory, source.lengths, shape.slots),
        drafter=None if drafting is None else drafting.start(verifier, source, memory, shape.slots),
    )


def empty_state(
    verifier: Verifier, drafter: Drafter | None, source: Source, seeds: Array, shape: StateShape
) -> LoopState:
    """A state for sources of this shape, all of whose rows are done."""
    like = jax.eval_shape(functools.partial(prefill, shape=shape), verifier, drafter, source, seeds)
    state = jax.tree.map(lambda part: jnp.zeros((shape.rows, *part.shape[1:]), part.dtype), like)
    progress = dataclasses.replace(state.progress, done=~state.progress.done)
    return dataclasses.replace(state, progress=progress)


def admit(
    verifier: Verifier,
    drafter: Drafter | None,
    state: LoopState | None,
    source: Source,
    seeds: Array,
    rows: Array,
    shape: StateShape,
) -> LoopState:
    """Starts source i in row `rows[i]`, or nowhere if the state has no such row.

    Without a state, the sources are the whole batch.
    """
    fresh = prefill(verifier, drafter, source, seeds, shape)
    if state is None:
        return fresh
    return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), state, fresh)
