"""The encoder-decoder network of every model family but T5Gemma."""

import copy
from typing import Any, Generic, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from specdec_jax.kernels.limits import Limits
from specdec_jax.kernels.protocol import Kernels, Normalization, Span
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import ModelConfig, PositionTable, RelativePositions, StackConfig
from specdec_jax.models.layers import (
    DecoderLayer,
    Dropout,
    EncoderLayer,
    Layer,
    no_dropout,
    run_decoder,
)
from specdec_jax.models.network import Cache, Network
from specdec_jax.models.protocol import DecoderOutput, Source
from specdec_jax.models.sublayers import Context, Norm, View


def distance_buckets(positions: RelativePositions, causal: bool) -> np.ndarray:
    """Returns T5's bucket for each query-minus-key distance from -reach to reach.

    Near distances have a bucket each, and the buckets of far ones widen geometrically. It computes
    in float32, as the checkpoints did, since rounding decides some boundaries.
    """
    distance = np.arange(-positions.reach, positions.reach + 1)
    count = positions.buckets if causal else positions.buckets // 2
    size = distance.clip(0) if causal else abs(distance)
    near = count // 2
    octaves = np.log(size.clip(near).astype(np.float32) / near)
    far = near + (octaves / float(np.log(positions.reach / near)) * (count - near)).astype(int)
    buckets = np.where(size < near, size, far.clip(max=count - 1))
    return buckets if causal else np.where(distance < 0, buckets + count, buckets)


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
        has_norm = self.norm_first or model.embedding_norm
        has_both = self.norm_first and model.embedding_norm
        self.norm = Norm(build / "norm", config.layer) if has_norm else None
        self.first_norm = Norm(build / "first_norm", config.layer) if has_both else None
        self.positions: nnx.Variable
        if isinstance(model.positions, RelativePositions):
            tables = config.depth if model.positions.for_each_layer else 1
            shape = tables * model.positions.buckets, config.layer.heads
            self.positions = build.param("positions", shape, (None, "heads"), "normal")
        else:
            assert isinstance(model.positions, PositionTable)
            shape = model.positions.count, model.width
            if model.positions.trained:
                self.positions = build.param("positions", shape, (None, "embed"), "normal")
            else:
                self.positions = build.frozen("positions", shape, "zeros")

    def enter(self, embedded: Array, span: Span) -> tuple[Array, list[View]]:
        """Returns the first layer's input, and what each layer's attention sees."""
        x, positions = embedded * self.model.embedding_scale, self.model.positions
        views = [View(span, self.causal)] * len(self.layers)
        if isinstance(positions, RelativePositions):
            buckets = distance_buckets(positions, self.causal)
            first_rows = range(0, self.positions.shape[0], positions.buckets)
            views = [View(span, self.causal, self.positions[row + buckets].T) for row in first_rows]
            if not positions.for_each_layer:
                views *= len(self.layers)
        elif isinstance(positions, PositionTable):
            # A block may run off the table. Those positions are past the cap and never kept.
            table = self.positions[...]
            if not positions.trained:
                table = jax.lax.stop_gradient(table)
            x += table.at[span.positions(x.shape[1])].get(mode="clip")
        norm = self.first_norm if self.norm_first else self.norm
        return (norm(x, span.live) if norm else x), views

    def leave(self, x: Array, live: Array) -> Array:
        """Applies the norm after the last layer, if there is one."""
        return self.norm(x, live) if self.norm and self.norm_first else x

    def encode(self, embedded: Array, lengths: Array, drop: Dropout = no_dropout) -> Array:
        x, views = self.enter(embedded, Span.leading(lengths))
        x = drop(x)
        for layer, view in zip(self.layers, views, strict=True):
            x = layer.run(x, view, drop=drop)
        return self.leave(x, lengths)


