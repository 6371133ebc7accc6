"""Chooses what to draft: a guess from what a step costs on this device, or nothing if that loses.

It counts tokens and steps and never reads a clock, so every run makes the same choices.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from specdec_jax.drafters.protocol import Drafter, checked_block_size, drafts_trees, within_limit
from specdec_jax.functional.policies import Drafts
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.runtime.device import Device

_BLOCK_SIZES, _TREE_SIZES = (0, 1, 3, 5, 7, 15), (3, 7, 15, 31, 63)
_PASS_RATE = 0.75  # assumed of each draft of a chain
_FEWEST_ROWS, _FEWEST_STEPS = 4, 32  # that a drafter is judged by
_REMEMBERED_TRIALS, _RESTING_TRIALS = 4, 100  # these two are in multiples of a trial's rows


class Tally(NamedTuple):
    """Of one row."""

    tokens: int
    steps: int
    offered: int = 0  # drafts


def asked_drafts(drafter: Drafter | None, options: DecodeOptions, lenient: bool) -> Drafts | None:
    """What the options fix, if they do. `lenient` suits a user who named no drafter."""
    k, size = options.block_size, options.tree_size
    if drafter is None or options.num_beams > 1 or 0 in (k, size):
        return Drafts()
    k = k and checked_block_size(k, drafter.max_block_size, lenient)
    if size and drafts_trees(drafter):
        return Drafts(size, tree=True, depth=k)
    if size:  # a chain is the tree with one branch
        return Drafts(within_limit(drafter, min(size, k or size)))
    return None if k is None else Drafts(k)


def first_guess(
    drafter: Drafter, rows: int, device: Device, costs: tuple[float, float], relaxed: bool = False
) -> Drafts:
    """Relaxed output depends on the drafts, so there a chain is of the drafter's own size."""

    def speed(drafts: Drafts) -> float:
        count, tree = drafts.size, drafts.tree
        tokens = (
            1.4 + 0.62 * math.log2(count + 1)
            if tree
            else sum(_PASS_RATE**n for n in range(count + 1))
        )
        return tokens / device.step_cost(count, tree, rows, costs) if count else 1

    own = Drafts(within_limit(drafter, drafter.block_size))
    choices = [
        Drafts(k) for k in sorted({*_BLOCK_SIZES, own.size}) if k == within_limit(drafter, k)
    ]
    if device.tree_cost is not None and drafts_trees(drafter):
        return max([Drafts()] * (not relaxed) + [Drafts(n, True) for n in _TREE_SIZES], key=speed)
    best = own if relaxed else max(choices, key=speed)
    if relaxed or not (best.size and device.ragged and hasattr(drafter, "draft_likely")):
        return best
    # A draft pays if its chance is above its cost beside a token's, which rises with the batch.
    return own._replace(least_chance=round(0.1 + 0.8 * rows / (rows + 4) + costs[1], 2))


class Chooser:
    """Keeps to one choice. Its subclasses rest the drafter where that is faster."""

    pilot = 0  # a resumed job must decode this many of its first rows again
    ends: tuple[int, ...] = ()  # the rows before which a window must end

    def __init__(self, drafts: Drafts):
        self.drafts = drafts

    def waits(self, first: int) -> bool:
        """Whether earlier rows must finish before it can pick for this one."""
        return False

    def pick(self, first: int) -> Drafts:
        """For a window that starts at this row."""
        return self.drafts

    def observe(self, number: int, drafted: bool, tally: Tally) -> None:
        """Takes note of a finished row."""


class _Judge(Chooser):
    def __init__(self, drafts: Drafts, cost: Callable[[float], float], batch: int):
        """`cost` gives that of a step with so many drafts in each row, in greedy steps."""
        super().__init__(drafts)
        self._cost, self._trial = cost, max(_FEWEST_ROWS, batch)  # the rows that it judges by

    def _verdict(self, tallies: Iterable[Tally]) -> Drafts:
        tokens, steps, offered = map(sum, zip(*tallies, strict=True))
        pays = steps < _FEWEST_STEPS or tokens >= steps * self._cost(offered / max(steps, 1))
        return self.drafts if pays else Drafts()


class PilotChooser(_Judge):
    """Judges once, by the job's first rows. A row's drafts then depend on its number alone."""

    def __init__(self, drafts: Drafts, cost: Callable[[float], float], batch: int):
        super().__init__(drafts, cost, batch)
        self._tallies: dict[int, Tally] = {}
        # The verdict holds from some batches later on, so that the batch need not drain for it.
        self.pilot, self._start = self._trial, self._trial + 7 * batch * (batch > 1)
        self.ends = self.pilot, self._start

    def waits(self, first: int) -> bool:
        return first >= self._start and len(self._tallies) < self.pilot

    def pick(self, first: int) -> Drafts:
        return self.drafts if first < self._start else self._verdict(self._tallies.values())

    def observe(self, number: int, drafted: bool, tally: Tally) -> None:
        if number < self.pilot:
            self._tallies[number] = tally


class RunningChooser(_Judge):
    """Judges by the latest rows, of any job, and now and then tries a resting drafter again."""

    _tallies: tuple[Tally, ...] = ()
    _rested = 0  # rows

    def pick(self, first: int) -> Drafts:
        tallies = self._tallies
        return self.drafts if len(tallies) < self._trial else self._verdict(tallies)

    def observe(self, number: int, drafted: bool, tally: Tally) -> None:
        if drafted:
            self._tallies = (*self._tallies, tally)[-_REMEMBERED_TRIALS * self._trial :]
        elif tally.steps:
            self._rested += 1
            if self._rested >= _RESTING_TRIALS * self._trial:
                self._tallies, self._rested = (), 0
