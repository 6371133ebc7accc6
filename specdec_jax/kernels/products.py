"""Matrix products in XLA, and a linear layer's gradients in the forms that are fastest on a CPU."""

import functools

import jax
import jax.numpy as jnp
from jax import Array


def _multiply(spec: str, x: Array, stored: Array) -> Array:
    """Multiplies in the stored operand's type, and sums in float32.

    Accelerators round float32 operands to fewer bits unless asked for the highest precision.
    """
    precision = "highest" if stored.dtype == jnp.float32 else None
    x = x.astype(stored.dtype)
    return jnp.einsum(spec, x, stored, precision=precision, preferred_element_type="float32")


def multiply(spec: str, x: Array, stored: Array) -> Array:
    """The same, except that a CPU widens bfloat16, since it has no batched product in that type."""
    product = functools.partial(_multiply, spec)
    if stored.dtype == jnp.float32:
        return product(x, stored)
    return jax.lax.platform_dependent(
        x, stored, cpu=lambda x, stored: product(x, stored.astype(jnp.float32)), default=product
    )


def in_integers(x: Array, weights: Array) -> Array:
    """`x[B, T, in]` by int8 `weights[out, in]`. Each position is rounded at its own scale."""
    step = jnp.maximum(abs(x).max(axis=-1, keepdims=True), 1e-30) / 127
    rounded = jnp.round(x / step).astype(jnp.int8)
    return jnp.einsum("bti,oi->bto", rounded, weights, preferred_element_type="int32") * step


@jax.custom_vjp
def linear(x: Array, weights: Array) -> Array:
    """`x[B, T, in]` by `weights[out, in]`. Under `jax.grad`, each product has their type."""
    return multiply("bti,oi->bto", x, weights)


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
    """The weights' gradient. On a CPU a product is twice as fast if it sums over the last axis of
    its left operand, so `x` is transposed first.

    The barriers stop the compiler from folding the transposes back into the product. Flattening
    makes it move the data, where it would otherwise only note a change of layout.
    """
    x, slope = (part.reshape(-1, part.shape[-1]) for part in (x, slope))
    turned = jax.lax.optimization_barrier(x.T.ravel()).reshape(x.shape[::-1])
    return jax.lax.optimization_barrier(_multiply("im,mo->io", turned, slope)).T


linear.defvjp(_forward, _backward)
