"""The token lists of the generation rules, as arrays that a compiled program takes as arguments.

Their sizes are rounded up to a few buckets, so that other tokens need no other program.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.kernels.limits import NONE

# In a bad word, this stands for the start of the output, or for any token that ends a word.
BOUNDARY = -2
_NO_MATCH = -3  # No bad word holds this.


def _bucket(size: int, smallest: int) -> int:
    while smallest < size:
        smallest *= 4
    return smallest


@flax.struct.dataclass
class TokenSet:
    ids: Any  # [n], padded with NONE

    @classmethod
    def of(cls, tokens: Sequence[int]) -> "TokenSet | None":
        padding = [NONE] * (_bucket(len(tokens), 8) - len(tokens))
        return cls(np.array([*tokens, *padding], np.int32)) if tokens else None

    def __iter__(self) -> Iterator[int]:
        return (token for token in self.ids.tolist() if token != NONE)


@flax.struct.dataclass
class BadWords:
    """Token sequences that an output may not hold."""

    # [longest, words]: each column is one word, from its last token to its first, padded with NONE.
    backwards: Any
    is_boundary: Any  # [V]: whether each token ends a word. It is None if no word needs to know.

    @classmethod
    def of(
        cls,
        words: Sequence[Sequence[int]],
        is_boundary: np.ndarray | None = None,
        smallest: tuple[int, int] = (8, 8),
    ) -> "BadWords":
        """`smallest` is the smallest bucket for the length of a word, and for their number."""
        longest = _bucket(max(map(len, words), default=0), smallest[0])
        backwards = np.full((longest, _bucket(len(words), smallest[1])), NONE, np.int32)
        for column, word in enumerate(words):
            backwards[: len(word), column] = word[::-1]
        return cls(backwards, is_boundary)

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        columns: Iterable[list[int]] = self.backwards[::-1].T.tolist()
        words = (tuple(token for token in column if token != NONE) for column in columns)
        return filter(None, words)

    def completing_tokens(self, tokens: Array, lengths: Array) -> Array:
        """Returns `[B, T, words]`: the token that would complete each word, or NONE.

        A word can be completed if an output ends with all of its tokens but the last. As in
        transformers, a word may begin with the start token.

        Args:
            tokens: `[B, T or 1, slots]`, the start token and then the output.
            lengths: `[B, T, 1]`, the length of that output.
        """
        positions = lengths - jnp.arange(len(self.backwards) - 1)
        recent = jnp.take_along_axis(tokens, positions.clip(0), 2, mode="clip")
        as_boundary = recent = jnp.where(positions < 0, _NO_MATCH, recent)
        if self.is_boundary is not None:
            ends_a_word = (positions > 0) & jnp.take(self.is_boundary, recent, mode="clip")
            as_boundary = jnp.where(ends_a_word | (positions == 0), BOUNDARY, recent)
        completing = self.backwards[0]
        # On a CPU, these elementwise steps are several times as fast as one reduction.
        for back, wanted in enumerate(self.backwards[1:]):
            matches = (wanted == recent[..., back, None]) | (wanted == as_boundary[..., back, None])
            completing = jnp.where(matches | (wanted == NONE), completing, NONE)
        return completing
