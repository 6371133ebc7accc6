"""Attention and the cache write in plain JAX, each in the form that suits the platform."""

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.kernels.products import multiply
from specdec_jax.kernels.protocol import Span

HIDDEN = -1e30  # added to the score of a key that a query must not see
_FEW_PRODUCTS = 2**24  # multiplications that take a GPU about as long as a launch


def written(cached: Array, block: Array, start: Array) -> Array:
    """`cached[B, H, S, D]` with `block[B, H, T, D]` at `start[B]` onward."""
    places = start[:, None] + jnp.arange(block.shape[2])
    return jax.lax.platform_dependent(cached, block, places, tpu=_by_product, default=_in_place)


def mixed(queries: Array, keys: Array, values: Array, offsets: Array) -> Array:
    """Attention of `queries[B, T, H, D]`, with `offsets[B, H, T, S]` added to the scores."""
    small = keys.size * queries.shape[1] <= _FEW_PRODUCTS
    on_gpu = _mixed_by_sums if small else _mixed_by_products
    arguments = queries, keys, values, offsets
    return jax.lax.platform_dependent(*arguments, cuda=on_gpu, default=_mixed_by_products)


def self_offsets(span: Span, length: int, size: int, causal: bool, bias: Array | None) -> Array:
    """The mask and the bias of a block that attends over a cache of that size."""
    slots, queries = jnp.arange(size), span.positions(length)[:, :, None]
    visible = slots < (span.first_slot + span.live)[:, None, None]
    if span.depths is None or span.sees is None:
        visible &= slots <= queries if causal else True
        biases = 0.0 if bias is None else _by_distance(bias, span.start, length, size)
    else:
        node = slots - span.start[:, None]  # It is negative before the tree.
        inside = node.clip(0, span.depths.shape[1] - 1)
        visible &= (node < 0)[:, None] | jnp.take_along_axis(
            span.sees, inside[:, None], 2, mode="clip"
        )
        depth = jnp.take_along_axis(span.depths, inside, 1, mode="clip")
        distance = queries - jnp.where(node < 0, slots, span.start[:, None] + depth)[:, None]
        biases = 0.0 if bias is None else _looked_up(bias, distance)
    offsets = jnp.where(visible[:, None], biases, HIDDEN)
    # The barrier stops the compiler from working these out again in each layer.
    return offsets if bias is None and span.sees is None else jax.lax.optimization_barrier(offsets)


def _looked_up(bias: Array, distance: Array) -> Array:
    """The bias for `distance[B, ...]`, as `[B, H, ...]`."""
    reach = bias.shape[1] // 2
    return bias[:, reach + distance.clip(-reach, reach)].swapaxes(0, 1)


def _by_distance(bias: Array, start: Array, length: int, slots: int) -> Array:
    """`[B, H, T, S]`: the bias for each query and slot.

    Gathers are slow on a TPU, so it looks up one value for each diagonal. Reading T copies of
    those in rows that are one shorter shifts each row by one place.
    """
    count = length + slots
    diagonals = _looked_up(bias, start[:, None] + length - 1 - jnp.arange(count))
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
