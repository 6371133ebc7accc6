"""How modules get their parameters.

A module asks a Builder for each one by name. The value comes from a checkpoint or a random
generator, and goes to the device at once in its final type and layout, so no second copy of
the model ever exists.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specdec_jax.errors import require
from specdec_jax.kernels.protocol import Axes, Kernels

Fill = Literal["normal", "zeros", "ones"]
Shape = tuple[int, ...]
# (dotted name, expected shape, how a fresh one is filled) -> value
Fetch = Callable[[str, Shape, Fill], np.ndarray]


def random_weights(seed: int, gain: float = 1.0) -> Fetch:
    generator = np.random.default_rng(seed)

    def fetch(name: str, shape: Shape, fill: Fill) -> np.ndarray:
        if fill == "normal":
            return generator.standard_normal(shape, np.float32) * (gain * shape[-1] ** -0.5)
        return np.full(shape, fill == "ones", np.float32)

    return fetch


def weight_name(path: jax.tree_util.KeyPath) -> str:
    """The name of an array, from its path in an `nnx.State`."""
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")


def is_matrix(name: str, shape: Shape) -> bool:
    """Whether a module asked for this array by `Builder.matrix`."""
    return name.endswith("weight") and len(shape) == 2


def named_weights(module: nnx.Module) -> dict[str, jax.Array]:
    """A module's arrays, under the names by which it asked for them."""
    flat = nnx.to_flat_state(nnx.state(module))
    return {".".join(map(str, path)): variable[...] for path, variable in flat}


@dataclasses.dataclass(frozen=True)
class Builder:
    fetch: Fetch
    kernels: Kernels
    dtype: DTypeLike = jnp.float32
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Builder":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def value(self, name: str, shape: Shape, fill: Fill) -> np.ndarray:
        name = self.prefix + name
        value = self.fetch(name, shape, fill)
        require(
            value.shape == shape,
            f"the weights for {name} have shape {value.shape}, but the config implies {shape}",
        )
        return value

    def matrix(self, name: str, shape: Shape, axes: Axes) -> nnx.Param:
        """`[out, in]` weights, in the model's type and the kernels' layout."""
        value = self.value(name, shape, "normal").astype(self.dtype, copy=False)
        value, axes = self.kernels.lay_out(value, axes)
        return nnx.Param(jax.device_put(value), logical_axes=axes)

    def param(self, name: str, shape: Shape, axes: Axes, fill: Fill) -> nnx.Param:
        """A small parameter, which stays in float32."""
        value = self.value(name, shape, fill).astype(np.float32)
        return nnx.Param(jax.device_put(value), logical_axes=axes)
