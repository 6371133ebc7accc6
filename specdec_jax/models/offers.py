"""Finds out what any verifier offers a trained drafter to read, and reads it.

Shapes: B sequences in the batch, S source positions, V tokens.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.kernels.protocol import Span
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.protocol import Source, Verifier
from specdec_jax.models.verifiers import run_decoder

Table = Literal["embedding", "output_matrix"]
_TRACED_SLOTS = 8  # The size of a KV cache that is only traced.


class Offers(NamedTuple):
    """The width of each thing that a verifier offers, or that a drafter needs. 0 means none."""

    memory: int = 0
    hidden_states: int = 0
    embedding: int = 0
    output_matrix: int = 0

    @classmethod
    def of(cls, verifier: Verifier, source: Source) -> "Offers":
        """Traces the verifier for sources of this shape, and computes nothing."""

        def traced(verifier: Verifier, source: Source) -> tuple[Array, Array]:
            memory = verifier.encode(source)
            return memory_vectors(memory, source), _first_states(verifier, memory, source.lengths)

        memory, states = jax.eval_shape(traced, verifier, source)
        return cls.with_tables(verifier, memory.shape[2], states.shape[2])

    @classmethod
    def with_tables(cls, verifier: Verifier, memory: int, hidden_states: int) -> "Offers":
        tables = table_width(verifier, "embedding"), table_width(verifier, "output_matrix")
        return cls(memory, hidden_states, *tables)

    @classmethod
    def of_config(cls, model: ModelConfig) -> "Offers":
        """Returns what a checkpoint will offer, where there are no weights to trace."""
        return cls.usual(model.width)._replace(memory=model.encoder.layer.width)

    @classmethod
    def usual(cls, width: int) -> "Offers":
        """Returns what a checkpoint offers whose encoder and decoder both have this width."""
        return cls(width, 2 * width, width, width)

    @property
    def state_widths(self) -> tuple[int, int]:
        """The widths of what depends on the source, which training data may store."""
        return self.memory, self.hidden_states


def memory_vectors(memory: Any, source: Source) -> Array:
    """Returns the memory's first float array `[B, S, width]`. With no such array, width is 0."""
    positions = source.ids.shape[:2]
    for leaf in jax.tree.leaves(memory):
        has_vectors = jnp.ndim(leaf) == 3 and leaf.shape[:2] == positions
        if has_vectors and jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.asarray(leaf, jnp.float32)
    return jnp.zeros((*positions, 0), jnp.float32)


def of_width(vectors: Array, width: int) -> Array:
    """Returns the vectors in float32 if they have this width, and otherwise zeros that have it."""
    if vectors.shape[-1] == width:
        return vectors.astype(jnp.float32)
    return jnp.zeros((*vectors.shape[:-1], width), jnp.float32)


def states_width(verifier: Verifier, memory: Any, source_lengths: Array) -> int:
    """Returns the width of the decoder's hidden states, and computes nothing."""
    return jax.eval_shape(lambda: _first_states(verifier, memory, source_lengths)).shape[2]


def _first_states(verifier: Verifier, memory: Any, source_lengths: Array) -> Array:
    cache = verifier.new_cache(memory, source_lengths, _TRACED_SLOTS)
    ones = jnp.ones_like(source_lengths)
    return run_decoder(verifier, cache, ones[:, None], Span.leading(ones))[0].hidden_states


def table_width(verifier: Verifier, name: Table) -> int:
    """Returns the width of the verifier's table `[V, width]` of this name, or 0 if it has none."""
    shape: tuple[int, ...] = getattr(getattr(verifier, name, None), "shape", ())
    return shape[1] if len(shape) == 2 and shape[0] == verifier.vocab_size else 0


def table_rows(verifier: Verifier, name: Table, ids: Array, live: Array | None = None) -> Array:
    """Returns the rows `[..., width]` of these tokens, in float32."""
    table = getattr(verifier, name)
    if hasattr(table, "rows"):  # Only the table's own kernels know how it is laid out.
        return table.rows(ids, live)
    return jnp.take(table[...], ids, axis=0, mode="clip").astype(jnp.float32)
