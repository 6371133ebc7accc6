"""A verifier and a drafter on a mesh, with the programs that have been compiled for them."""

import collections
import functools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from specdec_jax.functional.policies import Drafts
from specdec_jax.kernels.protocol import KV_AXES
from specdec_jax.models.protocol import Verifier
from specdec_jax.models.transformer import Cache
from specdec_jax.runtime.chooser import Chooser
from specdec_jax.runtime.device import device_of
from specdec_jax.sharding import Layout, bytes_on_a_chip, shaped

# Programs that span devices must reach them all in the same order, whichever thread calls.
_DISPATCHING = threading.Lock()


class Engine:
    """It lasts as long as the model is loaded, so each job gains from the earlier ones."""

    def __init__(self, verifier: Verifier, drafter: Any, layout: Layout, name: str = ""):
        """`name` is the drafter's."""
        self.drafter, self.layout, self.name = drafter, layout, name
        self.device = device_of(verifier.kernels, layout)
        self.costs = drafter.costs(verifier) if hasattr(drafter, "costs") else (0.0, 0.0)
        self.choosers: dict[Hashable, Chooser] = {}  # one for each shape of batch
        self.steps: collections.Counter[Drafts] = collections.Counter()
        self.row_steps = 0  # each step's rows, live or not, summed
        # The time so far. Compiling includes tracing, and loading from the cache.
        self.seconds: dict[str, float] = collections.defaultdict(float)  # by function; on a CPU
        self.compiling = 0.0
        # Flattening hundreds of modules takes as long as a decoder step, so it is done once.
        placed = jax.tree.map(self._placed, drafter)
        self.weights, self._structure = jax.tree.flatten((verifier, placed))
        self.programs: dict[tuple[Any, ...], Any] = {}  # each key starts with the function
        self._slot_bytes = verifier.slot_bytes / layout.model
        # The memory of a chip that JAX may use. A CPU has no such limit.
        chip = layout.mesh.devices.flat[0]
        here = [device for device in jax.local_devices() if device.platform == chip.platform]
        self.chip_bytes: int | None = ((here and here[0].memory_stats()) or {}).get("bytes_limit")

    def _placed(self, part: Any) -> Any:
        is_shape = isinstance(part, jax.ShapeDtypeStruct)
        return part if is_shape else jax.device_put(part, self.layout.sharding())

    def rows_that_fit(self, slots: int) -> int | None:
        """A power of two, for caches of that many slots.

        They get a quarter of the free memory, since waiting rows and the encoder need room too.
        """
        if self.chip_bytes is None:
            return None
        free = self.chip_bytes - bytes_on_a_chip(self.weights)
        return 1 << max(int(free / 4 / (slots * self._slot_bytes)).bit_length() - 1, 0)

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
        Given shapes in the place of `rows`, it only compiles, and gives the result's shapes.
        """
        leaves, structure = jax.tree.flatten((rows, shared))
        key = function, structure, tuple(map(np.shape, leaves)), tuple(static.items())
        arguments = self.weights, rows[0], rows[1:], shared
        if key not in self.programs:
            began = time.perf_counter()
            jitted = _jitted(function, key[-1], donate, self._structure, self.layout)
            self.programs[key] = jitted.lower(*arguments).compile()
            self.compiling += time.perf_counter() - began
        program = self.programs[key]
        if isinstance(leaves[0], jax.ShapeDtypeStruct):
            return shaped(program.out_info, program.output_shardings)
        began = time.perf_counter()
        with _DISPATCHING:
            result = program(*arguments)
        if self.device.run_steps:
            jax.block_until_ready(result)
            self.seconds[function.__name__] += time.perf_counter() - began
        return result


@functools.lru_cache(maxsize=256)
def _jitted(
    function: Callable[..., Any],
    static: tuple[tuple[str, Hashable], ...],
    donate: bool,
    structure: Any,
    layout: Layout,
) -> Any:
    """Models of one shape share this, so that each program is traced and compiled only once."""

    def on_a_shard(weights: list[Any], first: Any, rest: Any, shared: Any) -> Any:
        models = jax.tree.unflatten(structure, weights)
        return function(*models, first, *rest, *shared, **dict(static))

    def on_the_mesh(*arguments: Any) -> Any:
        each, same = PartitionSpec("data"), PartitionSpec()
        mapped = jax.shard_map(
            on_a_shard,
            mesh=layout.mesh,
            in_specs=(same, each, each, same),
            out_specs=each,
            axis_names={"data"},  # the compiler splits the work over `model`
            check_vma=False,
        )
        return _pinned(mapped(*arguments), layout)

    alone = layout.mesh.size == 1
    program = on_a_shard if alone else on_the_mesh
    program.__name__ = function.__name__
    # Without a place for its result, a program that uses no argument goes to the default device.
    place = layout.sharding() if alone else None
    return jax.jit(program, donate_argnums=(1,) if donate else (), out_shardings=place)


def _pinned(result: Any, layout: Layout) -> Any:
    """One program's result is the next one's input, so all must agree on its sharding."""

    def pin(array: jax.Array, in_cache: bool) -> jax.Array:
        axes = KV_AXES if in_cache and array.ndim == len(KV_AXES) else ("batch",)
        return jax.lax.with_sharding_constraint(array, layout.sharding(axes, array.shape))

    return jax.tree.map(
        lambda node: jax.tree.map(lambda array: pin(array, isinstance(node, Cache)), node),
        result,
        is_leaf=lambda node: isinstance(node, Cache),
    )
