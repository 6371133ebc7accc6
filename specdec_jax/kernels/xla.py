"""The kernels in plain JAX: for TPU and GPU, for training, and for CPUs with no compiler."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from specdec_jax.kernels.products import linear, multiply
from specdec_jax.kernels.protocol import Matrix, Span
from specdec_jax.sharding import Axes


def unit_rms(x: Array, epsilon: float = 1e-6) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def _by_distance(bias: Array, start: Array, length: int, slots: int) -> Array:
    """`[B, H, T, S]`: the bias for each query and slot.

    Gathers are slow on a TPU, so it looks up one value for each diagonal. Reading T copies of
    those in rows that are one shorter shifts each row by one place.
    """
    reach, count = bias.shape[1] // 2, length + slots
    distance = start[:, None] + length - 1 - jnp.arange(count)
    diagonals = bias[:, reach + distance.clip(-reach, reach)].swapaxes(0, 1)
    skewed = jnp.tile(diagonals, length)[:, :, length - 1 : -1]
    return skewed.reshape(len(start), len(bias), length, count - 1)[..., :slots]


@dataclasses.dataclass(frozen=True)
class XlaKernels:
    widened: str = "float32"  # the type in which int8 weights are multiplied

    @property
    def name(self) -> str:
        return f"XLA on {jax.default_backend().upper()}"

    def lay_out(self, weights: Matrix, axes: Axes) -> tuple[Matrix, Axes]:
        return weights, axes

    def rows(self, weights: Array, ids: Array) -> Array:
        return weights.at[ids].get(mode="clip").astype(jnp.float32)

    def linear(self, x: Array, weights: Array, columns: int, live: Array) -> Array:
        return linear(x, weights.astype(self.kv_dtype(weights.dtype)))[..., :columns]

    def normalize(self, x: Array, weight: Array, bias: Array | None, epsilon: float) -> Array:
        if bias is None:
            return unit_rms(x, epsilon) * weight
        return unit_rms(x - x.mean(axis=-1, keepdims=True), epsilon) * weight + bias

    def kv_dtype(self, weights: DTypeLike) -> DTypeLike:
        return self.widened if weights == jnp.int8 else weights

    def write(self, kv: Array, entries: Array, start: Array) -> Array:
        # This is a one-hot product, because a TPU would update one row's slice after another.
        positions = start[:, None] + jnp.arange(entries.shape[1])
        hits = positions[:, :, None] == jnp.arange(kv.shape[3])
        spread = multiply("bts,bthed->bhesd", hits, entries.astype(kv.dtype))
        return jnp.where(hits.any(1)[:, None, None, :, None], spread.astype(kv.dtype), kv)

    def reorder(self, kv: Array, rows: Array, filled: Array) -> Array:
        return kv[rows]

    def attend(
        self, queries: Array, kv: Array, filled: Array, span: Span, causal: bool, bias: Array | None
    ) -> Array:
        slots = jnp.arange(kv.shape[3])
        distance = (span.start[:, None] + jnp.arange(queries.shape[1]))[:, :, None] - slots
        scores = multiply("bthd,bhsd->bhts", queries, kv[:, :, 0])
        if bias is not None:
            scores += _by_distance(bias, span.start, *scores.shape[2:])
        visible = slots < filled[:, None, None]
        if causal:
            visible &= distance >= 0
        scores = jnp.where(visible[:, None], scores, jnp.finfo(scores.dtype).min)
        return multiply("bhts,bhsd->bthd", jax.nn.softmax(scores), kv[:, :, 1])

    def argmax(self, scores: Array) -> Array:
        return jnp.argmax(scores, axis=-1).astype(jnp.int32)
