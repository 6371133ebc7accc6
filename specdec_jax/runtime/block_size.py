"""Chooses k, from what a step costs on this device and how many drafts have been passing."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from specdec_jax.drafters.protocol import Drafter, within_limit
from specdec_jax.kernels.cpu import CpuKernels
from specdec_jax.kernels.protocol import Kernels

_BLOCK_SIZES = (0, 1, 3, 5, 7, 15)
# Before any drafts are seen, this many are imagined to have passed at this rate.
_GUESS_WEIGHT, _FIRST_PASS_RATE = 4, 0.75
_REMEMBERED_STEPS = 400  # older steps count for less and less
# The fractions of the time that may go to timing another k again, and to compiling a new one.
_RETRIALS, _NEW_TRIALS = 0.003, 0.05


@dataclasses.dataclass(frozen=True)
class StepCosts:
    """A first guess at a step's cost, which measurements then scale for each k."""

    free_positions: int  # up to about this many, a pass costs only the reading of the weights
    block_cost: float = 0.0  # the extra for a pass over more than one position, in greedy steps
    draft_cost: float = 0.02  # for each draft, in greedy steps

    def cost(self, k: int, rows: float) -> float:
        positions = rows * (k + 1)
        extra = self.block_cost * (positions > 1) + self.draft_cost * k
        return math.hypot(1, positions / self.free_positions) + extra


CPU_KERNELS, XLA_ON_CPU, ACCELERATOR = StepCosts(10), StepCosts(20, block_cost=1.2), StepCosts(200)


def costs_of(kernels: Kernels) -> StepCosts:
    if isinstance(kernels, CpuKernels):
        return CPU_KERNELS
    return XLA_ON_CPU if jax.default_backend() == "cpu" else ACCELERATOR


def block_sizes_of(drafter: Drafter) -> tuple[int, ...]:
    sizes = {*_BLOCK_SIZES, drafter.block_size}
    return tuple(sorted(k for k in sizes if k == within_limit(drafter, k)))


class Chooser:
    """Each k must be compiled, so a new one is taken only once it would have repaid that time."""

    def __init__(self, sizes: Sequence[int], rows: int, costs: StepCosts):
        self._sizes, self._rows, self._guess = sizes, rows, costs.cost
        # For each place in the block: the steps that reached that draft, and those that passed it.
        self._reached, self._passed = np.zeros((2, max(sizes)))
        self._scales: dict[int, float] = {}  # measured seconds over guessed cost
        self._idle = dict.fromkeys(sizes, 0.0)  # seconds since each was used
        self.steps = dict.fromkeys(sizes, 0)
        # Seconds: lost by not using the best k, of the last run, and since a k was first used.
        self._lost = self._last_run = self._since_new = 0.0
        self.k = max(sizes, key=self._speed)

    def pick(self, compile_seconds: float) -> int:
        """The k for the next run: the best, or now and then another, to measure it again."""
        if len(self._sizes) == 1:
            return self.k
        speeds = {k: self._speed(k) for k in self._sizes}
        ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
        best = ranked[0]
        if best != self.k and (self.steps[best] or self._lost > compile_seconds / 2):
            self.k, self._lost = best, 0.0
        for other in ranked:
            waste = self._last_run * max(1 - speeds[other] / speeds[self.k], 0.05)
            if self.steps[other]:
                due = self._idle[other] * _RETRIALS > waste
            else:
                near = abs(self._sizes.index(other) - self._sizes.index(self.k)) == 1
                due = near and self._since_new * _NEW_TRIALS > compile_seconds + waste
            if due and other != self.k:
                return other
        return self.k

    def observe(self, k: int, seconds: float, settled: np.ndarray) -> None:
        """`settled[rows, :]` has the number of tokens that each step settled, and zeros between."""
        counts, steps = settled[settled > 0], int(np.count_nonzero(settled, axis=1).max())
        if not steps:
            return
        keep, places = math.exp(-len(counts) / _REMEMBERED_STEPS), np.arange(k)
        self._reached[:k] = keep * self._reached[:k] + (counts[:, None] > places).sum(0)
        self._passed[:k] = keep * self._passed[:k] + (counts[:, None] > places + 1).sum(0)
        if self.steps[k]:  # a program's first run is slow, so its time is left out
            rows = len(counts) / steps * self._rows / len(settled)
            scale, weight = seconds / steps / self._guess(k, rows), steps / (steps + 30)
            self._scales[k] = (1 - weight) * self._scales.get(k, scale) + weight * scale
        self._since_new = (self._since_new + seconds) * (self.steps[k] > 0)
        self.steps[k] += steps
        self._idle = {other: (idle + seconds) * (other != k) for other, idle in self._idle.items()}
        self._last_run = seconds
        self._lost += seconds * (1 - self._speed(self.k) / max(map(self._speed, self._sizes)))

    def _speed(self, k: int) -> float:
        """Tokens in a second, for each row of a full batch."""
        tokens, chance, rate = 1.0, 1.0, _FIRST_PASS_RATE
        for passed, reached in zip(
            self._passed[:k].tolist(), self._reached[:k].tolist(), strict=True
        ):
            rate = (passed + _GUESS_WEIGHT * rate) / (reached + _GUESS_WEIGHT)
            chance *= rate
            tokens += chance
        known = min(self._scales, key=lambda other: abs(other - k), default=k)
        return tokens / self._guess(k, self._rows) / self._scales.get(known, 1)
