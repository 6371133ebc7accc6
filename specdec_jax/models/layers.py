"""Transformer layers, shared by the verifier and the trained drafters.

Activations are float32 `[B, T, width]`. kernels/protocol.py explains `kv` and `live`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from specdec_jax.kernels.protocol import Kernels, Span
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import ACTIVATIONS, LayerConfig
from specdec_jax.sharding import Axes

# Applied to what each sublayer adds. Only training passes one that drops anything.
Dropout = Callable[[Array], Array]


def keep_all(x: Array) -> Array:
    return x


class Linear(nnx.Module):
    def __init__(self, build: Builder, shape: tuple[int, int], axes: Axes, bias: bool = False):
        """`shape` and `axes` are `[out, in]`."""
        self.kernels = build.kernels
        self.columns = shape[0]
        self.weight, self.scale = build.matrix("weight", shape, axes)
        self.bias = build.param("bias", shape[:1], axes[:1], "zeros") if bias else None

    def __call__(self, x: Array, live: Array) -> Array:
        y = self.kernels.linear(x, self.weight[...], self.columns, live)
        if self.scale is not None:
            y *= self.scale[...]
        return y if self.bias is None else y + self.bias[...]

    def rows(self, ids: Array) -> Array:
        """Uses the weights as an embedding table."""
        rows = self.kernels.rows(self.weight[...], ids)
        if self.scale is None:
            return rows
        return rows * self.scale[...].take(ids, mode="clip")[..., None]


class Norm(nnx.Module):
    def __init__(self, build: Builder, config: LayerConfig):
        self.kernels = build.kernels
        self.epsilon = config.epsilon
        shape, axes = (config.width,), ("embed",)
        self.weight = build.param("weight", shape, axes, "ones")
        self.bias = None if config.rms_norm else build.param("bias", shape, axes, "zeros")

    def __call__(self, x: Array) -> Array:
        bias = None if self.bias is None else self.bias[...]
        return self.kernels.normalize(x, self.weight[...], bias, self.epsilon)


class Mlp(nnx.Module):
    def __init__(self, build: Builder, config: LayerConfig):
        self.activation = config.activation
        shape, axes = (config.mlp_dim, config.width), ("mlp", "embed")
        self.up = Linear(build / "up", shape, axes, config.biases)
        self.gate = Linear(build / "gate", shape, axes, config.biases) if config.gated else None
        self.down = Linear(build / "down", shape[::-1], axes[::-1], config.biases)

    def __call__(self, x: Array, live: Array) -> Array:
        activation, up = ACTIVATIONS[self.activation], self.up(x, live)
        hidden = activation(up) if self.gate is None else activation(self.gate(x, live)) * up
        return self.down(hidden, live)


class _Attention(nnx.Module):
    """Fused projections are ordered `[heads, parts, head_dim]`, so that they shard by head."""

    def __init__(self, build: Builder, config: LayerConfig):
        self.kernels: Kernels = build.kernels
        self.config = config
        shape = (config.width, config.heads * config.head_dim)
        self.out = Linear(build / "out", shape, ("embed", "heads"), config.biases)

    def _projection(self, build: Builder, parts: int) -> Linear:
        c = self.config
        return Linear(build, (c.heads * parts * c.head_dim, c.width), ("heads", "embed"), c.biases)

    def _split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.config.heads, -1, self.config.head_dim)

    def _as_kv(self, entries: Array) -> Array:
        return self.kernels.keep(entries, self.out.weight.dtype)

    def _attend(
        self, q: Array, kv: Array, filled: Array, span: Span, causal: bool, bias: Array | None
    ) -> Array:
        if self.config.scale_queries:
            q *= self.config.head_dim**-0.5
        mixed = self.kernels.attend(q, kv, filled, span, causal, bias)
        return self.out(mixed.reshape(*q.shape[:2], -1), span.live)


class SelfAttention(_Attention):
    def __init__(self, build: Builder, config: LayerConfig):
        super().__init__(build, config)
        self.qkv = self._projection(build / "qkv", 3)

    def empty_cache(self, batch: int, slots: int) -> Array:
        shape = (batch, slots, self.config.heads, 2, self.config.head_dim)
        return self._as_kv(jnp.zeros(shape, jnp.float32))

    def __call__(
        self, x: Array, span: Span, cache: Array | None, causal: bool, bias: Array | None
    ) -> tuple[Array, Array]:
        """Attends over the cache with the block written into it, or over the block alone."""
        qkv = self._split(self.qkv(x, span.live))
        q, entries = qkv[:, :, :, 0], qkv[:, :, :, 1:]
        if cache is None:
            kv = self._as_kv(entries)
        else:
            kv = self.kernels.write(cache, entries, span.start)
        return self._attend(q, kv, span.start + span.live, span, causal, bias), kv


class CrossAttention(_Attention):
    def __init__(self, build: Builder, config: LayerConfig):
        super().__init__(build, config)
        self.q = self._projection(build / "q", 1)
        self.kv = self._projection(build / "kv", 2)

    def keys_and_values(self, memory: Array, lengths: Array) -> Array:
        """The source's keys and values, to be computed once."""
        return self._as_kv(self._split(self.kv(memory, lengths)))

    def __call__(self, x: Array, span: Span, kv: Array, lengths: Array) -> Array:
        q = self._split(self.q(x, span.live))[:, :, :, 0]
        return self._attend(q, kv, lengths, span, False, None)


