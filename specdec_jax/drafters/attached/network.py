"""The network of the attached drafter.

It has no encoder. Narrow layers run once over k mask positions, which start from the verifier's
hidden states at the last settled token and attend to the verifier's encoder output. A small head
then picks the tokens in turn, each knowing those before it, so that they agree. It picks from a
shortlist of frequent tokens or from the source, where it is told which places `copy` would guess.
Embeddings and output rows are the verifier's own, frozen, behind learned projections.

Shapes: B sentences, A blocks in each (1 when decoding), k positions in a block.
"""

import dataclasses
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from specdec_jax.drafters.copy import copyable, match_lengths
from specdec_jax.drafters.parts import waves
from specdec_jax.kernels.protocol import Span
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import LayerConfig, ModelConfig
from specdec_jax.models.layers import (
    Context,
    DecoderLayer,
    Linear,
    Mlp,
    Norm,
    all_live,
    run_decoder,
)
from specdec_jax.models.protocol import Source
from specdec_jax.models.transformer import EncoderDecoder

RECENT = 4  # the tokens before a draft that are looked for in the source
NEVER = -1e9  # the score of an impossible token; -inf would make the gradients NaN
_COPY_PRIOR = -5.0  # about the log of the chance that a token is copied from one given place


@dataclasses.dataclass(frozen=True)
class AttachedShape:
    verifier_width: int
    block_size: int
    shortlist: int  # the number of tokens that it can draft without copying
    width: int
    depth: int
    head_depth: int
    heads: int
    mlp_dim: int
    copying: str  # "enabled" or "disabled"

    @property
    def layer(self) -> LayerConfig:
        return LayerConfig(self.width, self.heads, self.width // self.heads, self.mlp_dim)


@flax.struct.dataclass
class Reading:
    """All that the network takes from a batch's sources."""

    tokens: Array  # [B, S], padded with NO_GUESS
    vectors: Array  # [B, S, width]
    for_layers: Context
    for_head: Context


class Adapter(nnx.Module):
    """Projects the verifier's vectors. It standardises them, since a few dimensions are huge."""

    def __init__(self, build: Builder, size: int, width: int):
        self.mean = build.frozen("mean", (size,), "zeros")
        self.deviation = build.frozen("deviation", (size,), "ones")
        self.linear = Linear(build / "linear", (width, size), ("embed", None))

    def calibrate(self, samples: np.ndarray) -> None:
        samples = samples.astype(np.float32)
        deviation = samples.std(axis=0)
        self.mean[...] = jnp.asarray(samples.mean(axis=0))
        self.deviation[...] = jnp.asarray(deviation + 0.1 * deviation.mean() + 1e-6)

    def __call__(self, x: Array, live: Array | None = None) -> Array:
        x = (x - self.mean[...]) / self.deviation[...]
        return self.linear(x, all_live(x) if live is None else live)


class AttachedNetwork(nnx.Module):
    def __init__(self, build: Builder, config: AttachedShape):
        self.config = config
        self.kernels = build.kernels
        outer, width, layer = config.verifier_width, config.width, config.layer
        self.shortlist = build.frozen("shortlist", (config.shortlist,), "zeros", jnp.int32)
        self.memory = Adapter(build / "memory", outer, width)
        self.states = Adapter(build / "states", 2 * outer, width)
        self.embedding = Adapter(build / "embedding", outer, width)
        self.output = Adapter(build / "output", outer, width)
        self.output_bias = build.param("output_bias", (config.shortlist,), ("vocab",), "zeros")
        self.masks = build.param("masks", (config.block_size, width), (None, "embed"), "normal")
        self.layers = nnx.List(
            [DecoderLayer(build / "layers" / i, layer) for i in range(config.depth)]
        )
        self.norm = Norm(build / "norm", layer)
        self.head_input = Linear(build / "head_input", (width, 2 * width), ("embed", None))
        self.head_layers = nnx.List(
            [DecoderLayer(build / "head_layers" / i, layer) for i in range(config.head_depth)]
        )
        gated = dataclasses.replace(layer, gated=True, activation="silu")
        self.head_mlp = None if config.head_depth else Mlp(build / "head_mlp", gated)
        self.head_norm = Norm(build / "head_norm", layer)
        pointer = build / "pointer", (width + RECENT, width), (None, "embed")
        self.pointer = Linear(*pointer) if config.copying == "enabled" else None

    def read(self, verifier: EncoderDecoder, source: Source, memory: Array) -> Reading:
        x, tokens = self.memory(unit_rms(memory), source.lengths), copyable(verifier, source)
        x += waves(jnp.arange(memory.shape[1]), self.config.width)
        if self.pointer:
            x += self.embedding(verifier.embedding.rows(tokens.clip(0)), source.lengths)
        contexts = (Context.of(s, x, source.lengths) for s in (self.layers, self.head_layers))
        return Reading(tokens, x, *contexts)

    def embed(self, verifier: EncoderDecoder, tokens: Array) -> Array:
        return self.embedding(verifier.embedding.rows(tokens))

    def output_rows(self, verifier: EncoderDecoder, places: Array) -> Array:
        """The output matrix for these places of the shortlist, in the kernels' layout."""
        rows = self.output(verifier.output_matrix.rows(self.shortlist[places])[None])[0]
        rows = (rows * self.config.width**-0.5).astype(self.output.linear.weight.dtype)
        return self.kernels.lay_out(rows, (None, None))[0]

    def fill(self, reading: Reading, states: Array, last: Array, cursor: Array, k: int) -> Array:
        """The one pass: hidden states `[B, A, k, width]` for the k places after each cursor.

        `last[B, A, width]` embeds the token at `cursor[B, A]`, and `states[B, A, :]` are the
        verifier's from when it chose that token. Masks see only earlier masks, so one network
        serves every k up to its block size.
        """
        width = self.config.width
        anchor = jnp.where(cursor[:, :, None] > 0, self.states(states), 0) + last
        x = (anchor + 0.5 * waves(cursor, width))[:, :, None] + self.masks[:k] * width**0.5
        return self.norm(_through(self.layers, x, reading.for_layers, None, 0)[0])

    def head(
        self,
        reading: Reading,
        hidden: Array,
        pairs: Array,
        caches: tuple[Array, ...] | None = None,
        start: Array | int = 0,
    ) -> tuple[Array, tuple[Array, ...]]:
        """Turns `hidden[B, A, T, width]`, from place `start` on, into the vectors to score.

        `pairs[B, A, T, 2 * width]` embeds the two tokens before each place. Training knows them
        all, and passes whole blocks. Decoding passes one place at a time, with the caches.
        """
        pairs = pairs.reshape(len(pairs), -1, pairs.shape[-1])
        live = all_live(pairs)
        x = hidden + self.head_input(pairs, live).reshape(hidden.shape)
        x, caches = _through(self.head_layers, x, reading.for_head, caches, start)
        x = x.reshape(len(x), -1, x.shape[-1])
        if self.head_mlp:
            x += self.head_mlp(unit_rms(x), live)
        return self.head_norm(x), caches

    def shortlist_scores(self, x: Array, output_rows: Array, places: Array | slice) -> Array:
        bias = self.output_bias[places]
        return self.kernels.linear(x, output_rows, len(bias), all_live(x)) + bias

    def source_scores(self, x: Array, reading: Reading, recent: Array) -> Array:
        """`[B, T, S]`: scores for copying each place, given the `recent[B, T, RECENT]` tokens."""
        if not self.pointer:
            return jnp.full((*x.shape[:2], reading.tokens.shape[1]), NEVER)
        query, bonuses = jnp.split(self.pointer(x, all_live(x)), [self.config.width], axis=-1)
        scores = jnp.einsum("btd,bsd->bts", query, reading.vectors) * self.config.width**-0.5
        # A place is copy's guess if the places before it hold the recent tokens.
        matched = jnp.pad(match_lengths(reading.tokens, recent)[..., :-1], ((0, 0), (0, 0), (1, 0)))
        scores += sum((matched == n + 1) * bonuses[..., n, None] for n in range(RECENT))
        return jnp.where(reading.tokens[:, None] >= 0, scores + _COPY_PRIOR, NEVER)


def _through(
    layers: nnx.List,
    x: Array,
    context: Context,
    caches: tuple[Array, ...] | None,
    start: Array | int,
) -> tuple[Array, tuple[Array, ...]]:
    """Runs `x[B, A, T, width]` through layers. A position sees earlier ones of its own block."""
    blocks = x.reshape(-1, *x.shape[2:])
    span = Span(jnp.full(len(blocks), start, jnp.int32), all_live(blocks))
    outputs, caches = run_decoder(layers, blocks, span, caches, context)
    return outputs[-1].reshape(x.shape), caches


def build(builder: Builder, shape: dict[str, Any], model: ModelConfig) -> AttachedNetwork:
    return AttachedNetwork(builder, AttachedShape(**shape))
