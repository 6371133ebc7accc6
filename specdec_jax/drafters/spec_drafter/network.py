"""The network of the Spec-Drafter (Xia et al., arXiv 2203.16487), a separate encoder-decoder.

It reads nothing of the verifier as it drafts. A deep encoder reads the source once. A shallow
decoder sees the accepted prefix and then k masks, and predicts them all in one pass. Masks see the
prefix and each other, and the prefix sees only what came before it. So the prefix's keys and values
are cached when decoding, and are computed once for all of a sequence's blocks in training.

Shapes: B sequences, A blocks in each (1 when decoding), k masks in a block.
"""

import dataclasses
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from specdec_jax.kernels.protocol import Dense, Span
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.builder import Builder, dense_of
from specdec_jax.models.config import LayerConfig, ModelConfig, StackConfig
from specdec_jax.models.layers import DecoderLayer, EncoderLayer, run_decoder
from specdec_jax.models.offers import Offers
from specdec_jax.models.protocol import Source
from specdec_jax.models.regularization import Dropout, no_dropout
from specdec_jax.models.stack import Stack
from specdec_jax.models.sublayers import Context, Linear, Norm, View, all_live, zero_padding

POSITIONS = 1024  # Later positions reuse the last one's embedding.
MASK = -1  # This token id stands for a mask.


@dataclasses.dataclass(frozen=True)
class SpecDrafterShape:
    """The sizes of the network, as a drafter's card stores them."""

    block_size: int
    shortlist: int  # the number of tokens that it can draft
    encoder_depth: int
    depth: int  # the number of decoder layers
    # The encoder multiplies the embeddings by this, which gives the inputs of the verifier's
    # encoder.
    embedding_scale: float


@flax.struct.dataclass
class Prefix:
    """The drafter's state: the keys and values of the source, and of the accepted output."""

    context: Context
    cache: tuple[Any, ...]  # each decoder layer's keys and values


def copied_layer(index: int, depth: int, model: ModelConfig) -> int:
    """Returns the layer of the model's encoder that this layer of `depth` starts as a copy of."""
    return index * model.encoder.depth // depth


class SpecDrafterNetwork(nnx.Module):
    def __init__(self, build: Builder, config: SpecDrafterShape, model: ModelConfig):
        """The encoder has the model's kind of layer, so that it can start as a copy."""
        self.config = config
        self.kernels = build.kernels
        encoder_layer, width = model.encoder.layer, model.encoder.layer.width
        layer = LayerConfig(
            width,
            encoder_layer.heads,
            encoder_layer.head_dim,
            encoder_layer.mlp_dim,
            activation="gelu",
        )
        self.shortlist = build.frozen("shortlist", (config.shortlist,), "zeros", jnp.int32)
        self.embedding = Linear(build / "embedding", (model.vocab_size, width), ("vocab", "embed"))
        patterns = model.encoder.patterns
        if patterns:
            copied = (
                copied_layer(i, config.encoder_depth, model) for i in range(config.encoder_depth)
            )
            patterns = tuple(patterns[index] for index in copied)
        encoder = StackConfig(config.encoder_depth, encoder_layer, patterns, config.embedding_scale)
        self.encoder = Stack(
            build / "encoder", encoder, EncoderLayer, model.positions, model.embedding_norm
        )
        # This turns the verifier's input embeddings into the rows that its own table started with.
        self._to_own_rows = model.encoder.input_scale / config.embedding_scale
        self.positions = build.param("positions", (POSITIONS, width), (None, "embed"), "normal")
        self.mask = build.param("mask", (width,), ("embed",), "normal")
        self.layers = nnx.List(
            [DecoderLayer(build / "layers" / i, layer) for i in range(config.depth)]
        )
        self.norm = Norm(build / "norm", layer)
        self.output_bias = build.param("output_bias", (config.shortlist,), ("vocab",), "zeros")

    def begin(self, source: Source, slots: int, drop: Dropout = no_dropout) -> Prefix:
        """Encodes the sources, with room for a prefix of `slots` tokens and a block after it."""
        if source.ids.ndim == 2:
            rows = self.embedding.rows(source.ids)
        else:
            rows = zero_padding(source.ids.astype(jnp.float32), source.lengths) * self._to_own_rows
        memory = self.encoder.encode(rows, source.lengths, drop)
        memory = unit_rms(memory) + self._positions(jnp.arange(memory.shape[1]))
        batch, slots = len(memory), slots + self.config.block_size
        return Prefix(
            Context.of(self.layers, memory, source.lengths),
            tuple(layer.attention.zeros(batch, slots) for layer in self.layers),
        )

    def extend(
        self, prefix: Prefix, tokens: Array, span: Span, drop: Dropout = no_dropout
    ) -> Prefix:
        """Returns the prefix with `tokens[B, T]` added, from `span.start` on."""
        x = drop(self._embed(tokens, span.start))
        _, cache = run_decoder(self.layers, x, View(span), prefix.cache, prefix.context, drop)
        return Prefix(prefix.context, cache)

    def fill(
        self, prefix: Prefix, tokens: Array, cursor: Array, drop: Dropout = no_dropout
    ) -> Array:
        """Returns the hidden states `[B, A * k, width]` of the blocks that follow `cursor[B, A]`.

        `tokens[B, A, k]` are MASK, except those that glancing reveals in training.
        """
        batch, blocks, k = tokens.shape
        x = drop(self._embed(tokens.reshape(-1, k), cursor.ravel() + 1))
        view = View(Span(cursor.ravel() + 1, all_live(x)), causal=False)
        # Each block gets a copy of the prefix's cache. The layers group the blocks by source again.
        cache = jax.tree.map(lambda part: part.repeat(blocks, axis=0), prefix.cache)
        outputs, _ = run_decoder(self.layers, x, view, cache, prefix.context, drop)
        x = outputs[-1].reshape(batch, blocks * k, -1)
        return self.norm(x, all_live(x))

    def output_layer(self) -> Dense:
        """Returns the layer that scores the shortlist."""
        rows, dtype = self.embedding.rows(self.shortlist[...]), self.embedding.weight.dtype
        return dense_of(self.kernels, rows, dtype, self.output_bias[...])

    def logits(self, hidden: Array, output_layer: Dense) -> Array:
        return self.kernels.linear(hidden, output_layer, all_live(hidden))

    def _embed(self, tokens: Array, start: Array) -> Array:
        embedded = self.embedding.rows(tokens.clip(0))
        x = jnp.where(tokens[..., None] == MASK, self.mask[...], embedded)
        return x * x.shape[-1] ** 0.5 + self._positions(start[:, None] + jnp.arange(x.shape[1]))

    def _positions(self, positions: Array) -> Array:
        return self.positions[...].at[positions].get(mode="clip")


def build(builder: Builder, shape: dict[str, Any], model: ModelConfig) -> SpecDrafterNetwork:
    return SpecDrafterNetwork(builder, SpecDrafterShape(**shape), model)


def needs(shape: dict[str, Any]) -> Offers:
    """It reads nothing of the verifier."""
    return Offers()
