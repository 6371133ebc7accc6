"""Continuous batching: a row that finishes takes the next source, while the others run on.

The scheduler owns the rows, and calls two compiled functions on them: `admit` and `run`. Each host
fills its own rows from its own queue. All hosts must make the same calls, so they settle each
choice with `hosts.highest`.
"""

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specdec_jax import hosts
from specdec_jax.decoding import loop
from specdec_jax.decoding.loop import History
from specdec_jax.decoding.policy import Policy
from specdec_jax.decoding.prefill import StateShape, admit, empty_state
from specdec_jax.drafters.protocol import is_watching
from specdec_jax.runtime.batching import groups, output_slots, pad_sources
from specdec_jax.runtime.block_size import Chooser
from specdec_jax.runtime.engine import Engine
from specdec_jax.sharding import own_rows

_FREE = -1  # in the place of a request's number
# The steps in one run of the loop. While sources wait, it stops about six times in a row's life.
_LONGEST_RUN, _SHORTEST_RUN, _RUNS_IN_A_LIFE = 16, 2, 6


class Request(NamedTuple):
    number: int  # its place in the input
    source: Sequence[int]
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Decoded:
    ids: list[int]
    steps: int
    history: Any = dataclasses.field(default=None, compare=False)  # its row of a History
    seen: Any = dataclasses.field(default=None, compare=False)  # the state of a watching drafter


