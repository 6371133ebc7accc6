"""The network of the attached drafter.

It has no encoder. Narrow layers run once over k mask positions, which start from the verifier's
hidden states at the last settled token and attend to the verifier's encoder output. A small head
then picks the tokens in turn, each knowing those before it, so that they agree. It picks from a
shortlist of frequent tokens or from the source, where it is told which places `copy` would guess.
For a tree it picks nothing in turn; tree.py says how.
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
from jax.typing import DTypeLike

from specdec_jax.drafters.attached.tree_head import TreeHead
from specdec_jax.drafters.copy import copyable, match_lengths
from specdec_jax.drafters.parts import waves
from specdec_jax.kernels.products import multiply
from specdec_jax.kernels.protocol import Dense, Span
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.builder import Builder, dense_of
from specdec_jax.models.config import LayerConfig, ModelConfig
from specdec_jax.models.layers import DecoderLayer, run_decoder
from specdec_jax.models.network import Network
from specdec_jax.models.protocol import Source
from specdec_jax.models.sublayers import Context, Linear, Mlp, Norm, View, all_live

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
    tree_depth: int = 0  # the layers of its tree head; with none, it drafts only chains

    @property
    def layer(self) -> LayerConfig:
        return LayerConfig(self.width, self.heads, self.width // self.heads, self.mlp_dim)


@flax.struct.dataclass
class Reading:
    """All that the network takes from a batch's sources."""

    tokens: Array  # [B, S], padded with NO_GUESS
    keys: Array | None  # [B, S + RECENT, width]: for copying each place, and for each bonus
    for_layers: Context
    for_head: Context

    @property
    def for_tree(self) -> tuple[Any, Array]:
        return (*self.for_layers.kvs, *self.for_head.kvs)[-1], self.for_head.lengths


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
        self.tree = (
            TreeHead(build / "tree", layer, config.tree_depth) if config.tree_depth else None
        )

    def read(self, verifier: Network, source: Source, memory: Array) -> Reading:
        x, tokens = self.memory(unit_rms(memory), source.lengths), copyable(verifier, source)
        x += waves(jnp.arange(memory.shape[1]), self.config.width)
        if self.pointer:
            x += self.embedding(
                verifier.embedding.rows(tokens.clip(0), source.lengths), source.lengths
            )
        contexts = (Context.of(s, x, source.lengths) for s in (self.layers, self.head_layers))
        return Reading(tokens, self._keys(x), *contexts)

    def _keys(self, source: Array) -> Array | None:
        """The pointer's matrix meets the source once here, and so not in every step."""
        if not self.pointer:
            return None
        width = self.config.width
        matrix = self.pointer.rows(jnp.arange(width + RECENT))
        bonuses = jnp.broadcast_to(matrix[width:], (len(source), RECENT, width))
        keys = jnp.concatenate([source @ matrix[:width] * width**-0.5, bonuses], axis=1)
        return keys.astype(self.kernels.kv_dtype(self.pointer.weight.dtype))

    def embed(self, verifier: Network, tokens: Array) -> Array:
        return self.embedding(verifier.embedding.rows(tokens))

    def output_layer(self, verifier: Network, places: Array, dtype: DTypeLike) -> Dense:
        """It scores these places of the shortlist."""
        rows = self.output(verifier.output_matrix.rows(self.shortlist[places])[None])[0]
        return dense_of(
            self.kernels, rows * self.config.width**-0.5, dtype, self.output_bias[places]
        )

    def fill(self, reading: Reading, states: Array, last: Array, cursor: Array, k: int) -> Array:
        """The one pass: hidden states `[B, A, k, width]` for the k places after each cursor.

        `last[B, A, width]` embeds the token at `cursor[B, A]`, and `states[B, A, :]` are the
        verifier's from when it chose that token. Masks see only earlier masks, so one network
        serves every k up to its block size.
        """
        width = self.config.width
        anchor = jnp.where(cursor[:, :, None] > 0, self.states(states), 0) + last
        x = (anchor + 0.5 * waves(cursor, width))[:, :, None] + self.masks[:k] * width**0.5
        y = _through(self.layers, x, reading.for_layers)[0].reshape(len(x), -1, width)
        return self.norm(y, all_live(y)).reshape(x.shape)

    def head(
        self,
        reading: Reading,
        hidden: Array,
        pairs: Array,
        caches: tuple[Any, ...] | None = None,
        span: Span | None = None,
    ) -> tuple[Array, tuple[Any, ...]]:
        """Turns `hidden[B, A, T, width]` into the vectors to score.

        `pairs[B, A, T, 2 * width]` embeds the two tokens before each place. Training knows them
        all, and passes whole blocks. Decoding gives a `span`, for a whole tree or, with the
        caches, for one place of a chain.
        """
        pairs = pairs.reshape(len(pairs), -1, pairs.shape[-1])
        counts = all_live(pairs) if span is None else span.live
        x = self.head_input(pairs, counts, onto=hidden.reshape(*pairs.shape[:2], -1))
        x, caches = _through(
            self.head_layers, x.reshape(hidden.shape), reading.for_head, caches, span
        )
        x = x.reshape(len(x), -1, x.shape[-1])
        if self.head_mlp:
            x = self.head_mlp(unit_rms(x), counts, onto=x)
        return self.head_norm(x, counts), caches

    def source_scores(self, x: Array, reading: Reading, matched: Array) -> Array:
        """`[B, T, S]`: scores for copying each place, given the lengths from `guesses`."""
        if reading.keys is None:
            return jnp.full(matched.shape, NEVER)
        scores, bonuses = jnp.split(
            multiply("btd,bsd->bts", x, reading.keys), [matched.shape[2]], axis=2
        )
        scores += sum((matched == n + 1) * bonuses[..., n, None] for n in range(RECENT))
        return jnp.where(reading.tokens[:, None] >= 0, scores + _COPY_PRIOR, NEVER)


def guesses(reading: Reading, recent: Array, places: int = 1) -> Array:
    """`[B, T * places, S]`: the length of the match that makes a source token `copy`'s guess.

    It is for each of that many places after each of the `recent[B, T, n]` tokens.
    """
    lengths, size = match_lengths(reading.tokens, recent), reading.tokens.shape[1]
    padded = jnp.pad(lengths, ((0, 0), (0, 0), (places, 0)))
    shifted = [padded[:, :, places - 1 - place :][:, :, :size] for place in range(places)]
    return jnp.stack(shifted, axis=2).reshape(len(lengths), -1, size)


def _through(
    layers: nnx.List,
    x: Array,
    context: Context,
    caches: tuple[Any, ...] | None = None,
    span: Span | None = None,
) -> tuple[Array, tuple[Any, ...]]:
    """Runs `x[B, A, T, width]` through layers. A position sees earlier ones of its own block."""
    blocks = x.reshape(-1, *x.shape[2:])
    view = View(Span.leading(all_live(blocks)) if span is None else span)
    outputs, caches = run_decoder(layers, blocks, view, caches, context)
    return outputs[-1].reshape(x.shape), caches


def build(builder: Builder, shape: dict[str, Any], model: ModelConfig) -> AttachedNetwork:
    return AttachedNetwork(builder, AttachedShape(**shape))
