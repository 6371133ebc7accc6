"""The kernels in plain JAX: for TPU and GPU, for training, and for CPUs with no compiler."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from specdec_jax.kernels.gradients import with_gradients
from specdec_jax.kernels.protocol import Matrix
from specdec_jax.sharding import Axes


def unit_rms(x: Array, epsilon: float = 1e-6) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def _contract(spec: str, x: Array, stored: Array) -> Array:
    """Multiplies in the stored operand's type, and sums in float32.

    Accelerators round float32 operands to fewer bits unless asked for the highest precision.
    """
    precision = "highest" if stored.dtype == jnp.float32 else None

    def product(dtype: DTypeLike, x: Array, stored: Array) -> Array:
        operands = x.astype(dtype), stored.astype(dtype)
        return jnp.einsum(spec, *operands, precision=precision, preferred_element_type="float32")

    if stored.dtype == jnp.float32:
        return product(jnp.float32, x, stored)
    widened, plain = (functools.partial(product, dtype) for dtype in (jnp.float32, stored.dtype))
    # A CPU has no batched bfloat16 product.
    return jax.lax.platform_dependent(x, stored, cpu=widened, default=plain)


_linear = with_gradients(lambda x, weights: _contract("bti,oi->bto", x, weights))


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
        return _linear(x, weights.astype(self.table_dtype(weights.dtype)))[..., :columns]

    def normalize(self, x: Array, weight: Array, bias: Array | None, epsilon: float) -> Array:
        if bias is None:
            return unit_rms(x, epsilon) * weight
        return unit_rms(x - x.mean(axis=-1, keepdims=True), epsilon) * weight + bias

    def table_dtype(self, weights: DTypeLike) -> DTypeLike:
        return self.widened if weights == jnp.int8 else weights

    def write(self, table: Array, entries: Array, start: Array) -> Array:
        # A one-hot product, since an update slice for each row is a serial loop on TPU.
        positions = start[:, None] + jnp.arange(entries.shape[1])
        hits = positions[:, :, None] == jnp.arange(table.shape[3])
        spread = _contract("bts,bthed->bhesd", hits, entries.astype(table.dtype))
        return jnp.where(hits.any(1)[:, None, None, :, None], spread.astype(table.dtype), table)

    def reorder(self, table: Array, rows: Array, filled: Array) -> Array:
        return table[rows]

    def attend(
        self,
        queries: Array,
        table: Array,
        *,
        filled: Array,
        start: Array,
        live: Array,
        causal: bool,
        bias: Array | None,
    ) -> Array:
        slots = jnp.arange(table.shape[3])
        distance = (start[:, None] + jnp.arange(queries.shape[1]))[:, :, None] - slots
        scores = _contract("bthd,bhsd->bhts", queries, table[:, :, 0])
        if bias is not None:
            scores += _by_distance(bias, start, *scores.shape[2:])
        visible = slots < filled[:, None, None]
        if causal:
            visible &= distance >= 0
        scores = jnp.where(visible[:, None], scores, jnp.finfo(scores.dtype).min)
        return _contract("bhts,bhsd->bthd", jax.nn.softmax(scores), table[:, :, 1])

    def argmax(self, scores: Array) -> Array:
        return jnp.argmax(scores, axis=-1).astype(jnp.int32)
