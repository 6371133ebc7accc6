"""Sentences padded into the arrays of one update."""

from collections.abc import Sequence

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.models.protocol import Source
from specdec_jax.training.shards import Sentence

NOTHING = -1


@flax.struct.dataclass
class Batch:
    """B sentences with A blocks from each."""

    source: Source
    memory: np.ndarray  # [B, S, width]
    output: np.ndarray  # [B, N], padded with NOTHING
    cursor: np.ndarray  # [B, A]: output tokens before the block
    states: np.ndarray  # [B, A, 2 * width]: from when the last of those was chosen
    start_token: int

    @classmethod
    def of(
        cls, sentences: Sequence[Sentence], cursor: np.ndarray, slots: tuple[int, int], start: int
    ) -> "Batch":
        """`slots` is S and N."""
        rows = list(zip(sentences, cursor, strict=True))
        return cls(
            source=Source(
                jnp.asarray(_padded([s.source for s in sentences], slots[0], 0)),
                jnp.array([len(s.source) for s in sentences], jnp.int32),
            ),
            memory=_padded([s.memory for s in sentences], slots[0], 0),
            output=_padded([s.output for s in sentences], slots[1], NOTHING),
            cursor=cursor.astype(np.int32),
            states=np.stack([s.states.take(at - 1, axis=0, mode="clip") for s, at in rows]),
            start_token=start,
        )

    def around(self, before: int, after: int) -> Array:
        """`[B, A, before + after]` tokens about each cursor; NOTHING past the output's end."""
        places = self.cursor[:, :, None] + jnp.arange(-before, after)
        tokens = jnp.take_along_axis(
            self.output[:, None], places.clip(0), axis=2, mode="fill", fill_value=NOTHING
        )
        return jnp.where(places < 0, self.start_token, tokens)


def _padded(rows: Sequence[np.ndarray], slots: int, fill: int) -> np.ndarray:
    padded = np.full((len(rows), slots, *rows[0].shape[1:]), fill, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
