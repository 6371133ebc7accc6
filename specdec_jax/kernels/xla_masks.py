"""What XLA's attention adds to its scores: the mask, and T5's bias by distance."""

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.kernels.protocol import Span

MASKED = -1e30  # This is added to the score of a key that a query must not see.
# In a sliding window, a query sees this many positions before it, and this many after it.
Window = tuple[int, int]


def source_offsets(lengths: Array, slots: int) -> Array:
    """Returns the offsets `[B, 1, 1, S]` that hide the slots past each source's length."""
    return jnp.where(jnp.arange(slots) < lengths[:, None, None, None], 0.0, MASKED)


def self_offsets(
    span: Span,
    length: int,
    size: int,
    causal: bool,
    bias: Array | None,
    window: Window | None = None,
) -> Array:
    """Returns what to add to a block's attention scores over `size` slots: the mask and bias.

    The result broadcasts to `[B, H, T, S]`.
    """
    slots, queries = jnp.arange(size), span.positions(length)[:, :, None]
    visible = slots < (span.first_slot + span.live)[:, None, None]
    if span.depths is None or span.sees is None:
        if causal:
            visible &= slots <= queries
        distance = queries - slots
        biases = 0.0 if bias is None else _by_distance(bias, span.start, length, size)
    else:
        node = slots - span.start[:, None]  # It is negative before the tree.
        inside = node.clip(0, span.depths.shape[1] - 1)
        is_ancestor = jnp.take_along_axis(span.sees, inside[:, None], 2, mode="clip")
        visible &= (node < 0)[:, None] | is_ancestor
        depth = jnp.take_along_axis(span.depths, inside, 1, mode="clip")
        distance = queries - jnp.where(node < 0, slots, span.start[:, None] + depth)[:, None]
        biases = 0.0 if bias is None else _looked_up(bias, distance)
    if window is not None:
        visible &= (distance <= window[0]) & (-distance <= window[1])
    offsets = jnp.where(visible[:, None], biases, MASKED)
    # The barrier stops the compiler from working these out again in each layer.
    return offsets if bias is None and span.sees is None else jax.lax.optimization_barrier(offsets)


def _looked_up(bias: Array, distance: Array) -> Array:
    """Returns the bias `[B, H, ...]` for each `distance[B, ...]`."""
    reach = bias.shape[1] // 2
    return bias[:, reach + distance.clip(-reach, reach)].swapaxes(0, 1)


def _by_distance(bias: Array, start: Array, length: int, slots: int) -> Array:
    """Returns the bias `[B, H, T, S]` for each query of a chain and each slot.

    Gathers are slow on a TPU, so it looks up one value for each diagonal. It then tiles those T
    times and reshapes them into rows that are one shorter, which shifts each row by one position.
    """
    count = length + slots
    diagonals = _looked_up(bias, start[:, None] + length - 1 - jnp.arange(count))
    skewed = jnp.tile(diagonals, length)[:, :, length - 1 : -1]
    return skewed.reshape(len(start), len(bias), length, count - 1)[..., :slots]
