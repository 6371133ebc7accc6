"""The kernels in plain JAX: for TPU and GPU, for training, and for CPUs with no compiler."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from specdec_jax.kernels.products import in_integers, linear, multiply
from specdec_jax.kernels.protocol import Matrix, Span
from specdec_jax.sharding import Axes

KeysAndValues = tuple[Array, Array]  # each [B, H, S, D]; one array would be copied to split it
_FEW_PRODUCTS = 2**24  # multiplications that take a GPU about as long as a launch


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


def _in_place(cached: Array, block: Array, places: Array) -> Array:
    if places.size == 1:  # a scatter of one position would take a GPU more kernels
        return jax.lax.dynamic_update_slice_in_dim(
            cached, block, places[0, 0], 2, allow_negative_indices=False
        )

    def of_a_head(cached: Array, block: Array, places: Array) -> Array:
        return cached.at[places].set(
            block, mode="drop", unique_indices=True, wrap_negative_indices=False
        )

    return jax.vmap(jax.vmap(of_a_head, (0, 0, None)))(cached, block, places)


def _by_product(cached: Array, block: Array, places: Array) -> Array:
    """Rewrites the whole cache, because a TPU would scatter one row's entries after another's."""
    hits = places[:, :, None] == jnp.arange(cached.shape[2])
    spread = multiply("bts,bhtd->bhsd", hits, block)
    return jnp.where(hits.any(1)[:, None, :, None], spread.astype(cached.dtype), cached)


def _mixed_by_products(queries: Array, keys: Array, values: Array, offsets: Array) -> Array:
    weights = jax.nn.softmax(multiply("bthd,bhsd->bhts", queries, keys) + offsets)
    return multiply("bhts,bhsd->bthd", weights, values)


def _mixed_by_sums(queries: Array, keys: Array, values: Array, offsets: Array) -> Array:
    """The same. If it is small, a GPU takes two kernels this way, and five with products."""
    queries, keys, values = (
        a.astype(keys.dtype).astype("float32") for a in (queries, keys, values)
    )
    scores = (queries.swapaxes(1, 2)[:, :, :, None] * keys[:, :, None]).sum(-1)
    weights = jax.nn.softmax(scores + offsets)
    return (weights[..., None] * values[:, :, None]).sum(3).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class XlaKernels:
    beside_int8: str = "float32"  # the type of keys and values, where the weights are int8

    @property
    def name(self) -> str:
        return f"XLA on {jax.default_backend().upper()}"

    def lay_out(self, weights: Matrix, axes: Axes) -> tuple[Matrix, Axes]:
        return weights, axes

    def rows(self, weights: Array, ids: Array) -> Array:
        return weights.at[ids].get(mode="clip").astype(jnp.float32)

    def linear(self, x: Array, weights: Array, columns: int, live: Array) -> Array:
        return (in_integers if weights.dtype == jnp.int8 else linear)(x, weights)[..., :columns]

    def normalize(self, x: Array, weight: Array, bias: Array | None, epsilon: float) -> Array:
        if bias is None:
            return unit_rms(x, epsilon) * weight
        return unit_rms(x - x.mean(axis=-1, keepdims=True), epsilon) * weight + bias

    def kv_dtype(self, weights: DTypeLike) -> DTypeLike:
        return self.beside_int8 if weights == jnp.int8 else weights

    def keep(self, entries: Array, weights: DTypeLike) -> KeysAndValues:
        entries = entries.astype(self.kv_dtype(weights)).swapaxes(1, 2)
        return entries[:, :, :, 0], entries[:, :, :, 1]

    def write(self, kv: KeysAndValues, entries: Array, start: Array) -> KeysAndValues:
        places = start[:, None] + jnp.arange(entries.shape[1])
        write = functools.partial(jax.lax.platform_dependent, tpu=_by_product, default=_in_place)
        keys, values = map(write, kv, self.keep(entries, kv[0].dtype), (places, places))
        return keys, values

    def reorder(self, kv: KeysAndValues, rows: Array, filled: Array) -> KeysAndValues:
        return kv[0][rows], kv[1][rows]

    def attend(
        self,
        queries: Array,
        kv: KeysAndValues,
        filled: Array,
        span: Span,
        causal: bool,
        bias: Array | None,
    ) -> Array:
        (keys, values), length = kv, queries.shape[1]
        slots = jnp.arange(keys.shape[2])
        visible = slots < filled[:, None, None]
        if causal:
            visible &= slots <= (span.start[:, None] + jnp.arange(length))[:, :, None]
        offsets = 0.0 if bias is None else _by_distance(bias, span.start, length, len(slots))
        offsets = jnp.where(visible[:, None], offsets, -1e30)
        if bias is not None:  # or the compiler would work these out again in each layer
            offsets = jax.lax.optimization_barrier(offsets)
        on_gpu = _mixed_by_sums if keys.size * length <= _FEW_PRODUCTS else _mixed_by_products
        arguments = queries, keys, values, offsets
        return jax.lax.platform_dependent(*arguments, cuda=on_gpu, default=_mixed_by_products)

    def argmax(self, scores: Array) -> Array:
        return jnp.argmax(scores, axis=-1).astype(jnp.int32)
