"""Samples an input that is too large to distil in the time that a run has."""

import io
import pickle
import random
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import IO, Any

from specdec_jax.engine import hosts
from specdec_jax.engine.batching import SourceValues
from specdec_jax.engine.timer import Timer
from specdec_jax.files.examples import Example
from specdec_jax.job.progress import say
from specdec_jax.training.data.teacher import Teacher
from specdec_jax.training.migrations import stripped

_TIMED_BATCHES = 4  # The rate of distilling is measured on this many batches.
_SMALL_INPUT = 8  # An input of up to this many times that size is distilled whole, with no timing.


class Spool:
    """A copy of the sources in a file, so that those of a pipe can be read again."""

    def __init__(self, examples: Iterable[Example], file: IO[bytes]):
        self._file = file
        self.count = 0
        self.strips = False  # This is set for data that an earlier release began.
        for example in examples:
            pickle.dump(Example(example.source, example.place), file)
            self.count += 1

    def sample(self, size: int | None) -> Iterator[Example]:
        """Returns the same sample in every run, in the input's order. None takes every text."""
        chosen: Container[int] = range(self.count)
        if size is not None:
            chosen = set(random.Random(0).sample(range(self.count), min(size, self.count)))
        examples = (each for number, each in enumerate(unpickled(self._file)) if number in chosen)
        return stripped(examples) if self.strips else examples


def unpickled(file: IO[bytes]) -> Iterator[Any]:
    """Yields all the objects that this process has pickled into a temporary file."""
    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)


def affordable(
    teacher: Teacher, spool: Spool, encode: Callable[[Example], SourceValues], deadline: float
) -> int | None:
    """Times a few lines, and returns how many can be distilled by the deadline, or None if all."""
    size = _TIMED_BATCHES * teacher.batch_size
    if spool.count <= _SMALL_INPUT * size * teacher.host_parts:
        return None
    say("compiling the model, and timing it on a few lines")
    with Timer() as timer:
        count = sum(1 for _ in teacher.decode([encode(each) for each in spool.sample(size)]))
    lines = int(count * teacher.host_parts / timer.seconds * (deadline - time.monotonic()))
    # The slowest host decides. Even with no time left, training needs some lines.
    lines = max(min(hosts.all_gather([lines])), size)
    return lines if lines < spool.count else None
