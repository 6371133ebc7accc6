"""An encoder's and a decoder's layers, and the pass through a stack of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array

from specdec_jax.models.builder import Builder
from specdec_jax.models.config import LayerConfig
from specdec_jax.models.sublayers import (
    Context,
    CrossAttention,
    Mlp,
    Norm,
    SelfAttention,
    View,
    all_live,
)

# This is applied to each sublayer's result. Only training passes one that drops anything.
Dropout = Callable[[Array], Array]
# A sublayer takes its input, and any residual to add its result to. It returns that sum, and its
# new KV cache if it has one.
Sublayer = Callable[[Array, Array | None], tuple[Array, Any]]


def no_dropout(x: Array) -> Array:
    """The `Dropout` that drops nothing."""
    return x


class Layer(nnx.Module):
    """The self-attention and the MLP that encoder and decoder layers both have."""

    def __init__(self, build: Builder, config: LayerConfig):
        self.norm_first, self.recomputed = config.norm_first, build.recompute
        self.attention = SelfAttention(build / "attention", config)
        self.attention_norm = Norm(build / "attention_norm", config)
        self.mlp = Mlp(build / "mlp", config)
        self.mlp_norm = Norm(build / "mlp_norm", config)

    def run(self, *arguments: Any, drop: Dropout = no_dropout) -> Any:
        """Calls the layer. A stack's layers have one shape, so `jax.jit` traces only the first."""

        def dropping(layer: Any, *arguments: Any) -> Any:
            return layer(*arguments, drop)

        function = _called if drop is no_dropout else dropping
        if self.recomputed:
            return jax.checkpoint(function)(self, *arguments)
        return function(self, *arguments)

    def _residual(
        self, x: Array, norm: Norm, live: Array, drop: Dropout, sublayer: Sublayer
    ) -> tuple[Array, Any]:
        """Runs a sublayer with its norm and its residual connection."""
        inputs = norm(x, live) if self.norm_first else x
        if drop is no_dropout:  # The kernels can then add the residual as they multiply.
            y, kv = sublayer(inputs, x)
        else:
            y, kv = sublayer(inputs, None)
            y = x + drop(y)
        return (y if self.norm_first else norm(y, live)), kv

    def _attend_self(self, x: Array, kv: Any, view: View, drop: Dropout) -> tuple[Array, Any]:
        def attend(x: Array, onto: Array | None) -> tuple[Array, Any]:
            return self.attention(x, onto, kv, view)

        return self._residual(x, self.attention_norm, view.span.live, drop, attend)

    def _feed_forward(self, x: Array, live: Array, drop: Dropout) -> Array:
        def mlp(x: Array, onto: Array | None) -> tuple[Array, None]:
            return self.mlp(x, live, onto), None

        return self._residual(x, self.mlp_norm, live, drop, mlp)[0]


class EncoderLayer(Layer):
    def __call__(self, x: Array, view: View, drop: Dropout) -> Array:
        x, _ = self._attend_self(x, None, view, drop)
        return self._feed_forward(x, view.span.live, drop)


class DecoderLayer(Layer):
    def __init__(self, build: Builder, config: LayerConfig, borrows: bool = False):
        super().__init__(build, config)
        self.cross = CrossAttention(build / "cross", config, borrows)
        self.cross_norm = Norm(build / "cross_norm", config)

    def __call__(
        self, x: Array, view: View, self_kv: Any, source: Any, lengths: Array, drop: Dropout
    ) -> tuple[Array, Any]:
        """Returns the layer's output, and its `self_kv` KV cache with the block written in.

        `source` holds the sources' keys and values, and `lengths[B]` their lengths.
        """
        y, kv = self._attend_self(x, self_kv, view, drop)
        y = y.reshape(len(lengths), -1, x.shape[2])  # This puts each source's blocks end to end.
        live = view.span.live if len(x) == len(y) else all_live(y)

        def attend(x: Array, onto: Array | None) -> tuple[Array, None]:
            return self.cross(x, onto, source, lengths, live), None

        y = self._residual(y, self.cross_norm, live, drop, attend)[0]
        return self._feed_forward(y, live, drop).reshape(x.shape), kv


@jax.jit
def _called(layer: Any, *arguments: Any) -> Any:
    return layer(*arguments, no_dropout)


def run_decoder(
    layers: Iterable[DecoderLayer],
    x: Array,
    views: View | Sequence[View],
    cache: Sequence[Any] | None,
    source: Context,
    drop: Dropout = no_dropout,
) -> tuple[list[Array], tuple[Any, ...]]:
    """Runs a block through a decoder's layers.

    Args:
        layers: The layers, in order.
        x: `[B * A, T, width]`, with A blocks for each of B sources. Only drafters have more than
            one.
        views: One view for all the layers, or one for each.
        cache: Each layer's KV cache. With None, a block attends only to itself and its source.
        source: The sources' keys and values for each layer.
        drop: The dropout to apply.

    Returns:
        A list of `x` and each layer's output, and each layer's cache with the block written in.
    """
    outputs, kvs = [x], []
    for index, (layer, cross) in enumerate(zip(layers, source.kvs, strict=True)):
        self_kv = cache[index] if cache else None
        view = views if isinstance(views, View) else views[index]
        y, kv = layer.run(outputs[-1], view, self_kv, cross, source.lengths, drop=drop)
        outputs.append(y)
        kvs.append(kv)
    return outputs, tuple(kvs)
