"""What a step costs with each kind of drafts: measured by tuning, or else a stated first guess."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from specdec_jax.drafters.protocol import drafts_trees, within_limit
from specdec_jax.engine.engine import Engine
from specdec_jax.errors import require
from specdec_jax.functional.policies import Drafts
from specdec_jax.kernels.xla_attention import CacheWrite
from specdec_jax.models.verifiers import verifies_trees
from specdec_jax.options.decoding import MAX_BLOCK_SIZE

CHAIN_SIZES, TREE_SIZES = (1, 3, 5, 7, 15), (3, 7, 15, 31, 63)
_ASSUMED_ACCEPTANCE = 0.75  # The first guess supposes that each draft of a chain passes this often.
_TREE_DEPTH = 8  # A tree's acceptance is compared with that of a chain of at most this length.
# Tuning leaves out the drafter's work on each source, so drafts must promise this much to be used.
_LEAST_SPEEDUP = 1.05
# Timings that differ by less than this factor, plus this many milliseconds, may be noise.
_NOISE_FACTOR, _NOISE_MILLISECONDS = 1.1, 0.05


class Acceptance(NamedTuple):
    """Totals over some outputs. A target prefix and its pass are not counted."""

    tokens: int = 0
    steps: int = 0
    offered: int = 0  # The drafts on the paths that were verified.

    @classmethod
    def total(cls, parts: Any) -> "Acceptance":
        columns = zip(*parts, strict=True)
        return cls(*(sum(column) for column in columns))

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / max(self.steps, 1)

    @property
    def offered_per_step(self) -> float:
        return self.offered / max(self.steps, 1)


class Observed(NamedTuple):
    """The acceptance that some drafts had on a job's first rows."""

    drafts: Drafts
    acceptance: Acceptance


@dataclasses.dataclass(frozen=True)
class StepCost:
    drafts: Drafts
    milliseconds: float  # For one step of the whole batch, drafting included.
    tokens_per_step: float  # This and the next are of the texts that it was tuned on.
    offered_per_step: float


@dataclasses.dataclass(frozen=True, repr=False)
class MeasuredCosts:
    """The result of tuning, which prints as a table. The first of `rows` has no drafts."""

    setup: dict[str, Any]  # The device, model, drafter, type, batch size and source length.
    rows: tuple[StepCost, ...]
    skips_padding: bool  # Whether a draft that is not offered costs nothing, as on the CPU kernels.
    cache_write: CacheWrite = None  # The faster way, on a device that has two worth trying.
    complete: bool = True  # This is False if time ran out before all the drafts were tried.
    basis = "costs measured on this device"

    def speedups(self, observed: Observed | None = None) -> dict[Drafts, float]:
        """Returns the expected speed of each kind of drafts, over greedy decoding's.

        With `observed`, every row's acceptance is moved by as much as the observed one differs
        from what those same drafts had during tuning.
        """
        greedy, odds_factor, offered_factor = self.rows[0], 1.0, 1.0
        for row in self.rows[1:]:
            if observed and row.drafts == observed.drafts:
                seen = observed.acceptance
                tuned_odds = _odds(row.drafts, row.tokens_per_step)
                odds_factor = _odds(row.drafts, seen.tokens_per_step) / tuned_odds
                offered_factor = seen.offered_per_step / max(row.offered_per_step, 1e-3)

        speedups = {greedy.drafts: 1.0}
        for row in self.rows[1:]:
            tokens = _tokens(row.drafts, odds_factor * _odds(row.drafts, row.tokens_per_step))
            milliseconds = row.milliseconds
            if self.skips_padding and not row.drafts.tree:
                offered = min(row.offered_per_step * offered_factor, row.drafts.size)
                milliseconds += (offered - row.offered_per_step) * self.milliseconds_for_a_draft()
            speedups[row.drafts] = tokens / max(milliseconds / greedy.milliseconds, 1.0)
        return speedups

    def best(self, observed: Observed | None = None) -> Drafts:
        speedups = self.speedups(observed)
        fastest = max(speedups, key=speedups.__getitem__)
        return fastest if speedups[fastest] >= _LEAST_SPEEDUP else Drafts()

    def milliseconds_for_a_draft(self) -> float:
        chains = [row for row in self.rows if not row.drafts.tree]
        longest = max(chains, key=lambda row: row.offered_per_step)
        extra = longest.milliseconds - self.rows[0].milliseconds
        return max(extra, 0) / max(longest.offered_per_step, 1)

    def as_record(self) -> dict[str, Any]:
        speedups = self.speedups()
        rows = [
            vars(row) | {"drafts": row.drafts._asdict(), "speedup": speedups[row.drafts]}
            for row in self.rows
        ]
        return vars(self) | {"rows": rows}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "MeasuredCosts":
        numbers = "milliseconds", "tokens_per_step", "offered_per_step"
        rows = [
            StepCost(Drafts(**row["drafts"]), *(float(row[name]) for name in numbers))
            for row in record["rows"]
        ]
        is_sound = all(
            0 < row.milliseconds < math.inf
            and 0 <= row.tokens_per_step < math.inf
            and 0 <= row.offered_per_step < math.inf
            and type(row.drafts.size) is int
            and 0 <= row.drafts.size <= MAX_BLOCK_SIZE
            and 0 <= row.drafts.min_probability < math.inf
            for row in rows
        )
        cache_write = record["cache_write"]
        is_sound &= cache_write in (None, "scatter", "product") and rows[0].drafts == Drafts()
        require(is_sound and not too_slow(rows), "these costs are impossible")
        complete = bool(record.get("complete", True))
        return cls(record["setup"], tuple(rows), record["skips_padding"], cache_write, complete)

    def __repr__(self) -> str:
        setup, speedups, best = self.setup, self.speedups(), self.best()
        lines = [
            f"{setup['device']}, {setup['kernels']}, batch {setup['batch_size']}, "
            f"sources of up to {setup['source_slots']} tokens",
            f"{'drafts':24}{'ms a step':>10}{'greedy steps':>14}{'tokens a step':>15}"
            f"{'expected speed-up':>19}",
        ]
        for row in self.rows:
            lines.append(
                f"{str(row.drafts) if row.drafts.size else 'none':24}{row.milliseconds:10.2f}"
                f"{row.milliseconds / self.rows[0].milliseconds:14.2f}{row.tokens_per_step:15.2f}"
                f"{speedups[row.drafts]:18.2f}x{'  best' if row.drafts == best else ''}"
            )
        if self.cache_write:
            lines.append(f"the KV cache is written fastest by a {self.cache_write}")
        return "\n".join(lines)


