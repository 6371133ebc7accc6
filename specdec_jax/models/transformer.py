"""The encoder-decoder that verifies drafts."""

import hashlib
from typing import Generic, TypeVar

import chex
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import ModelConfig, RelativePositions, StackConfig
from specdec_jax.models.layers import DecoderLayer, Dropout, EncoderLayer, Linear, Norm, keep_all
from specdec_jax.models.protocol import Scored, Source, Span


@flax.struct.dataclass
class Cache:
    own: tuple[Array, ...]  # for each layer [B, H, 2, slots, D]
    cross: tuple[Array, ...]  # for each layer [B, H, 2, S, D]
    source_lengths: Array  # [B]


def distance_buckets(positions: RelativePositions, causal: bool) -> np.ndarray:
    """T5's bucket for each query-minus-key distance from -reach to reach.

    Near distances have a bucket each, and far ones share buckets that widen geometrically.
    The float32 arithmetic is the checkpoints' own: it decides the distances on a boundary.
    """
    distance = np.arange(-positions.reach, positions.reach + 1)
    count = positions.buckets if causal else positions.buckets // 2
    size = distance.clip(0) if causal else abs(distance)
    near = count // 2
    octaves = np.log(size.clip(near).astype(np.float32) / near)
    far = near + (octaves / float(np.log(positions.reach / near)) * (count - near)).astype(int)
    buckets = np.where(size < near, size, far.clip(max=count - 1))
    return buckets if causal else buckets + count * (distance < 0)


Layer = TypeVar("Layer", bound=EncoderLayer)


class Stack(nnx.Module, Generic[Layer]):
    """The encoder's or the decoder's layers, with their positions and outer norm."""

    def __init__(self, build: Builder, model: ModelConfig, config: StackConfig, kind: type[Layer]):
        self.model, self.norm_first = model, config.layer.norm_first
        self.causal = kind is DecoderLayer
        self.layers = nnx.List(
            [kind(build / "layers" / i, config.layer) for i in range(config.depth)]
        )
        self.norm = Norm(build / "norm", config.layer)
        if isinstance(model.positions, RelativePositions):
            shape, axes = (model.positions.buckets, config.layer.heads), (None, "heads")
        else:
            shape, axes = (model.positions.count, model.width), (None, "embed")
        self.positions = build.param("positions", shape, axes, "normal")

    def enter(self, embedded: Array, span: Span) -> tuple[Array, Array | None]:
        """The first layer's input, and the attention bias."""
        x, bias = embedded * self.model.embedding_scale, None
        if isinstance(self.model.positions, RelativePositions):
            bias = self.positions[distance_buckets(self.model.positions, self.causal)].T
        else:
            # A block may run off the table. Those positions are past the cap and never kept.
            places = span.start[:, None] + jnp.arange(x.shape[1])
            x += self.positions[...].at[places].get(mode="clip")
        return x if self.norm_first else self.norm(x), bias

    def leave(self, x: Array) -> Array:
        return self.norm(x) if self.norm_first else x

    def encode(self, embedded: Array, lengths: Array, drop: Dropout = keep_all) -> Array:
        span = Span.leading(lengths)
        x, bias = self.enter(embedded, span)
        x = drop(x)
        for layer in self.layers:
            x, _ = layer.attend_self(x, span, None, False, bias, drop)
            x = layer.feed_forward(x, span, drop)
        return self.leave(x)


class EncoderDecoder(nnx.Module):
    """A Verifier: models/protocol.py describes its methods."""

    def __init__(self, build: Builder, config: ModelConfig):
        self.config = config
        self.kernels = build.kernels

        def table(name: str) -> Linear:
            return Linear(build / name, (config.vocab_size, config.width), ("vocab", "embed"))

        self.embedding = table("embedding")
        self.source_embedding = None if config.tied_embeddings else table("source_embedding")
        self.head = None if config.tied_head else table("head")
        self.head_bias = (
            build.param("head_bias", (config.vocab_size,), ("vocab",), "zeros")
            if config.head_bias
            else None
        )
        self.encoder = Stack(build / "encoder", config, config.encoder, EncoderLayer)
        self.decoder = Stack(build / "decoder", config, config.decoder, DecoderLayer)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def output_matrix(self) -> Linear:
        return self.head or self.embedding

    @jax.named_scope("encode")
    def encode(self, source: Source) -> Array:
        chex.assert_shape(source.ids, (len(source.lengths), None))
        embedded = (self.source_embedding or self.embedding).rows(source.ids)
        return self.encoder.encode(embedded, source.lengths)

    def new_cache(self, memory: Array, lengths: Array, slots: int) -> Cache:
        layers = self.decoder.layers
        return Cache(
            own=tuple(layer.attention.empty_cache(len(lengths), slots) for layer in layers),
            cross=tuple(layer.cross.table(memory, lengths) for layer in layers),
            source_lengths=lengths,
        )

    def score(self, cache: Cache, tokens: Array, span: Span) -> tuple[Scored, Cache]:
        chex.assert_shape([span.start, span.live], tokens.shape[:1])
        x, bias = self.decoder.enter(self.embedding.rows(tokens), span)
        tables, outputs = [], []
        for layer, own, cross in zip(self.decoder.layers, cache.own, cache.cross, strict=True):
            x, own = layer.attend_self(x, span, own, True, bias)
            x = layer.attend_source(x, span, cross, cache.source_lengths)
            x = layer.feed_forward(x, span)
            tables.append(own)
            outputs.append(x)
        x = self.decoder.leave(x)
        logits = self.output_matrix(x * self.config.output_scale, span.live)
        if self.head_bias is not None:
            logits += self.head_bias[...]
        middle = outputs[(len(outputs) - 1) // 2]
        states = jnp.concatenate([unit_rms(middle), unit_rms(x)], axis=-1)
        return Scored(logits, states), Cache(tuple(tables), cache.cross, cache.source_lengths)

    def fingerprint(self) -> str:
        """Tells models apart by a sample of their weights, whatever their name, type or layout.

        Saved drafters hold this value, so its definition must never change.
        """
        layers = [*self.encoder.layers, *self.decoder.layers]
        matrices = [self.embedding, *(layer.mlp.down for layer in layers)]
        sample = jax.jit(lambda ms: jnp.concatenate([m.rows(jnp.arange(4)).ravel() for m in ms]))
        rounded = np.asarray(sample(matrices)).astype(jnp.bfloat16)
        return hashlib.sha256(rounded.astype("<f4").tobytes()).hexdigest()[:16]
