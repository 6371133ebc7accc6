"""A fair sample of an input that is too large to distil in the time that a run has."""

import json
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from specdec_jax.runtime import hosts
from specdec_jax.training.data.teacher import Teacher

_PILOT_BATCHES = 4


class Spool:
    """Texts in a file, so that a pipe's can be read again."""

    def __init__(self, texts: Iterable[str], file: IO[str]):
        self._file = file
        self.count = sum(bool(file.write(f"{json.dumps(text)}\n")) for text in texts)

    def sample(self, size: int | None) -> Iterator[str]:
        """In the input's order, and the same in every run. All of them if `size` is None."""
        chosen = (
            None
            if size is None
            else {*random.Random(0).sample(range(self.count), min(size, self.count))}
        )
        self._file.seek(0)
        numbered = enumerate(self._file)
        return (json.loads(line) for n, line in numbered if chosen is None or n in chosen)


def affordable(
    teacher: Teacher, spool: Spool, encode: Callable[[str], list[int]], deadline: float
) -> int | None:
    """How many lines the hosts can distil by then, going by a few; None if they can do all."""
    size = _PILOT_BATCHES * teacher.batch
    if spool.count <= 8 * size * teacher.shares:
        return None
    began, compiled = time.monotonic(), teacher.compiling
    count = sum(1 for _ in teacher.decode([encode(text) for text in spool.sample(size)]))
    seconds = time.monotonic() - began - (teacher.compiling - compiled)
    lines = int(count * teacher.shares / seconds * (deadline - time.monotonic()))
    lines = max(-int(hosts.highest(-min(lines, spool.count))), size)
    return lines if lines < spool.count else None
