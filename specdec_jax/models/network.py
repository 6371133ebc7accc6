"""What every model that is built from a checkpoint has, whatever its architecture.

Decoding needs only the `Verifier` protocol. Trained drafters also read the tables here.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import flax.struct
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from specdec_jax.kernels.protocol import Dense, Span
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.layers import Dropout, no_dropout
from specdec_jax.models.protocol import DecoderOutput, Source
from specdec_jax.models.sublayers import Context, Linear


@flax.struct.dataclass
class Cache:
    """The KV cache of a batch: that of its outputs so far, and that of its sources."""

    self_kv: tuple[Any, ...]  # It has each layer's keys and values for the output so far.
    source: Context


class Network(nnx.Module):
    """The embeddings and the output head of a `Verifier`.

    A subclass builds the `encoder` and the `decoder`, each of which has `layers`.
    """

    drops_overflow = True
    encoder: Any
    decoder: Any

    def __init__(self, build: Builder, config: ModelConfig):
        self.config = config
        self.kernels = build.kernels

        def table(name: str, size: int | None = None, width: int = config.width) -> Linear:
            return Linear(build / name, (size or config.vocab_size, width), ("vocab", "embed"))

        self.embedding = table("embedding")
        source_shape = config.source_vocab_size, config.encoder.layer.width
        self.source_embedding = (
            None if config.tied_embeddings else table("source_embedding", *source_shape)
        )
        self.head = None if config.tied_head else table("head")
        bias = "head_bias", (config.vocab_size,), ("vocab",)
        self.head_bias = build.param(*bias, "zeros") if config.head_bias else None
        self.screen: Any = nnx.data(None)  # `with_screen` may set this.
        # `output_ids` is kept as static bytes, because `jax.grad` refuses a pytree with integers.
        self._output_ids: bytes | None = None

    @abc.abstractmethod
    def encode(self, source: Source, drop: Dropout = no_dropout) -> Array:
        """Returns the encoder's output `[B, S, width]`."""

    @abc.abstractmethod
    def new_cache(self, memory: Array, source_lengths: Array, slots: int) -> Cache:
        """Returns an empty KV cache. With no `slots`, `decode` keeps nothing in it."""

    @abc.abstractmethod
    def decode(
        self, cache: Cache, tokens: Array, span: Span, drop: Dropout = no_dropout
    ) -> tuple[DecoderOutput, Cache]:
        """Does what `Verifier.decode` describes."""

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def source_vocab_size(self) -> int:
        return self.config.source_vocab_size or self.config.vocab_size

    @property
    def max_positions(self) -> int | None:
        return self.config.max_positions

    @property
    def output_matrix(self) -> Linear:
        return self.head or self.embedding

    def logits(self, head_input: Array, live: Array) -> Array:
        return self.kernels.linear(head_input, self._head, live)

    def as_output(self, ids: Array) -> Array:
        """Returns the ids that source tokens have in the output's vocabulary, or -1."""
        return ids if self.output_ids is None else jnp.asarray(self.output_ids)[ids]

    @property
    def output_ids(self) -> np.ndarray | None:
        """With two vocabularies: each source token's id in the output's vocabulary, or -1."""
        return None if self._output_ids is None else np.frombuffer(self._output_ids, np.int32)

    def set_output_ids(self, ids: Sequence[int]) -> None:
        self._output_ids = np.array(ids, np.int32).tobytes()

    def with_screen(self) -> Self:
        """Returns this model with the screen that `Kernels.screen` describes, if it can use one."""
        return self

    def states_for_drafters(self, middle: Array, last: Array, live: Array) -> Array:
        """Joins the output of two decoder layers, each with an RMS of 1: `[B, T, 2 * width]`."""
        ones = jnp.ones(last.shape[2], jnp.float32)
        parts = [self.kernels.normalize(part, ones, None, 1e-6, live) for part in (middle, last)]
        return jnp.concatenate(parts, axis=-1)

    @property
    def _head(self) -> Dense:
        bias = None if self.head_bias is None else self.head_bias.get_value()
        return dataclasses.replace(self.output_matrix.dense, bias=bias)
