"""Wrappers that let the public functions run under the caller's own meshes and `jax.grad`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.sharding import NamedSharding, PartitionSpec

from specdec_jax.errors import SpecDecError, require

Function = TypeVar("Function", bound=Callable[..., Any])


def sharded_like_the_batch(function: Function) -> Function:
    """Jits a function of a `source` or a `state`, and lets it run on a mesh with explicit axes.

    On such a mesh, which `jax.make_mesh` gives, every gather and scatter would have to name the
    sharding of its result. So the compiler shards the work inside the function, and each result is
    then split along its first axis as the batch is. A parameter of the type `bool` is static.
    """
    signature = inspect.signature(function)
    static = [name for name, each in signature.parameters.items() if each.annotation is bool]
    jitted = jax.jit(function, static_argnames=static)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        batch = bound.arguments.get("source", bound.arguments.get("state"))
        sharding = _explicit_sharding(batch, bound.args)
        for name in static:
            require(
                isinstance(bound.arguments[name], bool),
                f"{name} must be True or False; under jax.jit, list it in static_argnames",
            )
        call = functools.partial(jitted, **bound.kwargs)
        if sharding is None:
            return call(*bound.args)
        return jax.sharding.auto_axes(call, out_sharding=sharding)(*bound.args)

    return cast(Function, wrapped)


def _explicit_sharding(batch: Any, arguments: Any) -> NamedSharding | None:
    """Returns the sharding of the batch's first axis, if any argument is on an explicit mesh."""
    for array in jax.tree.leaves(batch):
        if isinstance(array, jax.Array):
            sharding = jax.typeof(array).sharding
            if sharding.mesh.explicit_axes:
                return sharding.update(spec=PartitionSpec(*sharding.spec[:1]))
    return None


def refusing_gradients(value: Any, weights: Any, message: str) -> Any:
    """Returns `value`, and raises the message if its gradient by the weights is ever needed.

    With `stop_gradient` alone, that gradient would silently be zero.
    """

    @jax.custom_vjp
    def identity(value: Any, weights: Any) -> Any:
        return value

    def refuse(*_: Any) -> Any:
        raise SpecDecError(message)

    identity.defvjp(lambda value, weights: (value, None), refuse)
    return None if value is None else identity(value, weights)
