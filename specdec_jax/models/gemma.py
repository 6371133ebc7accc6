"""The architecture of T5Gemma and T5Gemma 2. It is a plain `Verifier`, with attention of its own.

Unlike T5's, its layers have rotary positions, fewer key and value heads than query heads, soft caps
on scores, sliding windows, and a norm after each sublayer as well as before it.

Shapes: B sequences, T positions in a block, S slots for keys, H query heads, K key and value heads,
D the width of a head.
"""

import dataclasses
from typing import Any, ClassVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from specdec_jax.kernels.products import multiply
from specdec_jax.kernels.protocol import Span
from specdec_jax.kernels.xla import Kv, XlaKernels, unit_rms
from specdec_jax.kernels.xla_attention import MASKED, self_offsets, write_cache
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import LayerConfig, ModelConfig, StackConfig
from specdec_jax.models.layers import Dropout, no_dropout
from specdec_jax.models.network import Cache, Network
from specdec_jax.models.protocol import DecoderOutput, Source
from specdec_jax.models.sublayers import Context, Linear, Mlp


@dataclasses.dataclass(frozen=True)
class Pattern:
    """How one layer's self-attention treats distance."""

    rotary_base: float
    rotary_stretch: float = 1.0  # Positions are divided by this.
    # A query sees this many positions before it and after it.
    window: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaStackConfig(StackConfig):
    patterns: tuple[Pattern, ...]  # There is one for each layer.
    kv_heads: int
    query_scale: float
    score_cap: float | None
    attention_biases: bool
    normalizes_heads: bool  # Whether queries and keys have norms of their own.


@flax.struct.dataclass
class View:
    """What a block's queries may see of the slots, in the layers that have one pattern."""

    span: Span
    cosines: Array  # [B, T, 1, D / 2]
    sines: Array
    offsets: Array  # [B, 1, T, S]: these are added to the scores.

    @classmethod
    def of(
        cls, pattern: Pattern, span: Span, length: int, slots: int, dim: int, causal: bool
    ) -> "View":
        positions = span.positions(length)
        rates = 1 / pattern.rotary_base ** (np.arange(0, dim, 2, dtype=np.float32) / dim)
        angles = positions[:, :, None, None] * (rates / pattern.rotary_stretch).astype(np.float32)
        offsets = self_offsets(span, length, slots, causal, bias=None)
        if pattern.window is not None:
            before, after = pattern.window
            distance = positions[:, :, None] - _slot_positions(span, slots)[:, None]
            is_near = (distance <= before) & (-distance <= after)
            offsets = jnp.where(is_near[:, None], offsets, MASKED)
        return cls(span, jnp.cos(angles), jnp.sin(angles), offsets)

    def rotated(self, x: Array) -> Array:
        first, second = jnp.split(x, 2, axis=-1)
        halves = (
            first * self.cosines - second * self.sines,
            second * self.cosines + first * self.sines,
        )
        return jnp.concatenate(halves, axis=-1)


def _slot_positions(span: Span, slots: int) -> Array:
    """Returns the position `[B, S]` in the text of each slot. A tree's node is at its depth."""
    indices = jnp.broadcast_to(jnp.arange(slots), (len(span.start), slots))
    if span.depths is None:
        return indices
    nodes = indices - span.start[:, None]
    depths = jnp.take_along_axis(span.depths, nodes.clip(0), axis=1, mode="clip")
    return jnp.where(nodes < 0, indices, span.start[:, None] + depths)


def _source_offsets(lengths: Array, length: int, slots: int) -> Array:
    offsets = jnp.where(jnp.arange(slots) < lengths[:, None, None, None], 0.0, MASKED)
    return jnp.broadcast_to(offsets, (len(lengths), 1, length, slots))


def _zero_past(x: Array, live: Array) -> Array:
    """The CPU kernels skip positions that are not live, and may leave NaN there."""
    return jnp.where(jnp.arange(x.shape[1])[:, None] < live[:, None, None], x, 0)


def _capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else jnp.tanh(x / cap) * cap


class Norm(nnx.Module):
    """RMSNorm, whose weights are stored as their difference from 1."""

    def __init__(self, build: Builder, size: int, epsilon: float):
        self.weight, self.epsilon = build.param("weight", (size,), (None,), "zeros"), epsilon

    def __call__(self, x: Array) -> Array:
        return unit_rms(x, self.epsilon) * (1 + self.weight[...])


