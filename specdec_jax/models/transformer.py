"""The encoder-decoder that verifies drafts."""

from typing import Generic, TypeVar

import chex
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from specdec_jax.kernels.protocol import Span
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import ModelConfig, RelativePositions, StackConfig
from specdec_jax.models.layers import (
    Context,
    DecoderLayer,
    Dropout,
    EncoderLayer,
    Linear,
    Norm,
    keep_all,
    run_decoder,
)
from specdec_jax.models.protocol import Scored, Source


@flax.struct.dataclass
class Cache:
    own: tuple[Array, ...]  # each layer's keys and values for the output so far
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


Layer = TypeVar("Layer", bound=EncoderLayer)


class Stack(nnx.Module, Generic[Layer]):
    """The encoder's or the decoder's layers, with their positions and outer norm."""

    def __init__(self, build: Builder, model: ModelConfig, config: StackConfig, kind: type[Layer]):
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

    def enter(self, embedded: Array, span: Span) -> tuple[Array, Array | None]:
        """The first layer's input, and the attention bias."""
        x, bias = embedded * self.model.embedding_scale, None
        if isinstance(self.model.positions, RelativePositions):
            bias = self.positions[distance_buckets(self.model.positions, self.causal)].T
        else:
            # A block may run off the table. Those positions are past the cap and never kept.
            places = span.start[:, None] + jnp.arange(x.shape[1])
            x += self.positions[...].at[places].get(mode="clip")
        norm = self.first_norm if self.norm_first else self.norm
        return norm(x) if norm else x, bias

    def leave(self, x: Array) -> Array:
        return self.norm(x) if self.norm and self.norm_first else x

    def encode(self, embedded: Array, lengths: Array, drop: Dropout = keep_all) -> Array:
        span = Span.leading(lengths)
        x, bias = self.enter(embedded, span)

        def through(layer: Layer, x: Array) -> Array:
            x, _ = layer.attend_self(x, span, None, False, bias, drop)
            return layer.feed_forward(x, span, drop)

        x = drop(x)
        for layer in self.layers:
            x = layer.run(through, x)
        return self.leave(x)


class EncoderDecoder(nnx.Module):
    """A Verifier: models/protocol.py describes its methods."""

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
        # With two vocabularies, loading sets this to each source token's id in the output's, or -1.
        self.output_ids: Array | None = nnx.data(None)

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
        return ids if self.output_ids is None else self.output_ids[ids]

    @jax.named_scope("encode")
    def encode(self, source: Source, drop: Dropout = keep_all) -> Array:
        chex.assert_shape(source.ids, (len(source.lengths), None))
        embedded = (self.source_embedding or self.embedding).rows(source.ids)
        return self.encoder.encode(embedded, source.lengths, drop)

    def new_cache(self, memory: Array, lengths: Array, slots: int) -> Cache:
        layers = self.decoder.layers
        own = tuple(layer.attention.empty_cache(len(lengths), slots) for layer in layers)
        return Cache(own, Context.of(layers, memory, lengths))

    def empty_cache(self, rows: int, source_slots: int, slots: int) -> Cache:
        attention, depth = self.decoder.layers[0].attention, self.config.decoder.depth
        own, source = ((attention.empty_cache(rows, n),) * depth for n in (slots, source_slots))
        return Cache(own, Context(source, jnp.zeros(rows, jnp.int32)))

    def score(
        self, cache: Cache, tokens: Array, span: Span, drop: Dropout = keep_all
    ) -> tuple[Scored, Cache]:
        """To score a whole output at once, as training does, pass a cache with no slots."""
        chex.assert_shape([span.start, span.live], tokens.shape[:1])
        x, bias = self.decoder.enter(self.embedding.rows(tokens), span)
        layers = self.decoder.layers
        outputs, own = run_decoder(layers, drop(x), span, cache.own, cache.source, True, bias, drop)
        x = self.decoder.leave(outputs[-1])
        logits = self.output_matrix(x * self.config.output_scale, span.live)
        if self.head_bias is not None:
            logits += self.head_bias[...]
        middle = outputs[len(outputs) // 2]
        states = jnp.concatenate([unit_rms(middle), unit_rms(x)], axis=-1)
        return Scored(logits, states), Cache(own, cache.source)