class EncoderLayer(nnx.Module):
    def __init__(self, build: Builder, config: LayerConfig):
        self.norm_first, self.recomputed = config.norm_first, build.recompute
        self.attention = SelfAttention(build / "attention", config)
        self.attention_norm = Norm(build / "attention_norm", config)
        self.mlp = Mlp(build / "mlp", config)
        self.mlp_norm = Norm(build / "mlp_norm", config)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(self, *arguments)`. Gradients may compute it again, and so keep less of it."""
        return (jax.checkpoint(function) if self.recomputed else function)(self, *arguments)

    def _residual(self, x: Array, norm: Norm, sublayer: Callable[[Array], Array]) -> Array:
        return x + sublayer(norm(x)) if self.norm_first else norm(x + sublayer(x))

    def attend_self(
        self,
        x: Array,
        span: Span,
        kv: Array | None,
        causal: bool,
        bias: Array | None,
        drop: Dropout,
    ) -> tuple[Array, Array]:
        norm = self.attention_norm
        y, kv = self.attention(norm(x) if self.norm_first else x, span, kv, causal, bias)
        return x + drop(y) if self.norm_first else norm(x + drop(y)), kv

    def feed_forward(self, x: Array, span: Span, drop: Dropout) -> Array:
        return self._residual(x, self.mlp_norm, lambda x: drop(self.mlp(x, span.live)))


class DecoderLayer(EncoderLayer):
    def __init__(self, build: Builder, config: LayerConfig):
        super().__init__(build, config)
        self.cross = CrossAttention(build / "cross", config)
        self.cross_norm = Norm(build / "cross_norm", config)

    def attend_source(
        self, x: Array, span: Span, kv: Array, lengths: Array, drop: Dropout
    ) -> Array:
        return self._residual(x, self.cross_norm, lambda x: drop(self.cross(x, span, kv, lengths)))


@flax.struct.dataclass
class Context:
    """A batch's sources, as a decoder's layers attend to them."""

    kvs: tuple[Array, ...]  # for each layer
    lengths: Array  # [B]

    @classmethod
    def of(cls, layers: Iterable[DecoderLayer], memory: Array, lengths: Array) -> "Context":
        return cls(tuple(layer.cross.keys_and_values(memory, lengths) for layer in layers), lengths)


def all_live(x: Array) -> Array:
    return jnp.full(len(x), x.shape[1], jnp.int32)


def run_decoder(
    layers: Iterable[DecoderLayer],
    x: Array,
    span: Span,
    cache: Sequence[Array] | None,
    source: Context,
    causal: bool = True,
    bias: Array | None = None,
    drop: Dropout = keep_all,
) -> tuple[list[Array], tuple[Array, ...]]:
    """Gives `x` and then each layer's output, and each layer's cache with the block written in.

    `x[B * A, T, width]` has A blocks for each of the B sources; only training has more than one.
    A block attends to its source, and to its own row of the cache or, with no cache, to itself.
    """
    outputs, kvs, batch = [x], [], len(source.lengths)
    together = x.reshape(batch, -1, x.shape[2])  # each source's blocks, one after another
    by_source = span if len(x) == batch else Span.leading(all_live(together))

    def through(layer: DecoderLayer, x: Array, own: Any, cross: Any) -> tuple[Array, Any]:
        y, kv = layer.attend_self(x, span, own, causal, bias, drop)
        y = layer.attend_source(y.reshape(together.shape), by_source, cross, source.lengths, drop)
        return layer.feed_forward(y, by_source, drop).reshape(x.shape), kv

    for index, (layer, cross) in enumerate(zip(layers, source.kvs, strict=True)):
        own = cache[index] if cache and jax.tree.leaves(cache[index])[0].size else None
        y, kv = layer.run(through, outputs[-1], own, cross)
        outputs.append(y)
        kvs.append(kv)
    return outputs, tuple(kvs)
