"""A verifier and a drafter on a mesh, with the programs that have been compiled for them."""

import collections
import functools
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import PartitionSpec

from specdec_jax.data.paths import cache_folder
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.kernels.protocol import KV_AXES
from specdec_jax.models.protocol import Verifier
from specdec_jax.models.transformer import Cache
from specdec_jax.runtime.block_size import Chooser, costs_of
from specdec_jax.sharding import Layout


def keep_compiled_code() -> None:
    """Turns on JAX's cache of compiled programs, unless the user has set it up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.set_cache_dir(str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
        compilation_cache.reset_cache()


class Engine:
    """It lasts as long as the model is loaded, so each job gains from the earlier ones."""

    def __init__(self, verifier: Verifier, drafter: Drafter | None, layout: Layout):
        self.drafter, self.layout, self.costs = drafter, layout, costs_of(verifier.kernels)
        self.choosers: dict[Hashable, Chooser] = {}  # one for each shape of batch
        self.steps_by_k: collections.Counter[int] = collections.Counter()
        # The time so far, by function. Compiling includes tracing, and loading from the cache.
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.compile_seconds: dict[str, list[float]] = collections.defaultdict(list)
        # Flattening hundreds of modules takes as long as a decoder step, so it is done once.
        placed = jax.device_put(drafter, layout.sharding())
        self._weights, self._structure = jax.tree.flatten((verifier, placed))
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    @property
    def compiling(self) -> float:
        return sum(map(sum, self.compile_seconds.values()))

    def call(
        self,
        function: Callable[..., Any],
        rows: tuple[Any, ...],
        shared: tuple[Any, ...] = (),
        donate: bool = False,
        **static: Hashable,
    ) -> Any:
        """Runs `function(verifier, drafter, *rows, *shared, **static)`, compiling it if need be.

        The first axis of every array in `rows` and in the result is the row. Each data shard runs
        the function on its own rows. With `donate`, the result may overwrite the first of `rows`.
        """
        leaves, structure = jax.tree.flatten((rows, shared))
        key = function, structure, tuple(map(np.shape, leaves)), tuple(static.items())
        arguments = self._weights, rows[0], rows[1:], shared
        if key not in self._compiled:
            began = time.perf_counter()
            sharded = self._sharded(functools.partial(function, **static))
            sharded.__name__ = function.__name__
            jitted = jax.jit(sharded, donate_argnums=(1,) if donate else ())
            self._compiled[key] = jitted.lower(*arguments).compile()
            self.compile_seconds[function.__name__].append(time.perf_counter() - began)
        began = time.perf_counter()
        result = self._execute(self._compiled[key], arguments)
        self.seconds[function.__name__] += time.perf_counter() - began
        return result

    def _execute(self, compiled: jax.stages.Compiled, arguments: tuple[Any, ...]) -> Any:
        return jax.block_until_ready(compiled(*arguments))

    def _sharded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def on_a_shard(weights: list[Any], first: Any, rest: Any, shared: Any) -> Any:
            return function(*jax.tree.unflatten(self._structure, weights), first, *rest, *shared)

        if self.layout.mesh.size == 1:
            return on_a_shard
        each, same = PartitionSpec("data"), PartitionSpec()
        mapped = jax.shard_map(
            on_a_shard,
            mesh=self.layout.mesh,
            in_specs=(same, each, each, same),
            out_specs=each,
            axis_names={"data"},  # the compiler splits the work over `model`
            check_vma=False,
        )
        return lambda *arguments: self._pinned(mapped(*arguments))

    def _pinned(self, result: Any) -> Any:
        """One program's result is the next one's input, so all must agree on its sharding."""

        def pin(array: jax.Array, in_cache: bool) -> jax.Array:
            axes = KV_AXES if in_cache and array.ndim == len(KV_AXES) else ("batch",)
            return jax.lax.with_sharding_constraint(array, self.layout.sharding(axes, array.shape))

        return jax.tree.map(
            lambda node: jax.tree.map(lambda array: pin(array, isinstance(node, Cache)), node),
            result,
            is_leaf=lambda node: isinstance(node, Cache),
        )
