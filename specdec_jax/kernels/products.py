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
    """Computes an einsum like `_multiply`. A CPU first widens bfloat16, which it cannot batch."""
    product = functools.partial(_multiply, spec)
    if stored.dtype == jnp.float32:
        return product(x, stored)
    return jax.lax.platform_dependent(
        x, stored, cpu=lambda x, stored: product(x, stored.astype(jnp.float32)), default=product
    )


def int8_linear(x: Array, weights: Array) -> Array:
    """Multiplies `x[B, T, in]` by int8 `weights[out, in]`, rounding each position to int8."""
    scale = jnp.maximum(abs(x).max(axis=-1, keepdims=True), 1e-30) / 127
    rounded = jnp.round(x / scale).astype(jnp.int8)
    return jnp.einsum("bti,oi->bto", rounded, weights, preferred_element_type="int32") * scale


@jax.custom_vjp
def linear(x: Array, weights: Array) -> Array:
    """Multiplies `x[B, T, in]` by `weights[out, in]`. Its gradients use the weights' type too."""
    return multiply("bti,oi->bto", x, weights)


def _forward(x: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    return _multiply("bti,oi->bto", x, weights), (x, weights)


def _backward(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weights = inputs
    cotangent = cotangent.astype(weights.dtype)
    weights_gradient = jax.lax.platform_dependent(
        x, cotangent, cpu=_outer_on_cpu, default=lambda x, s: _multiply("bti,bto->oi", x, s)
    )
    return _multiply("bto,oi->bti", cotangent, weights), weights_gradient.astype(weights.dtype)


def _outer_on_cpu(x: Array, cotangent: Array) -> Array:
    """Returns the weights' gradient `[out, in]`.

    On a CPU a product is twice as fast if it sums over the last axis of its left operand, so `x` is
    transposed first. The barriers stop XLA from folding the transposes back into the product.
    Flattening makes it move the data, where it would otherwise only note a change of layout.
    """
    x, cotangent = (part.reshape(-1, part.shape[-1]) for part in (x, cotangent))
    transposed = jax.lax.optimization_barrier(x.T.ravel()).reshape(x.shape[::-1])
    return jax.lax.optimization_barrier(_multiply("im,mo->io", transposed, cotangent)).T


linear.defvjp(_forward, _backward)
