"""The network of the attached block drafter.

It has no encoder. A few narrow layers run once over k mask positions, which start from the
verifier's hidden states at the last settled token and attend to the verifier's encoder output.
A small head then picks the tokens in turn, each knowing the two before it, so that they agree.
Embeddings and output rows are the verifier's own, frozen, behind learned projections.

Shapes: B sentences, A blocks in each (1 when decoding), k positions in a block.
"""

import dataclasses

import flax.struct
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import LayerConfig
from specdec_jax.models.layers import DecoderLayer, Linear, Mlp, Norm
from specdec_jax.models.protocol import Span
from specdec_jax.models.transformer import EncoderDecoder


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    verifier_width: int
    block_size: int
    shortlist: int  # the number of tokens that it can draft
    width: int
    depth: int
    heads: int
    mlp_dim: int

    @property
    def layer(self) -> LayerConfig:
        return LayerConfig(self.width, self.heads, self.width // self.heads, self.mlp_dim)


class Frozen(nnx.Variable):
    """Set once from the training data, and not trained."""


@flax.struct.dataclass
class Context:
    """A batch's sources, as the layers attend to them."""

    tables: tuple[Array, ...]
    lengths: Array


class Adapter(nnx.Module):
    """Projects the verifier's vectors, standardised: a few of their dimensions dwarf the rest."""

    def __init__(self, build: Builder, size: int, width: int):
        self.mean = Frozen(jnp.asarray(build.value("mean", (size,), "zeros")))
        self.deviation = Frozen(jnp.asarray(build.value("deviation", (size,), "ones")))
        self.linear = Linear(build / "linear", (width, size), ("embed", None))

    def calibrate(self, samples: np.ndarray) -> None:
        samples = samples.astype(np.float32)
        deviation = samples.std(axis=0)
        self.mean[...] = jnp.asarray(samples.mean(axis=0))
        self.deviation[...] = jnp.asarray(deviation + 0.1 * deviation.mean() + 1e-6)

    def __call__(self, x: Array, live: Array | None = None) -> Array:
        x = (x - self.mean[...]) / self.deviation[...]
        return self.linear(x, _all_live(x) if live is None else live)


class BlockNetwork(nnx.Module):
    def __init__(self, build: Builder, config: BlockConfig):
        self.config = config
        self.kernels = build.kernels
        outer, width, layer = config.verifier_width, config.width, config.layer
        shortlist = build.value("shortlist", (config.shortlist,), "zeros")
        self.shortlist = Frozen(jnp.asarray(shortlist, jnp.int32))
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
        self.head_mlp = Mlp(
            build / "head_mlp", dataclasses.replace(layer, gated=True, activation="silu")
        )
        self.head_norm = Norm(build / "head_norm", layer)

    def context(self, memory: Array, lengths: Array) -> Context:
        x = self.memory(unit_rms(memory), lengths) + self._waves(jnp.arange(memory.shape[1]))
        return Context(tuple(layer.cross.table(x, lengths) for layer in self.layers), lengths)

    def embed(self, verifier: EncoderDecoder, tokens: Array) -> Array:
        return self.embedding(verifier.embedding.rows(tokens))

    def output_rows(self, verifier: EncoderDecoder) -> Array:
        """The output matrix `[shortlist, width]`, in the kernels' layout."""
        rows = self.output(verifier.output_matrix.rows(self.shortlist[...])[None])[0]
        return self.kernels.lay_out(rows * self.config.width**-0.5, (None, None))[0]

    def block(self, context: Context, states: Array, last: Array, cursor: Array, k: int) -> Array:
        """The one pass: hidden states `[B, A * k, width]` for the k places after each cursor.

        `last[B, A, width]` embeds the token at `cursor[B, A]`, and `states[B, A, :]` are the
        verifier's from when it chose that token. Masks see only earlier masks, so one network
        serves every k up to its block size.
        """
        batch, width = len(states), self.config.width
        anchor = jnp.where(cursor[:, :, None] > 0, self.states(states), 0) + last
        x = (anchor + 0.5 * self._waves(cursor))[:, :, None] + self.masks[:k] * width**0.5
        for layer, table in zip(self.layers, context.tables, strict=True):
            x = x.reshape(-1, k, width)
            x, _ = layer.attend_self(x, Span.leading(_all_live(x)), None, True)
            x = x.reshape(batch, -1, width)
            span = Span.leading(_all_live(x))
            x = layer.feed_forward(layer.attend_source(x, span, table, context.lengths), span)
        return self.norm(x)

    def logits(self, hidden: Array, earlier: Array, previous: Array, output_rows: Array) -> Array:
        """Shortlist scores for `hidden[B, T, width]`, given the two embedded tokens before each."""
        live = _all_live(hidden)
        x = hidden + self.head_input(jnp.concatenate([earlier, previous], axis=-1), live)
        x = self.head_norm(x + self.head_mlp(unit_rms(x), live))
        logits = self.kernels.linear(x, output_rows, self.config.shortlist, live)
        return logits + self.output_bias[...]

    def _waves(self, positions: Array) -> Array:
        """Sinusoidal positions: T5's states carry none."""
        rates = np.geomspace(1, 1e-3, self.config.width // 2, dtype=np.float32)
        angles = positions[..., None].astype(jnp.float32) * rates
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def _all_live(x: Array) -> Array:
    return jnp.full(len(x), x.shape[1], jnp.int32)
