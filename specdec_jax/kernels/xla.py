"""The kernels in plain JAX: for TPU and GPU, for training, and for CPUs with no compiler."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from specdec_jax.kernels import ranking
from specdec_jax.kernels.limits import Limits
from specdec_jax.kernels.products import in_integers, linear
from specdec_jax.kernels.protocol import Dense, Matrix, Normalization, Span
from specdec_jax.kernels.xla_attention import (
    CHUNK_SLOTS,
    FEW_PRODUCTS,
    HIDDEN,
    VERY_FEW_PRODUCTS,
    CacheWrite,
    mixed,
    self_offsets,
    written,
)
from specdec_jax.sharding import Axes

Kv = tuple[Array, ...]  # keys and values, each [B, H, S, D]; one array would be copied to split it


def unit_rms(x: Array, epsilon: float = 1e-6) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


@dataclasses.dataclass(frozen=True)
class XlaKernels:
    beside_int8: str = "float32"  # the type of keys and values, where the weights are int8
    # Without bfloat16 arithmetic, XLA would convert each matrix to float32 again in every step.
    has_bfloat16: bool = True
    few_products: int = FEW_PRODUCTS  # xla_attention.py explains this limit.
    cache_write: CacheWrite = None

    @property
    def name(self) -> str:
        return f"XLA on {jax.default_backend().upper()}"

    def lay_out(self, weights: Matrix, axes: Axes) -> tuple[Matrix, Axes]:
        if weights.dtype == jnp.bfloat16 and not self.has_bfloat16:
            weights = weights.astype(jnp.float32)
        return weights, axes

    def rows(self, table: Dense, ids: Array, live: Array) -> Array:
        return table.weights.at[ids].get(mode="clip").astype(jnp.float32)

    def linear(
        self, x: Array, dense: Dense, live: Array, relu: bool = False, onto: Array | None = None
    ) -> Array:
        product = in_integers if dense.weights.dtype == jnp.int8 else linear
        y = product(x, dense.weights)[..., : dense.shape[0]]
        y = y if dense.scale is None else y * dense.scale
        y = y if dense.bias is None else y + dense.bias
        y = jax.nn.relu(y) if relu else y
        return y if onto is None else onto + y

    def normalize(
        self, x: Array, weight: Array, bias: Array | None, epsilon: float, live: Array
    ) -> Array:
        if bias is None:
            return unit_rms(x, epsilon) * weight
        return unit_rms(x - x.mean(axis=-1, keepdims=True), epsilon) * weight + bias

    def screen(self, head: Dense) -> None:
        return None

    def top_tokens(
        self,
        x: Array,
        head: Dense,
        screen: None,
        limits: Limits,
        live: Array,
        count: int,
        normalize: Normalization,
    ) -> tuple[Array, Array]:
        return ranking.top_tokens(self.linear(x, head, live), limits, count, normalize)

    def log_probabilities(self, x: Array, head: Dense, tokens: Array, live: Array) -> Array:
        return ranking.log_probabilities(self.linear(x, head, live), tokens)

    def argmax(self, scores: Array) -> Array:
        return jnp.argmax(scores, axis=-1).astype(jnp.int32)

    def kv_dtype(self, weights: DTypeLike) -> DTypeLike:
        if not self.has_bfloat16:
            return jnp.float32
        return jnp.dtype(self.beside_int8) if weights == jnp.int8 else weights

    def keep(self, entries: Array, live: Array, slots: int, dtype: DTypeLike) -> Kv:
        entries, spare = entries.astype(dtype).swapaxes(1, 2), slots - entries.shape[1]
        return tuple(
            jnp.pad(entries[:, :, :, i], ((0, 0), (0, 0), (0, spare), (0, 0))) for i in (0, 1)
        )

    def empty(
        self, count: int, shape: tuple[int, int, int, int], dtype: DTypeLike
    ) -> tuple[Kv, ...]:
        return ((jnp.zeros(shape, dtype),) * 2,) * count

    def attend_self(
        self, qkv: Array, kv: Kv, span: Span, causal: bool, bias: Array | None, scale: float
    ) -> tuple[Array, Kv]:
        length = qkv.shape[1]
        seen = self.keep(qkv[:, :, :, 1:], span.live, length, kv[0].dtype)
        filled = None
        if kv[0].size:
            pairs = zip(kv, seen, strict=True)
            seen = kv = tuple(written(*pair, span.first_slot, self.cache_write) for pair in pairs)
            filled = jnp.where(span.live > 0, span.first_slot + span.live, 0).max()
        offsets = self_offsets(span, length, seen[0].shape[2], causal, bias)
        # An encoder runs only once for a source, so saving its launches is worth no compile time.
        is_encoder = not kv[0].size and span.depths is None
        few_products = VERY_FEW_PRODUCTS if is_encoder else self.few_products
        return mixed(qkv[:, :, :, 0] * scale, seen[0], seen[1], offsets, filled, few_products), kv

    def attend(self, queries: Array, kv: Kv, filled: Array, live: Array, scale: float) -> Array:
        slots = kv[0].shape[2]
        offsets = jnp.where(jnp.arange(slots) < filled[:, None, None, None], 0.0, HIDDEN)
        # Only sentences share a batch with longer ones. A longer source fills half of its slots.
        longest = jnp.where(live > 0, filled, 0).max() if slots <= 2 * CHUNK_SLOTS else None
        return mixed(queries * scale, kv[0], kv[1], offsets, longest, self.few_products)

    def follow(self, kv: Kv, start: Array, path: Array) -> Kv:
        slots = (start[:, None] + path)[:, None, :, None]
        paths = (jnp.take_along_axis(cached, slots, 2, mode="clip") for cached in kv)
        pairs = zip(kv, paths, strict=True)
        return tuple(written(*pair, start, self.cache_write) for pair in pairs)

    def take(self, kv: Kv, other: Kv, rows: Array, places: Array, filled: Array) -> Kv:
        if not other[0].size:
            return kv
        corner = places, slice(None), slice(other[0].shape[2])
        pairs = zip(kv, other, strict=True)
        return tuple(own.at[corner].set(new[rows], unique_indices=True) for own, new in pairs)