class Attention(nnx.Module):
    def __init__(self, build: Builder, config: GemmaStackConfig, key_width: int):
        """`key_width` is the width of the vectors that keys and values are made from."""
        self.config, layer, bias = config, config.layer, config.attention_biases
        queries, keys = layer.heads * layer.head_dim, config.kv_heads * layer.head_dim
        self.q = Linear(build / "q", (queries, layer.width), ("heads", "embed"), bias)
        self.k = Linear(build / "k", (keys, key_width), ("heads", "embed"), bias)
        self.v = Linear(build / "v", (keys, key_width), ("heads", "embed"), bias)
        self.out = Linear(build / "out", (layer.width, queries), ("embed", "heads"), bias)
        norm = layer.head_dim, layer.epsilon
        self.q_norm = Norm(build / "q_norm", *norm) if config.normalizes_heads else None
        self.k_norm = Norm(build / "k_norm", *norm) if config.normalizes_heads else None

    @property
    def kv_dtype(self) -> Any:
        return self.out.kernels.kv_dtype(self.out.weight.dtype)

    def queries(self, x: Array, live: Array, view: View | None = None) -> Array:
        """Returns `[B, T, H, D]`. With a `view`, they are rotated to their positions."""
        return self._heads(self.q(x, live), live, self.q_norm, view) * self.config.query_scale

    def keys_and_values(self, x: Array, live: Array, view: View | None = None) -> Kv:
        """Returns two arrays `[B, K, T, D]`."""
        keys = self._heads(self.k(x, live), live, self.k_norm, view)
        values = self._heads(self.v(x, live), live, None, None)
        return tuple(part.swapaxes(1, 2).astype(self.kv_dtype) for part in (keys, values))

    def __call__(self, queries: Array, seen: list[tuple[Kv, Array]], live: Array) -> Array:
        """Attends, with one softmax, to each set of keys and values under its own offsets."""
        batch, length, _, dim = queries.shape
        grouped = queries.reshape(batch, length, self.config.kv_heads, -1, dim)
        scores = []
        for (keys, _), offsets in seen:
            raw = multiply("btkgd,bksd->bkgts", grouped, keys)
            scores.append(_capped(raw, self.config.score_cap) + offsets[:, :, None])
        weights = jax.nn.softmax(jnp.concatenate(scores, axis=-1))
        attended, first = jnp.zeros_like(grouped), 0
        for (_, values), _ in seen:
            last = first + values.shape[2]
            attended += multiply("bkgts,bksd->btkgd", weights[..., first:last], values)
            first = last
        return self.out(attended.reshape(batch, length, -1), live)

    def _heads(self, x: Array, live: Array, norm: Norm | None, view: View | None) -> Array:
        heads = _zero_past(x, live).reshape(*x.shape[:2], -1, self.config.layer.head_dim)
        heads = heads if norm is None else norm(heads)
        return heads if view is None else view.rotated(heads)


class Layer(nnx.Module):
    def __init__(self, build: Builder, config: GemmaStackConfig, cross_width: int | None):
        """With a `cross_width`, it has a sublayer of its own for attending to the source."""
        layer: LayerConfig = config.layer
        self.attention = Attention(build / "attention", config, layer.width)
        self.cross = Attention(build / "cross", config, cross_width) if cross_width else None
        self.mlp = Mlp(build / "mlp", layer)
        sublayers = ["attention", "cross", "mlp"] if cross_width else ["attention", "mlp"]
        names = [f"{place}_{name}" for name in sublayers for place in ("before", "after")]
        self.norms = nnx.Dict(
            {name: Norm(build / "norms" / name, layer.width, layer.epsilon) for name in names}
        )

    def __call__(
        self,
        x: Array,
        view: View,
        self_kv: Kv | None,
        source: tuple[Kv, Array] | None,
        drop: Dropout,
    ) -> tuple[Array, Kv | None]:
        """Returns the layer's output, and its `self_kv` cache with the block written in.

        `source` has the source's keys and values, and the offsets that hide its padding. Without a
        sublayer for them, they are attended to together with the layer's own.
        """
        live, norms = view.span.live, self.norms

        def added(name: str, result: Array) -> Array:
            return x + drop(norms[f"after_{name}"](_zero_past(result, live)))

        y = norms["before_attention"](x)
        kv = self.attention.keys_and_values(y, live, view)
        if self_kv is not None and self_kv[0].size:
            pairs = zip(self_kv, kv, strict=True)
            self_kv = kv = tuple(write_cache(*pair, view.span.first_slot) for pair in pairs)
        seen = [(kv, view.offsets)]
        if source is not None and self.cross is None:
            seen.append(source)
        x = added("attention", self.attention(self.attention.queries(y, live, view), seen, live))
        if source is not None and self.cross is not None:
            queries = self.cross.queries(norms["before_cross"](x), live)
            x = added("cross", self.cross(queries, [source], live))
        return added("mlp", self.mlp(norms["before_mlp"](x), live)), self_kv


