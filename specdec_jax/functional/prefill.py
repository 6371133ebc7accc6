"""Encodes new sources, and makes rows for them that wait for a place in the batch."""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.protocol import NO_GUESS, Drafter, Progress
from specdec_jax.functional.loop import History, LoopState
from specdec_jax.functional.policies import Drafts
from specdec_jax.functional.target import read_target
from specdec_jax.models.protocol import Source, Verifier


@dataclasses.dataclass(frozen=True)
class StateShape:
    """What stays the same for as long as a state lives. Each value compiles its own programs."""

    rows: int  # of each data shard
    source_slots: int
    output_slots: int
    drafts: Drafts
    drafting: bool  # whether it holds a state for the drafter
    start_token: int
    logprobs: bool = False

    @property
    def cache_slots(self) -> int:
        """A tree needs a slot for each node, even when the output is one token from its cap."""
        return self.output_slots + (-(-self.drafts.size // 8) * 8 if self.drafts.tree else 0)


@flax.struct.dataclass
class Arrivals:
    source: Source
    target: Source  # what each output starts with; it may have no slots
    seeds: Array  # [n]
    tickets: Array  # [n]: the host's number for each, from 1. Rows that only pad have 0


def prefill(
    verifier: Verifier, drafter: Drafter | None, arrivals: Arrivals, shape: StateShape
) -> LoopState:
    """A row for each source. Its output is its target, and its cache has slots for that alone."""
    source, target, slots = arrivals.source, arrivals.target, shape.output_slots + 1
    memory, zeros = verifier.encode(source), jnp.zeros((len(source.ids), slots), jnp.int32)
    cache = verifier.new_cache(memory, source.lengths, target.ids.shape[1], shape.source_slots)
    progress = Progress(zeros + shape.start_token, zeros[:, 0], done=source.lengths == 0)
    logprobs, drafting = jnp.zeros(zeros[:, 1:].shape, jnp.float32), None
    if drafter is not None and shape.drafting:
        ids, memory = (_widened(part, shape.source_slots) for part in (source.ids, memory))
        drafting = drafter.start(verifier, Source(ids, source.lengths), memory, slots)
    if target.ids.size:
        tokens, logprobs, scored, cache = read_target(
            verifier, cache, target, shape.start_token, slots - 1
        )
        before, progress = progress, Progress(tokens, target.lengths, progress.done)
        if drafter is not None and shape.drafting:
            drafting = drafter.observe(drafting, scored.states, before, progress)
    no_drafts = jnp.full((*zeros.shape, shape.drafts.size), NO_GUESS, jnp.int32)
    return LoopState(
        progress=progress,
        source_lengths=source.lengths,
        prefix_lengths=target.lengths,
        seeds=arrivals.seeds,
        tickets=arrivals.tickets,
        history=History(zeros.at[:, 0].set(target.lengths), no_drafts),
        logprobs=logprobs if shape.logprobs else None,
        cache=cache,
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
        cache=verifier.empty_cache(shape.rows, shape.cache_slots, shape.source_slots),
    )


def _widened(array: Array, slots: int) -> Array:
    return jnp.pad(array, [(0, 0), (0, slots - array.shape[1]), *[(0, 0)] * (array.ndim - 2)])
