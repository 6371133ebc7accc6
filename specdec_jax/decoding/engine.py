"""Runs sources of token ids through the loop, or through beam search."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from specdec_jax import hosts
from specdec_jax.decoding.batching import Sources, groups, output_slots, pad_sources
from specdec_jax.decoding.beam import Beam, beam_search
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.pace import ACCELERATOR, CPU_KERNELS, XLA_ON_CPU, Pace
from specdec_jax.decoding.programs import Programs
from specdec_jax.decoding.rules import Rules
from specdec_jax.decoding.slots import Decoded, Shape, Slots, Task
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.kernels import CpuKernels
from specdec_jax.models.protocol import Source
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.sharding import Layout, own_rows

# Steps between looks at the batch. While sources wait, looks come this often in a row's life.
_LONGEST_RUN, _SHORTEST_RUN, _LOOKS = 16, 2, 6


class Engine:
    """Takes this host's share of a job. `rows` is always those of one data shard."""

    def __init__(self, verifier: EncoderDecoder, drafter: Drafter | None, layout: Layout):
        self.drafter = drafter
        self.programs = Programs(verifier, jax.device_put(drafter, layout.sharding()), layout)
        self.steps_by_k: collections.Counter[int] = collections.Counter()
        self._paces: dict[tuple[int, int, tuple[int, ...]], Pace] = {}
        self._device = XLA_ON_CPU if jax.default_backend() == "cpu" else ACCELERATOR
        if isinstance(verifier.kernels, CpuKernels):
            self._device = CPU_KERNELS

    def decode(
        self, tasks: Sequence[Task], policy: Policy, rows: int, widths: tuple[int, ...]
    ) -> Iterator[tuple[int, Decoded]]:
        """Each task's number and output, as they finish. k is chosen among `widths`."""
        lives: collections.deque[int] = collections.deque(maxlen=64)

        def budget(slots: Slots) -> int:
            life = sum(lives) / len(lives) if lives else _LONGEST_RUN
            soon = min(max(_SHORTEST_RUN, int(life / _LOOKS)), _LONGEST_RUN)
            return soon if slots.queue and batch > 1 else _LONGEST_RUN

        batch = rows * self.programs.layout.data
        for slots in self._runs(tasks, policy, rows, widths, budget):
            for number, decoded in slots.finished(self.programs.watched):
                lives.append(decoded.steps)
                yield number, decoded

    def first_guess(self, rows: int, widths: tuple[int, ...]) -> int:
        """The k that a job starts with, before anything is timed."""
        return Pace(widths, rows, self._device).k

    def follow(self, task: Task, policy: Policy, widths: tuple[int, ...]) -> Iterator[list[int]]:
        """One task's output so far, after each step."""
        for slots in self._runs([task], policy, 1, widths, lambda slots: 1):
            yield from slots.so_far()
            collections.deque(slots.finished(), maxlen=0)

    def _runs(
        self,
        tasks: Sequence[Task],
        policy: Policy,
        rows: int,
        widths: tuple[int, ...],
        budget: Callable[[Slots], int],
    ) -> Iterator[Slots]:
        programs = self.programs
        fewest = 2 * rows * len(programs.layout.share.shards) if rows > 1 else 1

        def pick() -> int:
            return pace.pick(max(programs.compile_seconds["run"], default=0))

        for order, width in groups([task.source for task in tasks], fewest):
            # Each bucket has programs of its own, and a step costs more in a wider one.
            pace = self._paces.setdefault((rows, width, widths), Pace(widths, rows, self._device))
            drafting = bool(hosts.highest(programs.watched or max(pick(), pace.k) > 0))
            shape = Shape(rows, width, max(widths), drafting)
            slots = Slots(programs, (tasks[index] for index in order), policy, shape)
            while slots.refill():
                # Hosts time their steps apart, so the first one chooses for all.
                k = pick() if drafting and hosts.is_first() else 0
                k, negated = hosts.highest([k, -budget(slots)]).tolist()
                before, steps = programs.seconds["run"], pace.steps[k]
                settled = slots.advance(k, -negated)
                pace.observe(k, programs.seconds["run"] - before, settled)
                self.steps_by_k[k] += pace.steps[k] - steps
                yield slots

    def search(
        self, tasks: Sequence[Task], rules: Rules, beam: Beam, rows: int
    ) -> Iterator[tuple[int, Decoded]]:
        sources = [task.source for task in tasks]
        for index, found in self.in_batches(best_beam, sources, rows, rules, beam):
            tokens, length, steps = found
            yield tasks[index].number, Decoded(tokens[1 : length + 1].tolist(), int(steps))

    def in_batches(
        self,
        function: Callable[..., Any],
        sources: Sources,
        rows: int,
        rules: Rules,
        beam: Beam,
    ) -> Iterator[tuple[int, Any]]:
        """Each source's index, and its row of what a function for `Programs.call` makes of it."""
        layout = self.programs.layout
        size = rows * len(layout.share.shards)
        for order, width in groups(sources, size):
            for first in range(0, int(hosts.highest(len(order))), size):
                indices = order[first : first + size]
                source = layout.spread(pad_sources([sources[i] for i in indices], size, width))
                slots = output_slots(rules, width)
                result = self.programs.call(function, (source,), (rules, beam), slots=slots)
                result = jax.tree.map(own_rows, result)
                for row, index in enumerate(indices):
                    yield index, jax.tree.map(lambda part, r=row: part[r], result)


def best_beam(
    verifier: EncoderDecoder, _: Any, source: Source, rules: Rules, beam: Beam, slots: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    return beam_search(verifier, verifier.encode(source), source.lengths, rules, beam, slots)
