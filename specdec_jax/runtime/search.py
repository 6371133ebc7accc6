"""What the scheduler and beam search's batches have in common."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specdec_jax.functional.policies import Drafts, Policy
from specdec_jax.runtime.batching import Buckets, Request, output_slots
from specdec_jax.runtime.engine import Engine


@dataclasses.dataclass(frozen=True)
class Decoded:
    ids: list[int]
    steps: int
    history: Any = dataclasses.field(default=None, compare=False)  # its steps' part of a History
    seen: Any = dataclasses.field(default=None, compare=False)  # the state of a watching drafter
    logprobs: list[float] | None = None
    others: tuple["Decoded", ...] = ()  # the next best of a beam


class Pace(NamedTuple):
    rows: int  # of each data shard
    drafts: Drafts = Drafts()


Finished = list[tuple[Any, Decoded]]  # requests' numbers, and their outputs


class Search(abc.ABC):
    """Each host decodes its own requests in its own rows, and all hosts make the same calls."""

    def __init__(self, engine: Engine, policy: Policy, shrink: bool = False):
        """With `shrink`, long sources get fewer rows if a device could not hold them all."""
        self._engine, self._shrink, self._rules = engine, shrink, policy.rules
        self._policy = jax.tree.map(_in_32_bits, policy)

    @abc.abstractmethod
    def decode(
        self, requests: Sequence[Request], pace: Pace, drain: bool = True
    ) -> Iterator[Finished]:
        """Gives outputs as they finish. Without `drain`, the last may wait for the next call."""

    @abc.abstractmethod
    def compile(self, buckets: Iterable[Buckets], pace: Pace) -> Any:
        """Compiles the programs for sources in these buckets. Gives the shapes that it keeps."""

    @abc.abstractmethod
    def cache_sizes(self, bucket: int, pace: Pace) -> tuple[int, int, int]:
        """The rows of a data shard's cache, its slots for the source, and those for the output."""

    def _rows(self, pace: Pace, source_slots: int, copies: int = 1) -> int:
        slots = (source_slots + output_slots(self._rules, source_slots)) * copies
        return min(pace.rows, (self._shrink and self._engine.rows_that_fit(slots)) or pace.rows)


def _in_32_bits(number: Any) -> Any:
    """A Python number's type would depend on the thread that passes it to JAX."""
    return {int: np.int32, float: np.float32}.get(type(number), lambda same: same)(number)
