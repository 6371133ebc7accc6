"""A layer's product and its gradients, in the forms that XLA runs fastest on a CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

Product = Callable[[Array, Array], Array]  # x[B, T, in], weights[out, in] -> [B, T, out]


def with_gradients(product: Product) -> Product:
    """`product`, but under `jax.grad` all three products are in the weights' type."""
    differentiable = jax.custom_vjp(product)
    differentiable.defvjp(_forward, _backward)
    return differentiable


def _multiply(spec: str, left: Array, right: Array) -> Array:
    precision = "highest" if right.dtype == jnp.float32 else None
    left = left.astype(right.dtype)
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type="float32")


def _forward(x: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    return _multiply("bti,oi->bto", x, weights), (x, weights)


def _backward(inputs: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    x, weights = inputs
    slope = slope.astype(weights.dtype)
    change = jax.lax.platform_dependent(
        x, slope, cpu=_outer_on_cpu, default=lambda x, s: _multiply("bti,bto->oi", x, s)
    )
    return _multiply("bto,oi->bti", slope, weights), change.astype(weights.dtype)


def _outer_on_cpu(x: Array, slope: Array) -> Array:
    """XLA's fast product sums over its left operand's last axis alone; its other is half as fast.

    The compiler would fold both transposes back into the product, but for the barriers, and would
    keep the first as a mere change of layout, but for the flattening.
    """
    x, slope = (part.reshape(-1, part.shape[-1]) for part in (x, slope))
    turned = jax.lax.optimization_barrier(x.T.ravel()).reshape(x.shape[::-1])
    return jax.lax.optimization_barrier(_multiply("im,mo->io", turned, slope)).T