class EncoderDecoder(Network):
    """An `OptimizedVerifier`. models/protocol.py describes its methods."""

    def __init__(self, build: Builder, config: ModelConfig):
        super().__init__(build, config)
        self.encoder: Stack[EncoderLayer] = Stack(
            build / "encoder", config, config.encoder, EncoderLayer
        )
        self.decoder: Stack[DecoderLayer] = Stack(
            build / "decoder", config, config.decoder, DecoderLayer
        )

    @property
    def slot_bytes(self) -> int:
        stack = self.config.decoder
        dtype = jnp.dtype(self.kernels.kv_dtype(self.embedding.weight.dtype))
        return stack.depth * stack.layer.heads * 2 * stack.layer.head_dim * dtype.itemsize

    @jax.named_scope("encode")
    def encode(self, source: Source, drop: Dropout = no_dropout) -> Array:
        chex.assert_shape(source.ids, (len(source.lengths), None))
        embedded = (self.source_embedding or self.embedding).rows(source.ids, source.lengths)
        return self.encoder.encode(embedded, source.lengths, drop)

    def new_cache(
        self, memory: Array, source_lengths: Array, slots: int, source_slots: int = 0
    ) -> Cache:
        source = Context.of(self.decoder.layers, memory, source_lengths, source_slots)
        return Cache(self._empty_kvs(len(source_lengths), slots), source)

    def empty_cache(self, batch: int, slots: int, source_slots: int) -> Cache:
        source = Context(self._empty_kvs(batch, source_slots), jnp.zeros(batch, jnp.int32))
        return Cache(self._empty_kvs(batch, slots), source)

    def _empty_kvs(self, rows: int, slots: int) -> tuple[Any, ...]:
        return self.decoder.layers[0].attention.empty_kvs(self.config.decoder.depth, rows, slots)

    def copy_sequences(
        self, cache: Cache, other: Cache, rows: Array, places: Array, filled: Array
    ) -> Cache:
        def taken(self_kv: Any, new: Any, filled: Array) -> tuple[Any, ...]:
            pairs = zip(self_kv, new, strict=True)
            return tuple(self.kernels.copy_sequences(*pair, rows, places, filled) for pair in pairs)

        source, lengths = cache.source, other.source.lengths
        kvs = taken(source.kvs, other.source.kvs, lengths)
        source = Context(kvs, source.lengths.at[places].set(lengths[rows]))
        return Cache(taken(cache.self_kv, other.self_kv, filled), source)

    def decode(
        self, cache: Cache, tokens: Array, span: Span, drop: Dropout = no_dropout
    ) -> tuple[DecoderOutput, Cache]:
        """To score a whole output at once, as training does, pass a cache with no slots."""
        chex.assert_shape([span.start, span.live], tokens.shape[:1])
        x, views = self.decoder.enter(self.embedding.rows(tokens, span.live), span)
        outputs, self_kv = run_decoder(
            self.decoder.layers, drop(x), views, cache.self_kv, cache.source, drop
        )
        x = self.decoder.leave(outputs[-1], span.live)
        states = self.states_for_drafters(outputs[len(outputs) // 2], x, span.live)
        x *= self.config.output_scale
        return DecoderOutput(self.logits(x, span.live), states, x), Cache(self_kv, cache.source)

    def top_tokens(
        self, head_input: Array, limits: Limits, live: Array, count: int, normalize: Normalization
    ) -> tuple[Array, Array]:
        head, screen = self._head, self.screen
        return self.kernels.top_tokens(head_input, head, screen, limits, live, count, normalize)

    def log_probabilities(self, head_input: Array, tokens: Array, live: Array) -> Array:
        return self.kernels.log_probabilities(head_input, self._head, tokens, live)

    def keep_path(self, cache: Cache, start: Array, path: Array) -> Cache:
        return Cache(
            tuple(self.kernels.keep_path(kv, start, path) for kv in cache.self_kv), cache.source
        )

    def with_screen(self) -> "EncoderDecoder":
        """Returns this model with a screen: an int8 table by which `top_tokens` skips most logits.

        The screen is computed from the output head's weights, and is wrong once those change.
        """
        screened = copy.copy(self)
        screened.screen = self.kernels.screen(self._head)
        return screened

    def with_kernels(self, kernels: Kernels) -> "EncoderDecoder":
        """Returns this model on other kernels, which must lay out weights as its own do."""
        changed = jax.tree.map(lambda array: array, self)  # This copies the modules alone.
        changed.set_attributes(kernels=kernels)
        return changed


def network_of(build: Builder, config: ModelConfig) -> Network:
    """Builds a model of the architecture that the config is for."""
    return (config.network or EncoderDecoder)(build, config)
