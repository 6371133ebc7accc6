"""The front end of the encoder, which turns a source into the vectors that its layers read.

A front end for another kind of input has the same three members, and any weights of its own.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from specdec_jax.errors import require
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.protocol import Source
from specdec_jax.models.sublayers import zero_padding

Length = TypeVar("Length", int, Array)


class TextFrontEnd(nnx.Module):
    """Reads token ids `[B, S]`, or input embeddings `[B, S, width]` in their place."""

    def __init__(self, config: ModelConfig):
        self.width = config.encoder.layer.width
        self.positions = config.positions  # These are the encoder's.

    def memory_length(self, source_length: Length) -> Length:
        """Returns how many positions of the encoder's output a source of this length fills."""
        return source_length

    def __call__(self, source: Source, embed: Callable[[Array, Array], Array]) -> Array:
        """`embed(ids, live)` looks up tokens. The model holds the table, which it may share."""
        given, batch = source.ids, len(source.lengths)
        has_ids = jnp.issubdtype(given.dtype, jnp.integer)
        require(
            given.ndim >= 2
            and len(given) == batch
            and given.shape[2:] == (() if has_ids else (self.width,)),
            f"a source must hold integer ids of shape [{batch}, positions], or float embeddings of "
            f"shape [{batch}, positions, {self.width}]; it holds {given.dtype}{list(given.shape)}",
        )
        if has_ids:
            return embed(given, source.lengths)
        return zero_padding(given.astype(jnp.float32), source.lengths)