class GuessedCosts:
    """The first guess, from the constants in device.py. It offers one kind of drafts, or none."""

    basis = "a first guess at this device's costs, which `specdec tune` would measure"

    def __init__(self, engine: Engine, batch_size: int):
        self._device, self._batch_size = engine.device, batch_size
        drafter, verifier = engine.drafter, engine.verifier
        self._drafter_costs = drafter.costs(verifier) if hasattr(drafter, "costs") else (0.0, 0.0)
        has_trees = drafts_trees(drafter) and verifies_trees(verifier)
        if has_trees and self._device.tree_cost is not None:
            candidates = [Drafts(size, tree=True) for size in TREE_SIZES]
        else:
            candidates = chains_of(engine)
        self.drafts = max([Drafts(), *candidates], key=self._assumed_speedup)
        if self.drafts.size and (stopping := self.stopping_chain(engine)):
            self.drafts = stopping

    def stopping_chain(self, engine: Engine) -> Drafts | None:
        """Returns a chain that stops below some probability, if skipped drafts cost nothing.

        Drafting should go on while the probability of acceptance exceeds draft cost / token cost.
        That ratio rises with the batch size, and the formula below was fitted to it on a CPU.
        """
        drafter, size = engine.drafter, self._batch_size
        if not (self._device.skips_padding and hasattr(drafter, "draft_likely")):
            return None
        ratio = round(0.1 + 0.8 * size / (size + 4) + self._drafter_costs[1], 2)
        return Drafts(within_limit(drafter, drafter.block_size), min_probability=ratio)

    def best(self, observed: Observed | None = None) -> Drafts:
        """Returns the guessed drafts, or none if their observed acceptance is below their cost."""
        if observed is None:
            return self.drafts
        drafts, seen = observed
        cost = self._cost(
            drafts, seen.offered_per_step if self._device.skips_padding else drafts.size
        )
        return drafts if seen.tokens_per_step >= cost else Drafts()

    def _cost(self, drafts: Drafts, count: float) -> float:
        return self._device.step_cost(count, drafts.tree, self._batch_size, self._drafter_costs)

    def _assumed_speedup(self, drafts: Drafts) -> float:
        if not drafts.size:
            return 1.0
        if drafts.tree:  # This formula was fitted to the bundled drafter's trees on news.
            tokens = 1.4 + 0.62 * math.log2(drafts.size + 1)
        else:
            tokens = sum(_ASSUMED_ACCEPTANCE**count for count in range(drafts.size + 1))
        return tokens / self._cost(drafts, drafts.size)


def too_slow(rows: Collection[StepCost]) -> list[Drafts]:
    """Returns the drafts whose step took longer than a step that does all their work and more.

    That happens when the machine was busy with something else, which can only add time.
    """

    def does_more(larger: Drafts, smaller: Drafts) -> bool:
        if not smaller.size:
            return larger.size > 0
        if larger.tree != smaller.tree or larger == smaller:
            return False
        if bool(larger.min_probability) != bool(smaller.min_probability):
            return False
        return larger.size >= smaller.size and larger.min_probability <= smaller.min_probability

    return [
        row.drafts
        for row in rows
        if any(
            does_more(other.drafts, row.drafts)
            and row.milliseconds > _NOISE_FACTOR * other.milliseconds + _NOISE_MILLISECONDS
            for other in rows
        )
    ]


def chains_of(engine: Engine) -> list[Drafts]:
    """Returns the chains that are worth trying with this engine's drafter, shortest first."""
    drafter = engine.drafter
    sizes = {*CHAIN_SIZES, within_limit(drafter, drafter.block_size)} - {0}
    return [Drafts(size) for size in sorted(sizes) if size == within_limit(drafter, size)]


def _tokens(drafts: Drafts, odds: float) -> float:
    """Returns the tokens per step, if each draft on a path passes with these odds."""
    length = min(drafts.size, _TREE_DEPTH) if drafts.tree else drafts.size
    return sum((odds / (1 + odds)) ** count for count in range(length + 1))


def _odds(drafts: Drafts, tokens_per_step: float) -> float:
    """Inverts `_tokens`, by bisection."""
    low, high = 1e-3, 1e3
    for _ in range(40):
        middle = math.sqrt(low * high)
        if _tokens(drafts, middle) < tokens_per_step:
            low = middle
        else:
            high = middle
    return high
