"""Groups sources into a few shapes, so that few programs are compiled.

A source's shapes depend on its own length and never on its neighbours'. XLA rounds by shape, so
this is what gives a source the same output in every run, resumed or not.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specdec_jax.errors import SpecDecError
from specdec_jax.functional.prefill import Arrivals
from specdec_jax.functional.rules import Rules
from specdec_jax.models.protocol import Source
from specdec_jax.runtime import hosts

Sources = Sequence[Sequence[int]]

_SHORTEST_BUCKET = 32
_SENTENCE = 128  # characters
_FEWEST_BATCHES = 4  # in a window, however long its texts are


class Request(NamedTuple):
    number: Any  # by which its output is given back
    source: Sequence[int]
    seed: int = 0
    target: Sequence[int] = ()  # what its output starts with


class Buckets(NamedTuple):
    source: int
    target: int = 0

    @classmethod
    def of(cls, request: Request) -> "Buckets":
        return cls(bucket(len(request.source)), bucket(len(request.target)) * bool(request.target))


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


def by_bucket(requests: Sequence[Request]) -> dict[Buckets, tuple[list[Request], int]]:
    """For each pair of buckets, longest first: its requests, and the most that any host has."""
    own: dict[Buckets, list[Request]] = {}
    for request in sorted(requests, key=lambda request: -len(request.source)):
        own.setdefault(Buckets.of(request), []).append(request)
    counts = sorted(hosts.pooled((key, len(group)) for key, group in own.items()))
    return {key: (own.get(key, []), most) for key, most in reversed(dict(counts).items())}


def arrivals_of(requests: Mapping[int, Request], rows: int, buckets: Buckets) -> Arrivals:
    """Each request is under its place among the rows. None has a ticket yet."""
    placed = [requests.get(row, Request(None, ())) for row in range(rows)]
    return Arrivals(
        pad_sources([request.source for request in placed], rows, buckets.source),
        pad_sources([request.target for request in placed], rows, buckets.target),
        np.array([request.seed for request in placed], np.int32),  # type: ignore[arg-type]
        np.zeros(rows, np.int32),  # type: ignore[arg-type]
    )


def pad_sources(sources: Sources, rows: int, source_slots: int | None = None) -> Source:
    slots = bucket(max(map(len, sources))) if source_slots is None else source_slots
    ids = np.zeros((rows, slots), np.int32)
    lengths = np.zeros(rows, np.int32)
    for row, source in enumerate(sources):
        ids[row, : len(source)], lengths[row] = source, len(source)
    return Source(ids, lengths)  # type: ignore[arg-type]
