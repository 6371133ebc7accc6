"""Plans a job: the size of its batch, and what each of its rows drafts."""

from collections.abc import Sequence

import jax

from specdec_jax.engine.batching import Request, shard_batch_size
from specdec_jax.engine.costs import GuessedCosts, MeasuredCosts
from specdec_jax.engine.engine import Engine
from specdec_jax.engine.scheduler import Plan, Scheduler
from specdec_jax.engine.tuning import Tuner
from specdec_jax.errors import require
from specdec_jax.functional.policies import Drafts, Policy
from specdec_jax.job.chooser import Choice, DraftChooser


class Planner:
    def __init__(
        self,
        engine: Engine,
        policy: Policy,
        batch_size: int | None,
        count: int | None = None,
        sample: Sequence[Request] = (),
        may_grow: bool = False,
        default_size: int | None = None,
    ):
        """Plans for `count` requests, or for any number.

        Args:
            engine: The model and the drafter.
            policy: How to decode.
            batch_size: The user's, for the whole mesh. None means the device's default.
            count: The number of requests, if it is known.
            sample: Some of the requests. Without any, measured costs are not looked up.
            may_grow: Whether a batch for an unknown count may start small, and grow with the input.
            default_size: The default for each data shard, in the place of the device's.
        """
        self._engine, self._policy, self._sample = engine, policy, sample
        self._asked_size, self._count = batch_size, count
        default_size = default_size or engine.device.batch_size
        self.full_batch = batch_size or default_size * engine.layout.data
        if engine.device.largest_batch:
            self.full_batch = min(self.full_batch, engine.device.largest_batch * engine.layout.data)
        # With XLA, and among many hosts, a batch's size can change the rounding of its results.
        size_is_harmless = engine.device.skips_padding and jax.process_count() == 1
        self._grows = may_grow and count is None and size_is_harmless
        self._batch_size = self._shard_size(1 if self._grows else count)
        self.chooser = self._new_chooser(first_row=0)

    def scheduler(self) -> Scheduler:
        return Scheduler(self._engine, self._policy, fit_memory=not self._asked_size)

    def plan_for(self, row: int) -> Plan:
        return Plan(self._batch_size, self.chooser.drafts_for(row), self.chooser.cache_write)

    def grow(self, count: int | None, first_row: int) -> None:
        """Enlarges a growing batch for that many requests, and chooses its drafts again."""
        if self._grows and self._shard_size(count) > self._batch_size:
            self._batch_size = self._shard_size(count)
            self.chooser = self._new_chooser(first_row)

    def resume(self, recorded: Choice | None) -> None:
        """Goes on with an earlier run's choice, if that was for the same drafter and batch.

        An earlier run that recorded none went by the first guess alone, so this one does too.
        """
        if self._fixed_drafts() is not None:
            return
        current = self.chooser.choice
        guess = GuessedCosts(self._engine, self._batch_size)
        if recorded is None:
            self.chooser = DraftChooser.from_costs(current.drafter, current.batch_size, guess)
        elif (recorded.drafter, recorded.batch_size) == (current.drafter, current.batch_size):
            self.chooser = DraftChooser(recorded, *self._costs_and_tuner())

    def tune(self) -> MeasuredCosts:
        """Measures and stores the costs of a step, at the user's batch size if there is one."""
        require(self._sample, "the input has no text to tune on")
        require(
            self._policy.beam is None, "beam search uses no drafter, so there is nothing to tune"
        )
        require(self._engine.drafter is not None, "with no drafter there is nothing to tune")
        size = self._shard_size(None if self._asked_size else self._count)
        return self._tuner(size).measure(GuessedCosts(self._engine, size).drafts)

    def _shard_size(self, count: int | None) -> int:
        return shard_batch_size(self.full_batch, self._engine.layout.data, count)

    def _new_chooser(self, first_row: int) -> DraftChooser:
        name, size = self._engine.drafter_name, self._batch_size * self._engine.layout.data
        if fixed := self._fixed_drafts():
            drafts, reason = fixed
            return DraftChooser(Choice(name, size, drafts, drafts, reason))
        return DraftChooser.from_costs(name, size, *self._costs_and_tuner(), first_row)

    def _fixed_drafts(self) -> tuple[Drafts, str] | None:
        """Returns the drafts, and why, if the options leave nothing to choose."""
        engine, policy = self._engine, self._policy
        drafts = policy.drafts_for(engine.verifier, engine.drafter)
        if policy.beam is not None:
            return drafts, "beam search uses no drafter"
        if engine.drafter is None or policy.drafts is not None:
            return drafts, "as asked"
        if policy.acceptance is not None:
            return drafts, "the same on every device, since relaxed output depends on the drafts"
        return None

    def _costs_and_tuner(self) -> tuple[GuessedCosts | MeasuredCosts, Tuner | None]:
        """Returns stored costs or the first guess, and a tuner if it could improve on them."""
        tuner = self._tuner(self._batch_size) if self._sample else None
        if tuner and (stored := tuner.stored()):
            return stored, None if stored.complete else tuner
        return GuessedCosts(self._engine, self._batch_size), tuner

    def _tuner(self, batch_size: int) -> Tuner:
        return Tuner(self._engine, self._policy, batch_size, self._sample, not self._asked_size)
