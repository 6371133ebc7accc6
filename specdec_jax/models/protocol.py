"""What the loop needs from a verifier."""

from typing import Any, Protocol

import flax.struct
from jax import Array

from specdec_jax.kernels.limits import Limits
from specdec_jax.kernels.protocol import Kernels, Span


@flax.struct.dataclass
class Source:
    ids: Array  # [B, S], padded on the right
    lengths: Array  # [B]; 0 marks a row that only fills the batch


@flax.struct.dataclass
class Scored:
    """The compiler leaves out whatever nobody reads."""

    logits: Array  # [B, T, vocabulary]
    states: Array  # [B, T, 2 * width]: the middle and last hidden states, for drafters
    final: Array  # [B, T, width]: what the output head reads


class Verifier(Protocol):
    """A pytree with pure methods."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def kernels(self) -> Kernels: ...

    @property
    def slot_bytes(self) -> int:
        """What one position of one row takes in the cache."""

    def as_output(self, ids: Array) -> Array:
        """Source tokens by their ids in the output's vocabulary; -1 for one that it lacks."""

    def encode(self, source: Source) -> Array:
        """The encoder's output, `[B, S, width]`."""

    def new_cache(self, memory: Array, lengths: Array, slots: int, source_slots: int = 0) -> Any:
        """An empty cache for `slots` positions. It has no cursor: spans say where each row is."""

    def empty_cache(self, rows: int, slots: int, source_slots: int) -> Any:
        """A cache of that size, with no source either."""

    def take_rows(self, cache: Any, other: Any, rows: Array, places: Array, cursor: Array) -> Any:
        """The cache with these `rows` of another at `places`. `cursor` is the other's."""

    def score(self, cache: Any, tokens: Array, span: Span) -> tuple[Scored, Any]:
        """One decoder pass over `tokens[B, T]`, which stand at `span.start` onward.

        Whatever the cache held from there on is replaced or hidden, so a caller takes back
        rejected tokens by passing an earlier start.
        """

    def best(self, scored: Scored, limits: Limits, live: Array) -> Array:
        """`[B, T]`: the argmax of the logits under these limits, perhaps without computing all."""

    def follow(self, cache: Any, start: Array, path: Array) -> Any:
        """After a pass over a tree, keeps the nodes `path[B, :]` as if they had been a chain."""
