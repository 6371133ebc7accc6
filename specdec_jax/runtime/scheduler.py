"""Continuous batching: a row that finishes takes the next source, while the others run on.

The scheduler calls two programs in turn. `admit` encodes some sources, and `run` steps until each
of them has taken a finished row's place. Which calls it makes depends only on the sources' lengths,
so hosts agree once for each window and an accelerator never waits for an answer.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from specdec_jax.drafters.protocol import is_watching
from specdec_jax.functional.loop import History
from specdec_jax.functional.policies import Policy
from specdec_jax.functional.prefill import Arrivals, StateShape, empty_state
from specdec_jax.functional.refill import Outputs, admit, rows_at_once, run
from specdec_jax.runtime.batching import Buckets, Request, arrivals_of, by_bucket, output_slots
from specdec_jax.runtime.engine import Engine
from specdec_jax.runtime.search import Decoded, Finished, Pace, Search
from specdec_jax.sharding import own_rows

# Sources of up to this length share one batch, so that it need not drain between their buckets.
SENTENCE_SLOTS = 128
_ENDLESS = 2**30  # steps


class Scheduler(Search):
    def __init__(self, engine: Engine, policy: Policy, shrink: bool = False):
        super().__init__(engine, policy, shrink)
        self._tickets = itertools.count(1)
        self._numbers: dict[int, Any] = {}  # by ticket, of the requests that are under way
        self._shape: Any = None
        self._state: Any = None
        self._waiting: Any = None  # None once the batch has drained
        self._handover: Any = None
        self._counted = 0  # of the handover's steps

    def decode(
        self, requests: Sequence[Request], pace: Pace, drain: bool = True, every: int | None = None
    ) -> Iterator[Finished]:
        """With `every`, the drain also gives the unfinished outputs after each so many steps."""
        shards, admitting = len(self._engine.layout.share.shards), False
        buckets = by_bucket(requests)
        shapes = {size: self._shape_for(size.source, pace) for size in buckets}
        # The buckets that fit the running batch go first.
        for size in sorted(buckets, key=lambda size: shapes[size] != self._shape):
            (own, most), shape = buckets[size], shapes[size]
            count = self._encoded_together(shape)
            for first in range(0, most, count * shards):
                arrivals = self._arrivals(own[first : first + count * shards], count, size)
                if shape != self._shape:
                    yield from self._drain()
                    self._shape, self._state = shape, None  # the earlier cache goes first
                elif admitting:
                    yield from self._make_room()
                # The encoder works while the host reads the last outputs.
                self._waiting, handover = self._engine.call(admit, (arrivals,), shape=shape)
                if self._state is None:
                    self._state = self._engine.call(empty_state, (self._waiting,), shape=shape)
                elif admitting:
                    yield self._displaced()
                self._handover, self._counted, admitting = handover, 0, True
        if drain:
            yield from self._drain(every)
        elif admitting:
            yield from self._make_room()
            yield self._displaced()

    def compile(self, buckets: Iterable[Buckets], pace: Pace) -> Any:
        call, spread, kept = self._engine.call, self._engine.layout.spread_shapes, None
        for size in sorted(buckets):
            shape = self._shape_for(size.source, pace)
            arrivals = spread(arrivals_of({}, self._encoded_together(shape), size))
            waiting, handover = call(admit, (arrivals,), shape=shape)
            state = call(empty_state, (waiting,), shape=shape)
            kept = self._call_run((state, handover), waiting, shape), waiting
        return kept

    def cache_sizes(self, bucket: int, pace: Pace) -> tuple[int, int, int]:
        shape = self._shape_for(bucket, pace)
        return shape.rows, shape.source_slots, shape.cache_slots

    def _shape_for(self, bucket: int, pace: Pace) -> StateShape:
        slots = max(bucket, SENTENCE_SLOTS)
        return StateShape(
            rows=self._rows(pace, slots),
            source_slots=slots,
            output_slots=output_slots(self._rules, slots),
            drafts=pace.drafts,
            drafting=pace.drafts.size > 0 or is_watching(self._engine.drafter),
            start_token=self._rules.start_token,
            logprobs=self._policy.logprobs,
        )

    def _encoded_together(self, shape: StateShape) -> int:
        """On each data shard. It is the same for all the buckets of a batch, as `run` needs."""
        count = min(shape.rows, self._engine.device.encoder_tokens // shape.source_slots)
        group = rows_at_once(shape.rows)
        return max(count // group, 1) * group

    def _arrivals(self, requests: Sequence[Request], count: int, buckets: Buckets) -> Arrivals:
        """Deals the requests to this host's shards, which have `count` places each."""
        shards = len(self._engine.layout.share.shards)
        dealt = {i % shards * count + i // shards: request for i, request in enumerate(requests)}
        arrivals: Any = arrivals_of(dealt, count * shards, buckets)
        for place, request in dealt.items():
            arrivals.tickets[place] = ticket = next(self._tickets)
            self._numbers[ticket] = request.number
        return self._engine.layout.spread(arrivals)

    def _make_room(self) -> Iterator[Finished]:
        """Runs until no row waits. A CPU comes back now and then, so that it can be stopped."""
        budget = self._engine.device.run_steps
        self._run(budget, drain=False)
        while budget and (own_rows(self._handover.remaining) > 0).any():
            yield []
            self._run(budget, drain=False)

    def _drain(self, every: int | None = None) -> Iterator[Finished]:
        budget = every or self._engine.device.run_steps
        while self._waiting is not None:
            self._run(budget, drain=True)
            in_batch = Outputs.of(self._state, self._engine.drafter)
            finished = [*self._displaced(), *self._read(in_batch, unfinished_too=bool(every))]
            if not (budget and self._numbers.keys() & self._admitted()):
                self._waiting = None
            yield finished

    def _admitted(self) -> set[int]:
        return {*own_rows(self._state.tickets).tolist(), *own_rows(self._waiting.tickets).tolist()}

    def _run(self, budget: int | None, drain: bool) -> None:
        changing = self._state, self._handover
        self._state, self._handover = self._call_run(
            changing, self._waiting, self._shape, budget or _ENDLESS, drain
        )

    def _call_run(
        self, changing: Any, waiting: Any, shape: StateShape, budget: int = 0, drain: bool = False
    ) -> Any:
        shared = (
            dataclasses.replace(self._policy, drafts=shape.drafts),
            np.int32(budget),
            np.bool_(drain),
        )
        return self._engine.call(run, (changing, waiting), shared, donate=True)

    def _displaced(self) -> Finished:
        """The outputs that the latest sources have pushed out of the batch."""
        engine, steps = self._engine, int(own_rows(self._handover.steps).max())
        new, self._counted = steps - self._counted, steps
        engine.steps[self._shape.drafts] += new
        engine.row_steps += new * self._shape.rows * len(engine.layout.share.shards)
        return self._read(self._handover.displaced)

    def _read(self, outputs: Outputs, unfinished_too: bool = False) -> Finished:
        tickets, done = own_rows(outputs.tickets).tolist(), own_rows(outputs.progress.done)
        wanted = [
            i for i, t in enumerate(tickets) if t in self._numbers and (done[i] or unfinished_too)
        ]
        rows, finished = wanted and jax.tree.map(own_rows, outputs), []
        for index in wanted:
            row = jax.tree.map(lambda part, index=index: part[index], rows)
            length, ticket = row.progress.cursor, tickets[index]
            own = History(row.history.settled[:length].copy(), row.history.drafts[:length].copy())
            ids, steps = row.progress.tokens[1 : length + 1].tolist(), np.count_nonzero(own.settled)
            number = self._numbers.pop(ticket) if done[index] else self._numbers[ticket]
            logprobs = None if row.logprobs is None else row.logprobs[:length].tolist()
            finished.append((number, Decoded(ids, int(steps), own, row.seen, logprobs)))
        return finished