def sources_at_once(rows: int) -> int:
    """Sources per refill: fewer underuse the encoder, and more leave the decoder's rows idle."""
    return max(1, rows // 4)


class Scheduler:
    def __init__(self, engine: Engine, policy: Policy, rows: int, block_sizes: tuple[int, ...]):
        """`rows` are those of each data shard. Each run of the loop takes one of `block_sizes`."""
        self._engine, self._policy, self._block_sizes = engine, policy, block_sizes
        self._watching = is_watching(engine.drafter)
        self._rows, self._shards = rows, len(engine.layout.share.shards)
        self._numbers = np.full(self._shards * rows, _FREE)  # the request in each of our rows
        self._cursors = np.zeros(self._shards * rows, int)
        self._lives: collections.deque[int] = collections.deque(maxlen=64)  # recent rows' steps

    def decode(
        self, requests: Sequence[Request], every: int | None = None
    ) -> Iterator[tuple[int, Decoded]]:
        """Each request's number and output, as they finish.

        With `every`, it also gives the unfinished outputs after each so many steps.
        """
        fewest = 2 * len(self._numbers) if self._rows > 1 else 1
        for indices, source_slots in groups([request.source for request in requests], fewest):
            self._begin([requests[index] for index in indices], source_slots)
            while self._refill():
                self._run(every or self._budget())
                yield from self._collect(unfinished_too=every is not None)

    def _begin(self, requests: list[Request], source_slots: int) -> None:
        """Sets up for a group of requests whose sources fit in `source_slots`."""
        self._queue, self._source_slots = collections.deque(requests), source_slots
        self._state: Any = None  # the earlier group's cache goes before the next one is made
        # A step costs more with longer sources, so each bucket's steps are timed apart.
        fresh = Chooser(self._block_sizes, self._rows, self._engine.costs)
        key = self._rows, source_slots, self._block_sizes
        self._chooser = self._engine.choosers.setdefault(key, fresh)
        drafting = hosts.highest(self._watching or max(self._next_k(), self._chooser.k) > 0)
        self._shape = StateShape(
            rows=self._rows,
            slots=output_slots(self._policy.rules, source_slots),
            largest_k=max(self._block_sizes),
            drafting=bool(drafting),
            start_token=self._policy.rules.start_token,
        )

    def _refill(self) -> bool:
        """Gives free rows new sources, and says whether any host has a row to run."""
        at_once = sources_at_once(self._rows)
        while True:
            free = (self._numbers == _FREE).reshape(self._shards, self._rows)
            # Each shard offers its first free rows, and the shards take turns to be filled.
            offers = [np.flatnonzero(shard)[:at_once] for shard in free]
            turns = sorted(
                (i, shard) for shard, rows in enumerate(offers) for i in range(len(rows))
            )
            worthwhile = len(turns) >= min(len(self._queue), self._shards * at_once / 2)
            wanted, running = hosts.highest([worthwhile and bool(self._queue), not free.all()])
            if not wanted:
                return bool(running)
            self._admit([(shard, i, offers[shard][i]) for i, shard in turns[: len(self._queue)]])

    def _admit(self, openings: list[tuple[int, int, int]]) -> None:
        """Takes a request for each opening: a shard, a place among its new sources, and a row."""
        engine, at_once = self._engine, sources_at_once(self._rows)
        size = self._shards * at_once
        sources: list[Sequence[int]] = [()] * size
        seeds, rows = np.zeros(size, np.int32), np.full(size, self._rows, np.int32)
        for shard, place, row in openings:
            request, at, own = self._queue.popleft(), shard * at_once + place, shard * self._rows
            sources[at], seeds[at], rows[at] = request.source, request.seed, row
            self._numbers[own + row], self._cursors[own + row] = request.number, 0
        new = engine.layout.spread((pad_sources(sources, size, self._source_slots), seeds, rows))
        if self._rows * engine.layout.data == 1:  # the new source is the whole batch
            self._state = None
        elif self._state is None:
            self._state = engine.call(empty_state, new[:2], shape=self._shape)
        self._state = engine.call(admit, (self._state, *new), donate=True, shape=self._shape)

    def _budget(self) -> int:
        """The steps to run before looking for finished rows."""
        if not self._queue or self._rows * self._engine.layout.data == 1:
            return _LONGEST_RUN
        life = statistics.fmean(self._lives or [_LONGEST_RUN])
        return min(max(_SHORTEST_RUN, int(life / _RUNS_IN_A_LIFE)), _LONGEST_RUN)

    def _next_k(self) -> int:
        return self._chooser.pick(max(self._engine.compile_seconds["run"], default=0))

    def _run(self, budget: int) -> None:
        """Runs up to `budget` steps of the loop, and tells the chooser how they went."""
        # Each host has its own timings, so the first chooses k. The lowest budget holds for all.
        k = self._next_k() if self._shape.drafting and hosts.is_first() else 0
        k, negated_budget = hosts.highest([k, -budget]).tolist()
        engine, state, before = self._engine, self._state, self._engine.seconds["run"]
        resting = k == 0 and not self._watching  # then the drafter's state sits this run out
        given = dataclasses.replace(state, drafter=None) if resting else state
        policy = dataclasses.replace(self._policy, k=k)
        after = engine.call(loop.run, (given,), (policy, -negated_budget), donate=True)
        self._state = dataclasses.replace(after, drafter=state.drafter) if resting else after

        settled = own_rows(after.history.settled)
        settled[np.arange(settled.shape[1]) < self._cursors[:, None]] = 0  # earlier runs' steps
        self._cursors += settled.sum(axis=1)
        engine.steps_by_k[k] += int(np.count_nonzero(settled, axis=1).max())
        self._chooser.observe(k, engine.seconds["run"] - before, settled)

    def _collect(self, unfinished_too: bool) -> Iterator[tuple[int, Decoded]]:
        """Gives the outputs of the rows that are done, and frees those rows."""
        state, done = self._state, own_rows(self._state.progress.done)
        rows = np.flatnonzero((done | unfinished_too) & (self._numbers != _FREE))
        if not len(rows):
            return
        wanted = state.progress.tokens, state.history, state.drafter if self._watching else None
        tokens, history, seen = jax.tree.map(own_rows, wanted)
        for row in rows:
            number, length = int(self._numbers[row]), self._cursors[row]
            own = History(history.settled[row, :length].copy(), history.drafts[row, :length].copy())
            ids, steps = tokens[row, 1 : length + 1].tolist(), int(np.count_nonzero(own.settled))
            if done[row]:
                self._numbers[row] = _FREE
                self._lives.append(steps)
            yield number, Decoded(ids, steps, own, jax.tree.map(lambda a, r=row: a[r], seen))
