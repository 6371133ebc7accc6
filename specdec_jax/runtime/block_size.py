"""Chooses k: a guess from what a step costs on this device, or 0 if the drafts do not pay.

It counts tokens and steps and never reads a clock, so every run makes the same choices.
"""

from typing import NamedTuple

from specdec_jax.drafters.protocol import Drafter, checked_block_size, within_limit
from specdec_jax.options import DecodeOptions
from specdec_jax.runtime.device import Device

_BLOCK_SIZES = (0, 1, 3, 5, 7, 15)
_PASS_RATE = 0.75  # assumed of each draft, for the first guess
_FEWEST_ROWS = 4  # that a drafter is judged by
_REMEMBERED_TRIALS, _RESTING_TRIALS = 4, 100  # these two are in multiples of a trial's rows


class Tally(NamedTuple):
    """Of one row."""

    tokens: int
    steps: int


def block_size_of(drafter: Drafter | None, options: DecodeOptions, lenient: bool) -> int | None:
    """The k that the options fix, if they do. `lenient` suits a user who named no drafter."""
    if drafter is None or options.num_beams > 1:
        return 0
    if options.block_size is not None:
        return checked_block_size(options.block_size, drafter.max_block_size, lenient)
    # Relaxed output depends on k, so there it is the drafter's own.
    return within_limit(drafter, drafter.block_size) if options.beta > 1 else None


def first_guess(drafter: Drafter, rows: int, device: Device) -> int:
    def speed(k: int) -> float:
        return sum(_PASS_RATE**n for n in range(k + 1)) / device.step_cost(k, rows)

    sizes = {*_BLOCK_SIZES, drafter.block_size}
    return max(sorted(k for k in sizes if k == within_limit(drafter, k)), key=speed)


class Chooser:
    """Keeps one k. Its subclasses rest the drafter where that is faster."""

    pilot = 0  # a resumed job must decode this many of its first rows again
    ends: tuple[int, ...] = ()  # the rows before which a window must end

    def __init__(self, k: int, cost: float = 1.0, batch: int = 1):
        """`cost` is that of a step with k drafts, in greedy steps."""
        self.k, self._cost, self._batch = k, cost, batch
        self._trial = max(_FEWEST_ROWS, batch)  # the rows that it judges by

    def waits(self, first: int) -> bool:
        """Whether earlier rows must finish before it can pick for this one."""
        return False

    def pick(self, first: int) -> int:
        """The k for a window that starts at this row."""
        return self.k

    def observe(self, number: int, k: int, tally: Tally) -> None:
        """Takes note of a finished row."""

    def _pays(self, tallies: list[Tally]) -> bool:
        return sum(row.tokens for row in tallies) >= self._cost * sum(row.steps for row in tallies)


class PilotChooser(Chooser):
    """Judges once, by the job's first rows. A row's k then depends on its number alone."""

    def __init__(self, k: int, cost: float, batch: int):
        super().__init__(k, cost, batch)
        self._tallies: dict[int, Tally] = {}
        # The verdict holds from some batches later on, so that the batch need not drain for it.
        self.pilot, self._start = self._trial, self._trial + 7 * batch * (batch > 1)
        self.ends = self.pilot, self._start

    def waits(self, first: int) -> bool:
        return first >= self._start and len(self._tallies) < self.pilot

    def pick(self, first: int) -> int:
        return self.k if first < self._start or self._pays(list(self._tallies.values())) else 0

    def observe(self, number: int, k: int, tally: Tally) -> None:
        if number < self.pilot:
            self._tallies[number] = tally


class RunningChooser(Chooser):
    """Judges by the latest rows, of any job, and now and then tries a resting drafter again."""

    def __init__(self, k: int, cost: float, batch: int):
        super().__init__(k, cost, batch)
        self._tallies: list[Tally] = []
        self._rested = 0  # rows

    def pick(self, first: int) -> int:
        return self.k if len(self._tallies) < self._trial or self._pays(self._tallies) else 0

    def observe(self, number: int, k: int, tally: Tally) -> None:
        if k:
            self._tallies = [*self._tallies, tally][-_REMEMBERED_TRIALS * self._trial :]
        elif tally.steps:
            self._rested += 1
            if self._rested >= _RESTING_TRIALS * self._trial:
                self._tallies, self._rested = [], 0
