"""Sentences padded into the arrays of one update."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.decoding.batching import pad_sources
from specdec_jax.models.protocol import Source
from specdec_jax.training.shards import Sentence

NOTHING = -1


@dataclasses.dataclass(frozen=True)
class Frame:
    """What is the same for every row of a batch."""

    sentences: int  # in the whole batch, without the empty rows that make a mesh divide it
    source_slots: int
    output_slots: int
    width: int  # of the recorded states
    start_token: int


@flax.struct.dataclass
class Batch:
    """B rows with A blocks from each."""

    source: Source
    memory: Any  # [B, S, width]
    output: Any  # [B, N], padded with NOTHING
    cursor: Any  # [B, A]: output tokens before the block
    states: Any  # [B, A, 2 * width]: from when the last of those was chosen
    frame: Frame = flax.struct.field(pytree_node=False)

    @classmethod
    def of(cls, sentences: Sequence[Sentence], cursor: np.ndarray, frame: Frame) -> "Batch":
        """The rows of `cursor` that have no sentence are empty."""
        rows, blocks = cursor.shape
        memory = np.zeros((rows, frame.source_slots, frame.width), np.float16)
        output = np.full((rows, frame.output_slots), NOTHING, np.int32)
        states = np.zeros((rows, blocks, 2 * frame.width), np.float16)
        for row, sentence in enumerate(sentences):
            memory[row, : len(sentence.source)] = sentence.memory[:, : frame.width]
            output[row, : len(sentence.output)] = sentence.output
            states[row] = sentence.states[:, : 2 * frame.width].take(
                cursor[row] - 1, 0, mode="clip"
            )
        source = pad_sources([s.source.tolist() for s in sentences], rows, frame.source_slots)
        return cls(source, memory, output, cursor.astype(np.int32), states, frame)

    def around(self, before: int, after: int) -> Array:
        """`[B, A, before + after]` tokens about each cursor; NOTHING past the output's end."""
        places = self.cursor[:, :, None] + jnp.arange(-before, after)
        tokens = jnp.take_along_axis(
            self.output[:, None], places.clip(0), axis=2, mode="fill", fill_value=NOTHING
        )
        return jnp.where(places < 0, self.frame.start_token, tokens)


def in_order(sentences: Sequence[Sentence], rows: int, width: int, start: int) -> Iterator[Batch]:
    """Batches of one shape for measuring, with a block at every output token."""
    sentences = sorted(sentences, key=lambda sentence: len(sentence.output))
    slots = max(len(s.source) for s in sentences), len(sentences[-1].output)
    cursor, frame = np.tile(np.arange(slots[1]) + 1, (rows, 1)), Frame(rows, *slots, width, start)
    starts = range(0, len(sentences), rows)
    return (Batch.of(sentences[first : first + rows], cursor, frame) for first in starts)
