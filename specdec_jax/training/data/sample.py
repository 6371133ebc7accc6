"""A fair sample of an input that is too large to distil in the time that a run has."""

import json
import random
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import IO

from specdec_jax.files.examples import Example
from specdec_jax.runtime import hosts
from specdec_jax.runtime.progress import say
from specdec_jax.training.data.teacher import Teacher

_PILOT_BATCHES = 4


class Spool:
    """Sources in a file, so that a pipe's can be read again."""

    def __init__(self, examples: Iterable[Example], file: IO[str]):
        self._file = file
        self.count = 0
        for example in examples:
            print(json.dumps([example.source, example.place]), file=file)
            self.count += 1

    def sample(self, size: int | None) -> Iterator[Example]:
        """Returns the same sample in every run, in the input's order. None takes every text."""
        chosen: Container[int] = range(self.count)
        if size is not None:
            chosen = set(random.Random(0).sample(range(self.count), min(size, self.count)))
        self._file.seek(0)
        return (
            Example(*json.loads(line)) for number, line in enumerate(self._file) if number in chosen
        )


def affordable(
    teacher: Teacher, spool: Spool, encode: Callable[[Example], list[int]], deadline: float
) -> int | None:
    """Times a few lines, and returns how many can be distilled by the deadline, or None if all."""
    size = _PILOT_BATCHES * teacher.batch
    if spool.count <= 8 * size * teacher.shares:
        return None
    say("compiling the model, and timing it on a few lines")
    began, compiled = time.monotonic(), teacher.compiling
    count = sum(1 for _ in teacher.decode([encode(each) for each in spool.sample(size)]))
    seconds = time.monotonic() - began - (teacher.compiling - compiled)
    lines = int(count * teacher.shares / seconds * (deadline - time.monotonic()))
    lines = max(min(hosts.pooled([lines])), size)  # The slowest host decides.
    return lines if lines < spool.count else None
