"""Groups sources into batches of a few shapes, so that few programs are compiled."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from specdec_jax.models.protocol import Source

_SHORTEST_BUCKET = 32


def bucket(length: int, shortest: int = _SHORTEST_BUCKET) -> int:
    """The power of two that holds `length`."""
    return max(shortest, 1 << int(length - 1).bit_length())


def batch_rows(count: int, batch_size: int) -> int:
    """The rows of each batch for `count` sources: a short job does not pay for a full batch."""
    return min(batch_size, bucket(count, 1))


def batches(sources: Sequence[Sequence[int]], rows: int) -> Iterator[tuple[list[int], Source]]:
    """Batches of similar lengths, each with the indices of its sources."""
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    for first in range(0, len(order), rows):
        indices = order[first : first + rows]
        yield indices, pad_sources([sources[index] for index in indices], rows)


def pad_sources(sources: Sequence[Sequence[int]], rows: int) -> Source:
    ids = np.zeros((rows, bucket(max(map(len, sources)))), np.int32)
    lengths = np.zeros(rows, np.int32)
    for row, source in enumerate(sources):
        ids[row, : len(source)], lengths[row] = source, len(source)
    return Source(jnp.asarray(ids), jnp.asarray(lengths))
