"""Groups sources into a few shapes, so that few programs are compiled.

A source's shapes depend on its own length and never on its neighbours'. XLA rounds by shape, so
this is what gives a source the same output in every run, resumed or not.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from specdec_jax import hosts
from specdec_jax.decoding.rules import Rules
from specdec_jax.errors import SpecDecError
from specdec_jax.models.protocol import Source

Sources = Sequence[Sequence[int]]

_SHORTEST_BUCKET = 32
_SENTENCE = 128  # characters
_FEWEST_BATCHES = 4  # in a window, however long its texts are


class Request(NamedTuple):
    number: int  # its place in the input
    source: Sequence[int]
    seed: int = 0


class Window(NamedTuple):
    """A stretch of the input, which is sorted by length."""

    first: int  # the number of its first text
    texts: list[str]
    last: bool  # whether no more input is at hand


def bucket(length: int, shortest: int = _SHORTEST_BUCKET) -> int:
    """The power of two that holds `length`."""
    return max(shortest, 1 << int(max(length - 1, 0)).bit_length())


def output_slots(rules: Rules, source_slots: int) -> int:
    """Room for the longest output, for sources of up to this length."""
    return bucket(rules.cap(source_slots))


def shard_rows(batch_size: int, shards: int, count: int | None = None) -> int:
    """The rows of each data shard. A job of few sources does not pay for a full batch."""
    rows = -(-batch_size // shards)
    return int(rows if count is None else min(rows, bucket(-(-count // shards), 1)))


def windows(
    texts: Iterable[str | None], batch: int, batches: int, first: int = 0, ends: Container[int] = ()
) -> Iterator[Window]:
    """Cuts the input after that many batches of sentences, and before each number in `ends`.

    A None among the texts ends a window early. So does an error, which is raised after it.
    """
    window: list[str] = []
    size = 0
    try:
        for text in texts:
            if text is not None:
                window.append(text)
                size += max(len(text), _SENTENCE // 4)
            full = len(window) >= batch * _FEWEST_BATCHES and size >= batch * batches * _SENTENCE
            if text is None or full or batch == 1 or first + len(window) in ends:
                yield Window(first, window, last=text is None)
                first, window, size = first + len(window), [], 0
    except SpecDecError:
        yield Window(first, window, last=True)
        raise
    yield Window(first, window, last=True)


def by_bucket(requests: Sequence[Request]) -> dict[int, tuple[list[Request], int]]:
    """For each bucket, longest first: its requests, and the most that any host has in it."""
    ordered = sorted(requests, key=lambda request: -len(request.source))
    own = {
        key: [*group] for key, group in itertools.groupby(ordered, lambda r: bucket(len(r.source)))
    }
    sizes = [1 << power for power in range(20, 0, -1)]
    counts = hosts.highest([len(own.get(size, ())) for size in sizes]).tolist()
    return {size: (own.get(size, []), n) for size, n in zip(sizes, counts, strict=True) if n}


def pad_sources(sources: Sources, rows: int, source_slots: int | None = None) -> Source:
    ids = np.zeros((rows, source_slots or bucket(max(map(len, sources)))), np.int32)
    lengths = np.zeros(rows, np.int32)
    for row, source in enumerate(sources):
        ids[row, : len(source)], lengths[row] = source, len(source)
    return Source(ids, lengths)  # type: ignore[arg-type]
