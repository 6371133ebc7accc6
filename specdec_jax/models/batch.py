"""The arrays of one training update, as a loss reads them."""

import dataclasses
from typing import Any

import flax.struct
import jax.numpy as jnp
from jax import Array

from specdec_jax.models.protocol import Source

NOTHING = -1  # pads an output


@dataclasses.dataclass(frozen=True)
class BatchShape:
    """What stays the same for all the batches of one length bucket."""

    sentences: int  # in the whole batch, without the empty rows that make a mesh divide it
    source_slots: int
    output_slots: int
    width: int  # of the recorded states
    start_token: int


@flax.struct.dataclass
class Batch:
    """B sentences. A drafter learns from A blocks in the output of each."""

    source: Source
    memory: Any  # [B, S, width]
    output: Any  # [B, N], padded with NOTHING
    cursor: Any  # [B, A]: output tokens before the block
    states: Any  # [B, A, 2 * width]: the verifier's, when it chose the last of those
    shape: BatchShape = flax.struct.field(pytree_node=False)

    def around(self, before: int, after: int) -> Array:
        """`[B, A, before + after]` tokens about each cursor; NOTHING past the output's end."""
        places = self.cursor[:, :, None] + jnp.arange(-before, after)
        tokens = jnp.take_along_axis(
            self.output[:, None], places.clip(0), axis=2, mode="fill", fill_value=NOTHING
        )
        return jnp.where(places < 0, self.shape.start_token, tokens)
