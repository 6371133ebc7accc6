"""Continuous batching: a loop state whose finished rows take new sources as the rest run on."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax import hosts
from specdec_jax.decoding import loop
from specdec_jax.decoding.batching import output_slots, pad_sources
from specdec_jax.decoding.loop import History, LoopState, Policy
from specdec_jax.decoding.programs import Programs
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.models.protocol import Source, Verifier
from specdec_jax.sharding import own_rows

_FREE = -1


class Task(NamedTuple):
    number: int  # its place in the input
    source: Sequence[int]
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Decoded:
    ids: list[int]
    steps: int
    history: Any = dataclasses.field(default=None, compare=False)  # its row of a History
    seen: Any = dataclasses.field(default=None, compare=False)  # a watching drafter's state


@dataclasses.dataclass(frozen=True)
class Shape:
    rows: int  # of each data shard
    width: int  # the sources' bucket
    widest: int  # the largest k
    drafting: bool  # whether the drafter is started at all


class Slots:
    """Each host fills its own rows from its own queue, and all make the same calls."""

    def __init__(self, programs: Programs, tasks: Iterable[Task], policy: Policy, shape: Shape):
        self._programs, self._policy, self._shape = programs, policy, shape
        self.queue = collections.deque(tasks)
        self._owners = np.full((len(programs.layout.share.shards), shape.rows), _FREE)
        self._cursors = np.zeros(self._owners.size, int)
        self._state: Any = None

    def refill(self) -> bool:
        """Gives free rows new sources, and says whether any host has a row to run."""
        group = encoder_rows(self._shape.rows)
        while True:
            free = self._owners == _FREE
            ranks = free.cumsum(axis=1) - 1
            shards, rows = np.nonzero(free & (ranks < group))
            enough = len(rows) >= min(len(self.queue), len(free) * group / 2)
            wanted, running = hosts.highest([enough and bool(self.queue), not free.all()])
            if not wanted:
                if not running:  # or its cache would still be held when the next one is made
                    self._state = None
                return bool(running)
            order = np.argsort(ranks[shards, rows], kind="stable")[: len(self.queue)]
            self._admit(shards[order], rows[order], ranks[shards, rows][order], group)

    def _admit(self, shards: np.ndarray, rows: np.ndarray, ranks: np.ndarray, group: int) -> None:
        size = len(self._owners) * group
        sources: list[Sequence[int]] = [()] * size
        seeds, places = np.zeros(size, np.int32), np.full(size, self._shape.rows, np.int32)
        for shard, row, rank in zip(shards, rows, ranks, strict=True):
            task, at = self.queue.popleft(), shard * group + rank
            sources[at], seeds[at], places[at] = task.source, task.seed, row
            self._owners[shard, row] = task.number
            self._cursors[shard * self._shape.rows + row] = 0
        own = pad_sources(sources, size, self._shape.width), seeds, places
        batch = self._programs.layout.spread(own)
        self._state = admit(self._programs, self._state, batch, self._policy, self._shape)

    def advance(self, k: int, budget: int) -> np.ndarray:
        """Runs up to `budget` steps. Gives `[rows, slots]`: what each settled, where it began."""
        policy = dataclasses.replace(self._policy, k=k)
        self._state = advance(self._programs, self._state, policy, budget)
        settled = own_rows(self._state.history.settled)
        settled[np.arange(settled.shape[1]) < self._cursors[:, None]] = 0
        self._cursors += settled.sum(axis=1)
        return settled

    def so_far(self) -> list[list[int]]:
        """The output of each row that has a source."""
        tokens, rows = own_rows(self._state.progress.tokens), np.flatnonzero(self._owners != _FREE)
        return [tokens[row, 1 : self._cursors[row] + 1].tolist() for row in rows]

    def finished(self, watched: bool = False) -> Iterator[tuple[int, Decoded]]:
        """Frees the rows that are done, and gives their numbers and outputs."""
        state, owners = self._state, self._owners.reshape(-1)
        rows = np.flatnonzero(own_rows(state.progress.done) & (owners != _FREE))
        if not len(rows):
            return
        kept = state.progress.tokens, state.history, state.drafter if watched else None
        tokens, history, seen = jax.tree.map(own_rows, kept)
        for row in rows:
            number, length, owners[row] = int(owners[row]), self._cursors[row], _FREE
            own = History(history.settled[row, :length].copy(), history.drafts[row, :length].copy())
            ids, steps = tokens[row, 1 : length + 1].tolist(), int(np.count_nonzero(own.settled))
            yield number, Decoded(ids, steps, own, jax.tree.map(lambda a, r=row: a[r], seen))


def encoder_rows(rows: int) -> int:
    """The sources that it takes at a time: fewer waste its batch, and more waste the loop's."""
    return max(1, rows // 4)


def admit(
    programs: Programs,
    state: LoopState | None,
    batch: tuple[Source, Array, Array],
    policy: Policy,
    shape: Shape,
) -> LoopState:
    """Encodes sources, with their seeds, into given rows of their shards, if there are such."""
    source, seeds, places = batch
    slots = output_slots(policy.rules, shape.width)
    static: dict[str, Any] = {
        "start_token": policy.rules.start_token,
        "slots": slots,
        "widest": shape.widest,
    }
    fresh, memory = programs.call(prefill, (source, seeds), **static)
    if shape.drafting:
        drafter = programs.call(start_drafter, (source, memory), slots=slots)
        fresh = dataclasses.replace(fresh, drafter=drafter)
    if state is None:
        return fresh if shape.rows == 1 else programs.call(widen, (fresh,), rows_wanted=shape.rows)
    return programs.call(insert, (state, fresh, places), donate=True)


def advance(programs: Programs, state: LoopState, policy: Policy, budget: int) -> LoopState:
    """With k = 0 the drafter rests, and its state is only stale when it next drafts."""
    if policy.k or programs.watched:
        return programs.call(run, (state,), (policy, budget), donate=True)
    after = programs.call(run, (dataclasses.replace(state, drafter=None),), (policy, budget), True)
    return dataclasses.replace(after, drafter=state.drafter)


# What follows is compiled.


def prefill(verifier: Verifier, _: Any, source: Source, seeds: Array, **static: int) -> Any:
    return loop.prefill(verifier, source, seeds, **static)


def start_drafter(
    verifier: Verifier, drafter: Drafter, source: Source, memory: Array, slots: int
) -> Any:
    return drafter.start(verifier, source, memory, slots)


def widen(_: Any, __: Any, state: LoopState, rows_wanted: int) -> LoopState:
    """Adds rows that are done."""
    rows = len(state.seeds)
    state = jax.tree.map(
        lambda part: jnp.pad(part, [(0, rows_wanted - rows)] + [(0, 0)] * (part.ndim - 1)), state
    )
    done = state.progress.done | (jnp.arange(rows_wanted) >= rows)
    return dataclasses.replace(state, progress=dataclasses.replace(state.progress, done=done))


def insert(_: Any, __: Any, state: LoopState, fresh: LoopState, places: Array) -> LoopState:
    return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), state, fresh)


def run(
    verifier: Verifier, drafter: Drafter | None, state: LoopState, policy: Policy, budget: Array
) -> LoopState:
    resting = policy.k == 0 and state.drafter is None
    return loop.run(verifier, None if resting else drafter, state, policy, budget)
