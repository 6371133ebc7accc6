"""Groups sources into a few shapes, so that few programs are compiled."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from specdec_jax import hosts
from specdec_jax.decoding.rules import Rules
from specdec_jax.errors import SpecDecError
from specdec_jax.models.protocol import Source

Sources = Sequence[Sequence[int]]

_SHORTEST_BUCKET = 32
_ROWS_OF_A_SHARD = 8
# A window holds this many batches, and this many characters for each row of a batch.
_WINDOW_BATCHES, _WINDOW_CHARACTERS = 4, 2048


def bucket(length: int, shortest: int = _SHORTEST_BUCKET) -> int:
    """The power of two that holds `length`."""
    return max(shortest, 1 << int(max(length - 1, 0)).bit_length())


def output_slots(rules: Rules, source_slots: int) -> int:
    """Room for the start token and the longest output, for sources of up to this length."""
    return bucket(rules.cap(source_slots)) + 1


def shard_rows(batch_size: int | None, shards: int, count: int | None = None) -> int:
    """The rows of each data shard. A job of few sources does not pay for a full batch."""
    rows = -(-batch_size // shards) if batch_size else _ROWS_OF_A_SHARD
    return int(rows if count is None else min(rows, bucket(-(-count // shards), 1)))


def windows(texts: Iterable[str | None], batch: int) -> Iterator[list[str]]:
    """Cuts the input into the stretches that are sorted by length. A None ends one early.

    An error ends one too, and is raised once the texts before it have been given.
    """
    window: list[str] = []
    size = 0
    try:
        for text in texts:
            if text is not None:
                window.append(text)
                size += max(len(text), 32)
            full = len(window) >= batch * _WINDOW_BATCHES and size >= batch * _WINDOW_CHARACTERS
            if window and (text is None or full or batch == 1):
                yield window
                window, size = [], 0
    except SpecDecError:
        yield window
        raise
    yield window


def groups(sources: Sources, fewest: int) -> Iterator[tuple[list[int], int]]:
    """The indices of the sources, longest first, in groups, each with the bucket that holds it.

    A group is one bucket's sources. It takes shorter ones too if it, or what is left, would have
    under `fewest`. Every host gets the same number of groups, with the same buckets.
    """
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    count = int(hosts.highest(len(order)))
    buckets = np.zeros(bucket(count), np.int32)
    buckets[: len(order)] = [bucket(len(sources[index])) for index in order]
    buckets, first = hosts.highest(buckets), 0
    while first < count:
        end = max(first + fewest, int((buckets >= buckets[first]).sum()))
        end = count if count - end < fewest else end
        yield order[first:end], int(buckets[first])
        first = end


def pad_sources(sources: Sources, rows: int, source_slots: int | None = None) -> Source:
    ids = np.zeros((rows, source_slots or bucket(max(map(len, sources)))), np.int32)
    lengths = np.zeros(rows, np.int32)
    for row, source in enumerate(sources):
        ids[row, : len(source)], lengths[row] = source, len(source)
    return Source(ids, lengths)  # type: ignore[arg-type]
