"""Grouped-query attention, with rotary positions, sliding windows, soft caps and norms of heads.

Its projections run on the model's kernels, and the attention between them always in XLA.

Shapes: B sequences, T positions, H query heads, K key and value heads, D the width of a head.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.kernels.protocol import Span
from specdec_jax.models.builder import Builder
from specdec_jax.models.config import LayerConfig, Pattern
from specdec_jax.models.sublayers import Attention, Linear, Norm, View, zero_padding

Rotation = tuple[Array, Array]


def rotary_view(pattern: Pattern, span: Span, causal: bool, length: int, head_dim: int) -> View:
    """Returns the view of a block of `length` tokens, for the layers that have this pattern."""
    rates = 1 / pattern.rotary_base ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    rates = (rates / pattern.rotary_stretch).astype(np.float32)
    angles = span.positions(length)[:, :, None, None] * rates
    return View(span, causal, rotation=(jnp.cos(angles), jnp.sin(angles)), window=pattern.window)


def _rotated(heads: Array, rotation: Rotation | None) -> Array:
    if rotation is None:
        return heads
    (cosines, sines), (first, second) = rotation, jnp.split(heads, 2, axis=-1)
    halves = first * cosines - second * sines, second * cosines + first * sines
    return jnp.concatenate(halves, axis=-1)


class _GroupedAttention(Attention):
    """Queries, keys and values each have a projection, since their numbers of heads differ."""

    def __init__(self, build: Builder, config: LayerConfig, key_width: int | None = None):
        """`key_width` is the width of what keys and values are made from, if not the layer's."""
        super().__init__(build, config)
        assert config.grouped is not None
        self.grouped = grouped = config.grouped
        axes = "heads", "embed"
        query_shape = config.heads * config.head_dim, config.width
        key_shape = config.kv_heads * config.head_dim, key_width or config.width
        self.q = Linear(build / "q", query_shape, axes, grouped.biases)
        self.k = Linear(build / "k", key_shape, axes, grouped.biases)
        self.v = Linear(build / "v", key_shape, axes, grouped.biases)
        self.q_norm = Norm(build / "q_norm", config, of_a_head=True) if grouped.head_norms else None
        self.k_norm = Norm(build / "k_norm", config, of_a_head=True) if grouped.head_norms else None

    def keys_and_values(self, memory: Array, lengths: Array, slots: int) -> Any:
        """Returns the sources' keys and values, which every step then uses."""
        entries = self._entries(memory, lengths)
        return self.kv_kernels.store_kv(entries, lengths, slots, self.kv_dtype)

    def _queries(self, x: Array, live: Array, rotation: Rotation | None = None) -> Array:
        """Returns `[B, T, H, D]`, not yet scaled."""
        return _rotated(self._heads(self.q, self.q_norm, x, live), rotation)

    def _entries(self, x: Array, live: Array, rotation: Rotation | None = None) -> Array:
        """Returns the keys and values `[B, T, K, 2, D]`."""
        keys = _rotated(self._heads(self.k, self.k_norm, x, live), rotation)
        return jnp.stack([keys, self._heads(self.v, None, x, live)], axis=3)

    def _heads(self, projection: Linear, norm: Norm | None, x: Array, live: Array) -> Array:
        # XLA's attention reads the padding, and a NaN there would survive a weight of 0.
        projected = zero_padding(projection(x, live), live)
        heads = projected.reshape(*x.shape[:2], -1, self.config.head_dim)
        return norm(heads, live) if norm else heads


class GroupedSelfAttention(_GroupedAttention):
    def __call__(self, x: Array, onto: Array | None, kv: Any, view: View) -> tuple[Array, Any]:
        """Attends over `kv` with the block written in. If it is None, over the block alone."""
        live = view.span.live
        attended, kv = self.kernels.in_xla.attend_block(
            self._queries(x, live, view.rotation) * self.grouped.query_scale,
            self._entries(x, live, view.rotation),
            self.empty_kvs(1, len(x), 0)[0] if kv is None else kv,
            view.span,
            view.causal,
            window=view.window,
            cap=self.grouped.score_cap,
            source=view.source,
        )
        return self._joined(attended, live, onto), kv


class GroupedCrossAttention(_GroupedAttention):
    @property
    def source_projections(self) -> list[Linear]:
        return [self.k, self.v]

    def __call__(self, x: Array, onto: Array | None, kv: Any, filled: Array, live: Array) -> Array:
        scale, cap = self.grouped.query_scale, self.grouped.score_cap
        attended = self.kernels.in_xla.attend(self._queries(x, live), kv, filled, live, scale, cap)
        return self._joined(attended, live, onto)
