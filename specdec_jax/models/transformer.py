"""The encoder-decoder that verifies drafts."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import chex
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from specdec_jax.kernels.limits import Limits
from specdec_jax.kernels.protocol import Dense, Kernels, Normalization, Span
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import ModelConfig, RelativePositions, StackConfig
from specdec_jax.models.layers import (
    DecoderLayer,
    Dropout,
    EncoderLayer,
    Layer,
    keep_all,
    run_decoder,
)
from specdec_jax.models.protocol import DecoderOutput, Source
from specdec_jax.models.sublayers import Context, Linear, Norm, View


@flax.struct.dataclass
class Cache:
    own: tuple[Any, ...]  # each layer's keys and values for the output so far
    source: Context


def distance_buckets(positions: RelativePositions, causal: bool) -> np.ndarray:
    """T5's bucket for each query-minus-key distance from -reach to reach.

    Near distances have a bucket each, and far ones share buckets that widen geometrically.
    It computes in float32, as the checkpoints did, since rounding decides some boundaries.
    """
    distance = np.arange(-positions.reach, positions.reach + 1)
    count = positions.buckets if causal else positions.buckets // 2
    size = distance.clip(0) if causal else abs(distance)
    near = count // 2
    octaves = np.log(size.clip(near).astype(np.float32) / near)
    far = near + (octaves / float(np.log(positions.reach / near)) * (count - near)).astype(int)
    buckets = np.where(size < near, size, far.clip(max=count - 1))
    return buckets if causal else buckets + count * (distance < 0)


Kind = TypeVar("Kind", bound=Layer)


class Stack(nnx.Module, Generic[Kind]):
    """The encoder's or the decoder's layers, with their positions and outer norm."""

    def __init__(self, build: Builder, model: ModelConfig, config: StackConfig, kind: type[Kind]):
        self.model, self.norm_first = model, config.layer.norm_first
        self.causal = kind is DecoderLayer
        self.layers = nnx.List(
            [kind(build / "layers" / i, config.layer) for i in range(config.depth)]
        )
        # `norm` comes after the last layer if layers normalise first, and otherwise after the
        # embeddings. mBART has a norm in both places.
        norms = self.norm_first + model.embedding_norm
        self.norm = Norm(build / "norm", config.layer) if norms else None
        self.first_norm = Norm(build / "first_norm", config.layer) if norms == 2 else None
        self.positions: nnx.Variable
        if isinstance(model.positions, RelativePositions):
            shape = model.positions.buckets, config.layer.heads
            self.positions = build.param("positions", shape, (None, "heads"), "normal")
        else:
            shape = model.positions.count, model.width
            if model.positions.trained:
                self.positions = build.param("positions", shape, (None, "embed"), "normal")
            else:
                self.positions = build.frozen("positions", shape, "zeros")

    def enter(self, embedded: Array, span: Span) -> tuple[Array, View]:
        """The first layer's input, and what every layer's attention sees."""
        x, bias = embedded * self.model.embedding_scale, None
        if isinstance(self.model.positions, RelativePositions):
            bias = self.positions[distance_buckets(self.model.positions, self.causal)].T
        else:
            # A block may run off the table. Those positions are past the cap and never kept.
            table = self.positions[...]
            if not self.model.positions.trained:
                table = jax.lax.stop_gradient(table)
            x += table.at[span.positions(x.shape[1])].get(mode="clip")
        norm = self.first_norm if self.norm_first else self.norm
        return norm(x, span.live) if norm else x, View(span, self.causal, bias)

    def leave(self, x: Array, live: Array) -> Array:
        return self.norm(x, live) if self.norm and self.norm_first else x

    def encode(self, embedded: Array, lengths: Array, drop: Dropout = keep_all) -> Array:
        x, view = self.enter(embedded, Span.leading(lengths))
        x = drop(x)
        for layer in self.layers:
            x = layer.run(x, view, drop=drop)
        return self.leave(x, lengths)


class EncoderDecoder(nnx.Module):
    """An `OptimizedVerifier`. models/protocol.py describes its methods."""

    drops_overflow = True

    def __init__(self, build: Builder, config: ModelConfig):
        self.config = config
        self.kernels = build.kernels

        def table(name: str, size: int | None = None) -> Linear:
            shape = size or config.vocab_size, config.width
            return Linear(build / name, shape, ("vocab", "embed"))

        self.embedding = table("embedding")
        self.source_embedding = (
            None if config.tied_embeddings else table("source_embedding", config.source_vocab_size)
        )
        self.head = None if config.tied_head else table("head")
        bias = "head_bias", (config.vocab_size,), ("vocab",)
        self.head_bias = build.param(*bias, "zeros") if config.head_bias else None
        self.encoder = Stack(build / "encoder", config, config.encoder, EncoderLayer)
        self.decoder = Stack(build / "decoder", config, config.decoder, DecoderLayer)
        # `output_ids` is kept as static bytes, because `jax.grad` refuses a pytree with integers.
        self._output_ids: bytes | None = None
        self.screen: Any = nnx.data(None)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def output_matrix(self) -> Linear:
        return self.head or self.embedding

    @property
    def slot_bytes(self) -> int:
        stack, dtype = self.config.decoder, self.kernels.kv_dtype(self.embedding.weight.dtype)
        return (
            stack.depth * stack.layer.heads * 2 * stack.layer.head_dim * jnp.dtype(dtype).itemsize
        )

    def as_output(self, ids: Array) -> Array:
        """Returns the ids that source tokens have in the output's vocabulary, or -1."""
        return ids if self.output_ids is None else jnp.asarray(self.output_ids)[ids]

    @property
    def output_ids(self) -> np.ndarray | None:
        """With two vocabularies: each source token's id in the output's vocabulary, or -1."""
        return None if self._output_ids is None else np.frombuffer(self._output_ids, np.int32)

    def set_output_ids(self, ids: Sequence[int]) -> None:
        self._output_ids = np.array(ids, np.int32).tobytes()

    @jax.named_scope("encode")
    def encode(self, source: Source, drop: Dropout = keep_all) -> Array:
        chex.assert_shape(source.ids, (len(source.lengths), None))
        embedded = (self.source_embedding or self.embedding).rows(source.ids, source.lengths)
        return self.encoder.encode(embedded, source.lengths, drop)

    def new_cache(
        self, memory: Array, source_lengths: Array, slots: int, source_slots: int = 0
    ) -> Cache:
        source = Context.of(self.decoder.layers, memory, source_lengths, source_slots)
        return Cache(self._unwritten(len(source_lengths), slots), source)

    def empty_cache(self, batch: int, slots: int, source_slots: int) -> Cache:
        source = Context(self._unwritten(batch, source_slots), jnp.zeros(batch, jnp.int32))
        return Cache(self._unwritten(batch, slots), source)

    def _unwritten(self, rows: int, slots: int) -> tuple[Any, ...]:
        return self.decoder.layers[0].attention.unwritten(self.config.decoder.depth, rows, slots)

    def take_rows(
        self, cache: Cache, other: Cache, rows: Array, places: Array, filled: Array
    ) -> Cache:
        def taken(own: Any, new: Any, filled: Array) -> tuple[Any, ...]:
            pairs = zip(own, new, strict=True)
            return tuple(self.kernels.take(*pair, rows, places, filled) for pair in pairs)

        source, lengths = cache.source, other.source.lengths
        kvs = taken(source.kvs, other.source.kvs, lengths)
        source = Context(kvs, source.lengths.at[places].set(lengths[rows]))
        return Cache(taken(cache.own, other.own, filled), source)

    def decode(
        self, cache: Cache, tokens: Array, span: Span, drop: Dropout = keep_all
    ) -> tuple[DecoderOutput, Cache]:
        """To score a whole output at once, as training does, pass a cache with no slots."""
        chex.assert_shape([span.start, span.live], tokens.shape[:1])
        x, view = self.decoder.enter(self.embedding.rows(tokens, span.live), span)
        outputs, own = run_decoder(
            self.decoder.layers, drop(x), view, cache.own, cache.source, drop
        )
        x, ones = self.decoder.leave(outputs[-1], span.live), jnp.ones(x.shape[2], jnp.float32)
        shown = outputs[len(outputs) // 2], x
        states = [self.kernels.normalize(part, ones, None, 1e-6, span.live) for part in shown]
        x *= self.config.output_scale
        logits = self.logits(x, span.live)
        return DecoderOutput(logits, jnp.concatenate(states, axis=-1), x), Cache(own, cache.source)

    def logits(self, head_input: Array, live: Array) -> Array:
        return self.kernels.linear(head_input, self._head, live)

    def top_tokens(
        self, head_input: Array, limits: Limits, live: Array, count: int, normalize: Normalization
    ) -> tuple[Array, Array]:
        head, screen = self._head, self.screen
        return self.kernels.top_tokens(head_input, head, screen, limits, live, count, normalize)

    def log_probabilities(self, head_input: Array, tokens: Array, live: Array) -> Array:
        return self.kernels.log_probabilities(head_input, self._head, tokens, live)

    def keep_path(self, cache: Cache, start: Array, path: Array) -> Cache:
        return Cache(tuple(self.kernels.follow(kv, start, path) for kv in cache.own), cache.source)

    def with_screen(self) -> "EncoderDecoder":
        """Returns this model with the table that lets `top_tokens` skip most of the output head.

        The screen is computed from the head's weights, and is wrong once those change.
        """
        screened = copy.copy(self)
        screened.screen = self.kernels.screen(self._head)
        return screened

    def with_kernels(self, kernels: Kernels) -> "EncoderDecoder":
        """Returns this model on other kernels, which must lay out weights as its own do."""
        changed = jax.tree.map(lambda array: array, self)
        changed.set_attributes(kernels=kernels)
        return changed

    @property
    def _head(self) -> Dense:
        bias = None if self.head_bias is None else self.head_bias.get_value()
        return dataclasses.replace(self.output_matrix.dense, bias=bias)
