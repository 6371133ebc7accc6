"""Chooses what a job drafts, once, from the costs of a step and the acceptance of its first rows.

A row is one example of the job's input. A job starts with the drafts that the costs favour. Its
first rows are the pilot, and show how many drafts pass on this text. A few batches later the job
switches to the drafts that are best at that acceptance, or to none, and keeps to them. So a row's
drafts depend only on its number and on the `Choice`, which a job record can store.
"""

import dataclasses
from typing import Any

from specdec_jax.engine import hosts
from specdec_jax.engine.costs import Acceptance, GuessedCosts, MeasuredCosts, Observed, too_slow
from specdec_jax.engine.tuning import Tuner
from specdec_jax.functional.policies import Drafts
from specdec_jax.kernels.xla_attention import CacheWrite

_FEWEST_ROWS, _FEWEST_STEPS = 4, 32  # A smaller pilot would say too little.
_BATCHES_AFTER_THE_PILOT = 7  # These keep the batch full while the pilot's rows finish.
_TUNING_FRACTION = 0.1  # A job spends at most this fraction of its expected time on tuning.
_FEWEST_TRIALS = 4  # With time for fewer, tuning would add little to the first guess.


@dataclasses.dataclass(frozen=True)
class Choice:
    """The drafts of a job, and why."""

    drafter: str
    batch_size: int
    first: Drafts  # The drafts that the job starts with.
    later: Drafts | None  # The drafts after the pilot, or None until that is decided.
    reason: str

    def __str__(self) -> str:
        drafts = self.first if self.later is None else self.later
        described = str(drafts) if drafts.size else "no drafts"
        return f"drafter {self.drafter} with {described}: {self.reason}"

    def as_record(self) -> dict[str, Any]:
        later = None if self.later is None else list(self.later)
        return vars(self) | {"first": list(self.first), "later": later}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Choice":
        later = None if record["later"] is None else Drafts(*record["later"])
        first = Drafts(*record["first"])
        return cls(record["drafter"], record["batch_size"], first, later, record["reason"])


class DraftChooser:
    """Observes the pilot's acceptance, and makes the `Choice` for the rest of the job."""

    def __init__(
        self,
        choice: Choice,
        costs: GuessedCosts | MeasuredCosts | None = None,
        tuner: Tuner | None = None,
        first_row: int = 0,
    ):
        """An undecided `choice` needs `costs`. With a `tuner`, a long job measures better ones."""
        self.choice, self._costs, self._tuner = choice, costs, tuner
        batch = choice.batch_size
        self._pilot = range(first_row, first_row + max(_FEWEST_ROWS, batch))
        self.switch_row = self._pilot.stop + (_BATCHES_AFTER_THE_PILOT * batch if batch > 1 else 0)
        self._seen: dict[int, Acceptance] = {}

    @classmethod
    def from_costs(
        cls,
        drafter: str,
        batch_size: int,
        costs: GuessedCosts | MeasuredCosts,
        tuner: Tuner | None = None,
        first_row: int = 0,
    ) -> "DraftChooser":
        choice = Choice(drafter, batch_size, costs.best(), None, f"the best by {costs.basis}")
        return cls(choice, costs, tuner, first_row)

    @property
    def is_decided(self) -> bool:
        return self.choice.later is not None

    @property
    def cache_write(self) -> CacheWrite:
        """The fastest way to write the KV cache. It changes no result, so it is not recorded."""
        return self._costs.cache_write if isinstance(self._costs, MeasuredCosts) else None

    @property
    def pilot_rows(self) -> int:
        """A job that resumes must first decode this many rows again, from its start."""
        return 0 if self.is_decided else self._pilot.stop

    @property
    def window_breaks(self) -> tuple[int, ...]:
        """The rows before which a window must end."""
        if self.choice.first == self.choice.later:
            return ()
        return self._pilot.stop, self.switch_row

    def must_decide(self, row: int) -> bool:
        """Returns whether the choice must be made before this row can be decoded."""
        return not self.is_decided and row >= self.switch_row

    def drafts_for(self, row: int) -> Drafts:
        later = self.choice.later
        return later if later is not None and row >= self.switch_row else self.choice.first

    def observe(self, row: int, acceptance: Acceptance) -> None:
        if row in self._pilot:
            self._seen[row] = acceptance

    def decide(self, seconds_left: float, seconds_for_a_request: float, compiling: float) -> None:
        """Makes the choice for the rest of the job, after tuning if the job is long enough.

        `seconds_left` is the job's expected time, and `compiling` is how long its first programs
        took to compile. Hosts use the greatest of their figures, so that all act alike.
        """
        costs, first = self._costs, self.choice.first
        assert costs is not None
        if self._tuner is not None:
            trial = compiling + self._tuner.trial_size * seconds_for_a_request
            budget, trial = hosts.maximum([_TUNING_FRACTION * seconds_left, trial]).tolist()
            if budget >= _FEWEST_TRIALS * trial:
                earlier = costs if isinstance(costs, MeasuredCosts) else None
                measured = self._tuner.measure(first, budget, earlier)
                if not too_slow(measured.rows):
                    costs = self._costs = measured
        seen = Acceptance.total(self._seen.values())
        if first.size and seen.steps >= _FEWEST_STEPS:
            later = costs.best(Observed(first, seen))
            evidence = (
                f" and {seen.tokens_per_step:.2f} tokens per step at {first} on the first rows"
            )
        else:
            later, evidence = costs.best(), ""
        reason = f"the best by {costs.basis}{evidence}"
        self.choice = dataclasses.replace(self.choice, later=later, reason=reason)
