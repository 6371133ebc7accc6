"""Compiles functions of a verifier and a drafter for a mesh, and keeps the compiled programs."""

import functools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from specdec_jax.kernels.protocol import KV_AXES
from specdec_jax.models.network import Cache
from specdec_jax.sharding import Layout, abstract_like

# Programs that span devices must reach them all in the same order, whichever thread calls.
_DISPATCHING = threading.Lock()


class Programs:
    """The compiled programs of one verifier and one drafter."""

    def __init__(self, models: tuple[Any, Any], layout: Layout):
        """`models` are the verifier and the drafter."""
        # Flattening hundreds of modules takes as long as a decoder step, so it is done once.
        self.weights, self._structure = jax.tree.flatten(models)
        self._layout = layout
        self.compiled: dict[tuple[Any, ...], Any] = {}  # Each key starts with the function.
        self.compile_seconds = 0.0  # This includes tracing, and loading from the cache on disk.

    def reuse(self, other: "Programs") -> None:
        """Shares the other's compiled programs, if its weights have the same shapes and places."""

        def described(programs: Programs) -> Any:
            arrays = [(array.shape, array.dtype, array.sharding) for array in programs.weights]
            return programs._structure, arrays

        if described(self) == described(other):
            self.compiled = other.compiled

    def call(
        self,
        function: Callable[..., Any],
        batched: tuple[Any, ...],
        shared: tuple[Any, ...] = (),
        donate: bool = False,
        **static: Hashable,
    ) -> Any:
        """Runs `function(verifier, drafter, *batched, *shared, **static)`, compiling it once.

        The first axis of every array in `batched` and in the result is the batch, and each data
        shard runs the function on its own part. With `donate`, the result may overwrite the first
        of `batched`. Given shapes in the place of arrays, it only compiles, and returns shapes.
        """
        leaves, structure = jax.tree.flatten((batched, shared))
        key = function, structure, tuple(map(np.shape, leaves)), tuple(static.items())
        arguments = self.weights, batched[0], batched[1:], shared
        if key not in self.compiled:
            began = time.perf_counter()
            jitted = _jitted(function, key[-1], donate, self._structure, self._layout)
            self.compiled[key] = jitted.lower(*arguments).compile()
            self.compile_seconds += time.perf_counter() - began
        program = self.compiled[key]
        if isinstance(leaves[0], jax.ShapeDtypeStruct):
            return abstract_like(program.out_info, program.output_shardings)
        with _DISPATCHING:
            return program(*arguments)


@functools.lru_cache(maxsize=256)
def _jitted(
    function: Callable[..., Any],
    static: tuple[tuple[str, Hashable], ...],
    donate: bool,
    structure: Any,
    layout: Layout,
) -> Any:
    """Returns the jitted program. Models of one shape share it, so it is traced only once."""

    def on_a_shard(weights: list[Any], first: Any, rest: Any, shared: Any) -> Any:
        models = jax.tree.unflatten(structure, weights)
        return function(*models, first, *rest, *shared, **dict(static))

    def on_the_mesh(*arguments: Any) -> Any:
        by_shard, replicated = PartitionSpec("data"), PartitionSpec()
        mapped = jax.shard_map(
            on_a_shard,
            mesh=layout.mesh,
            in_specs=(replicated, by_shard, by_shard, replicated),
            out_specs=by_shard,
            axis_names={"data"},  # The compiler splits the work over `model`.
            check_vma=False,
        )
        return _pinned(mapped(*arguments), layout)

    is_one_device = layout.mesh.size == 1
    program = on_a_shard if is_one_device else on_the_mesh
    program.__name__ = function.__name__
    # Without a place for its result, a program that uses no argument goes to the default device.
    place = layout.sharding() if is_one_device else None
    return jax.jit(program, donate_argnums=(1,) if donate else (), out_shardings=place)


def _pinned(result: Any, layout: Layout) -> Any:
    """Fixes a result's sharding, since it is the next program's input and all must agree."""

    def pin(array: jax.Array, in_cache: bool) -> jax.Array:
        axes = KV_AXES if in_cache and array.ndim == len(KV_AXES) else ("batch",)
        return jax.lax.with_sharding_constraint(array, layout.sharding(axes, array.shape))

    return jax.tree.map(
        lambda node: jax.tree.map(lambda array: pin(array, isinstance(node, Cache)), node),
        result,
        is_leaf=lambda node: isinstance(node, Cache),
    )
