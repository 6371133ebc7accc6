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

# Applied to what each sublayer adds. Only training passes one that drops anything.
Dropout = Callable[[Array], Array]
# Takes its input and what to add its result to. Gives that sum, and its new cache if it has one.
Sublayer = Callable[[Array, Array | None], tuple[Array, Any]]


def keep_all(x: Array) -> Array:
    return x


class Layer(nnx.Module):
    def __init__(self, build: Builder, config: LayerConfig):
        self.norm_first, self.recomputed = config.norm_first, build.recompute
        self.attention = SelfAttention(build / "attention", config)
        self.attention_norm = Norm(build / "attention_norm", config)
        self.mlp = Mlp(build / "mlp", config)
        self.mlp_norm = Norm(build / "mlp_norm", config)

    def run(self, *arguments: Any, drop: Dropout = keep_all) -> Any:
        """Calls it. A stack's layers have one shape, so `jax.jit` traces only the first of them."""

        def dropping(layer: Any, *arguments: Any) -> Any:
            return layer(*arguments, drop)

        function = _called if drop is keep_all else dropping
        return (jax.checkpoint(function) if self.recomputed else function)(self, *arguments)

    def _residual(
        self, x: Array, norm: Norm, live: Array, drop: Dropout, sublayer: Sublayer
    ) -> tuple[Array, Any]:
        y, kv = sublayer(norm(x, live) if self.norm_first else x, x if drop is keep_all else None)
        y = y if drop is keep_all else x + drop(y)
        return y if self.norm_first else norm(y, live), kv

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
        return self._feed_forward(self._attend_self(x, None, view, drop)[0], view.span.live, drop)


class DecoderLayer(Layer):
    def __init__(self, build: Builder, config: LayerConfig, borrows: bool = False):
        super().__init__(build, config)
        self.cross = CrossAttention(build / "cross", config, borrows)
        self.cross_norm = Norm(build / "cross_norm", config)

    def __call__(
        self, x: Array, view: View, own: Any, source: Any, lengths: Array, drop: Dropout
    ) -> tuple[Array, Any]:
        y, kv = self._attend_self(x, own, view, drop)
        y = y.reshape(len(lengths), -1, x.shape[2])  # each source's blocks, one after another
        live = view.span.live if len(x) == len(y) else all_live(y)

        def attend(x: Array, onto: Array | None) -> tuple[Array, None]:
            return self.cross(x, onto, source, lengths, live), None

        y = self._residual(y, self.cross_norm, live, drop, attend)[0]
        return self._feed_forward(y, live, drop).reshape(x.shape), kv


@jax.jit
def _called(layer: Any, *arguments: Any) -> Any:
    return layer(*arguments, keep_all)


def run_decoder(
    layers: Iterable[DecoderLayer],
    x: Array,
    views: View | Sequence[View],
    cache: Sequence[Any] | None,
    source: Context,
    drop: Dropout = keep_all,
) -> tuple[list[Array], tuple[Any, ...]]:
    """Gives `x` and then each layer's output, and each layer's cache with the block written in.

    `x[B * A, T, width]` has A blocks for each of the B sources; only drafters have more than one.
    A block attends to its source, and to its own row of the cache or, with no cache, to itself.
    `views` is one for all the layers, or one for each.
    """
    outputs, kvs = [x], []
    for index, (layer, cross) in enumerate(zip(layers, source.kvs, strict=True)):
        own = cache[index] if cache else None
        view = views if isinstance(views, View) else views[index]
        y, kv = layer.run(outputs[-1], view, own, cross, source.lengths, drop=drop)
        outputs.append(y)
        kvs.append(kv)
    return outputs, tuple(kvs)