class Stack(nnx.Module):
    def __init__(self, build: Builder, config: GemmaStackConfig, cross_width: int | None = None):
        self.config, self.recomputed = config, build.recompute
        self.layers = nnx.List(
            [Layer(build / "layers" / i, config, cross_width) for i in range(config.depth)]
        )
        self.norm = Norm(build / "norm", config.layer.width, config.layer.epsilon)

    def __call__(
        self, x: Array, span: Span, cache: Cache | None, drop: Dropout
    ) -> tuple[list[Array], tuple[Any, ...]]:
        """Returns `x` and each layer's output, and each layer's cache. An encoder has no cache."""
        length, dim, is_decoder = x.shape[1], self.config.layer.head_dim, cache is not None
        cache_slots = 0 if cache is None else cache.self_kv[0][0].shape[2]
        slots = cache_slots or length  # With no slots, a block attends to its own positions.
        views = {
            pattern: View.of(pattern, span, length, slots, dim, causal=is_decoder)
            for pattern in dict.fromkeys(self.config.patterns)
        }

        def run(layer: Layer, *arguments: Any) -> tuple[Array, Any]:
            return layer(*arguments, drop)  # type: ignore[call-arg]

        outputs, kvs = [drop(x)], []
        for index, (layer, pattern) in enumerate(
            zip(self.layers, self.config.patterns, strict=True)
        ):
            self_kv = source = None
            if cache is not None:
                self_kv, kv = cache.self_kv[index], cache.source.kvs[index]
                source = kv, _source_offsets(cache.source.lengths, length, kv[0].shape[2])
            function = jax.checkpoint(run) if self.recomputed else run
            y, self_kv = function(layer, outputs[-1], views[pattern], self_kv, source)
            outputs.append(y)
            kvs.append(self_kv)
        return outputs, tuple(kvs)


class T5Gemma(Network):
    config: "GemmaConfig"

    def __init__(self, build: Builder, config: "GemmaConfig"):
        super().__init__(build, config)
        cross_width = None if config.merged_attention else config.encoder.layer.width
        self.encoder = Stack(build / "encoder", config.encoder)
        self.decoder = Stack(build / "decoder", config.decoder, cross_width)
        image_end = "image_end", (config.width,), ("embed",)
        self.image_end = (
            None if config.image_end_token is None else build.param(*image_end, "zeros")
        )

    @jax.named_scope("encode")
    def encode(self, source: Source, drop: Dropout = no_dropout) -> Array:
        x = self._embedded(self.source_embedding or self.embedding, source.ids, source.lengths)
        outputs, _ = self.encoder(x, Span.leading(source.lengths), None, drop)
        return self.encoder.norm(outputs[-1])

    def new_cache(self, memory: Array, source_lengths: Array, slots: int) -> Cache:
        layers, stack = self.decoder.layers, self.config.decoder
        shape = len(memory), stack.kv_heads, slots, stack.layer.head_dim
        self_kv = XlaKernels().empty_kv(stack.depth, shape, layers[0].attention.kv_dtype)
        readers = [layer.cross or layer.attention for layer in layers]
        kvs = tuple(reader.keys_and_values(memory, source_lengths) for reader in readers)
        return Cache(self_kv, Context(kvs, source_lengths))

    def decode(
        self, cache: Cache, tokens: Array, span: Span, drop: Dropout = no_dropout
    ) -> tuple[DecoderOutput, Cache]:
        x = self._embedded(self.embedding, tokens, span.live)
        outputs, self_kv = self.decoder(x, span, cache, drop)
        last = self.decoder.norm(outputs[-1])
        states = self.states_for_drafters(outputs[len(outputs) // 2], last, span.live)
        return DecoderOutput(self.logits(last, span.live), states, last), Cache(
            self_kv, cache.source
        )

    def keep_path(self, cache: Cache, start: Array, path: Array) -> Cache:
        return Cache(
            tuple(XlaKernels().keep_path(kv, start, path) for kv in cache.self_kv), cache.source
        )

    def logits(self, head_input: Array, live: Array) -> Array:
        return _capped(_zero_past(super().logits(head_input, live), live), self.config.logit_cap)

    def _embedded(self, table: Linear, ids: Array, live: Array) -> Array:
        rows = table.rows(ids, live)
        rows *= rows.shape[-1] ** 0.5
        if self.image_end is None:
            return rows
        return jnp.where(ids[..., None] == self.config.image_end_token, self.image_end[...], rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaConfig(ModelConfig):
    network: ClassVar = T5Gemma

    encoder: GemmaStackConfig
    decoder: GemmaStackConfig
    logit_cap: float | None
    merged_attention: bool  # Whether one sublayer attends to both the output and the source.
    image_end_token: int | None  # This token has an embedding outside the table.
