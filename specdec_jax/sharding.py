"""The mesh, and the one table from logical axes to its axes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specdec_jax.errors import require
from specdec_jax.options.decoding import mesh_sizes

Axes = tuple[str | None, ...]

RULES = {"batch": "data", "heads": "model", "mlp": "model", "vocab": "model"}


def make_mesh(request: str | None = None, devices: Sequence[Any] | None = None) -> Mesh:
    """A `data` by `model` mesh. On one host it may leave devices out."""
    devices, sizes = devices or jax.devices(), mesh_sizes(request)
    model = sizes.get("model", 1)
    data = sizes.get("data", max(len(devices) // model, 1))
    whole = data * model == len(devices)
    require(
        whole or (data * model < len(devices) and jax.process_count() == 1),
        f"the mesh data={data},model={model} needs {data * model} devices, "
        f"and this job has {len(devices)}",
    )
    grid = np.reshape(np.array(devices[: data * model]), (data, model))
    if whole:  # this puts neighbouring devices along `model`, which communicates the most
        grid = mesh_utils.create_device_mesh(grid.shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, ("data", "model"))


def check_divides(mesh: Mesh, sizes: dict[str, int]) -> None:
    """Refuses a mesh whose `model` axis does not divide these sizes, each under its name."""
    counts = [n for n in range(1, mesh.size + 1) if not any(size % n for size in sizes.values())]
    working = [f"data={mesh.size // n},model={n}" for n in counts if mesh.size % n == 0]
    for name, size in sizes.items():
        require(
            size % mesh.shape["model"] == 0,
            f"model={mesh.shape['model']} does not divide this model's {size} {name}; "
            f"these meshes work: {' '.join(working)}",
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where arrays go on a mesh."""

    mesh: Mesh
    over_data: bool = False  # also split weights over `data`, to be gathered where they are used

    @property
    def data(self) -> int:
        return self.mesh.shape["data"]

    @property
    def model(self) -> int:
        return self.mesh.shape["model"]

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
        """For an array with these logical axes. One that the mesh does not divide stays whole."""
        rules = RULES | ({"embed": "data"} if self.over_data else {})
        names = [rules.get(axis or "") for axis in axes]
        fitting = [
            name if name and size % self.mesh.shape[name] == 0 else None
            for name, size in zip(names, shape, strict=False)
        ]
        return NamedSharding(self.mesh, PartitionSpec(*fitting))

    def shardings(self, tree: Any) -> Any:
        """For a tree of variables, such as weights or their moments, by their `logical_axes`."""

        def of(node: Any) -> Any:
            axes = getattr(node, "logical_axes", ())
            return jax.tree.map(lambda leaf: self.sharding(axes, leaf.shape), node)

        return jax.tree.map(of, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))

    def place(self, value: np.ndarray, axes: Axes) -> Array:
        """Sends each device only its own part."""
        sharding = self.sharding(axes, value.shape)
        return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)

    @functools.cached_property
    def share(self) -> "Share":
        hosts = np.array([[device.process_index for device in row] for row in self.mesh.devices])
        shards = [
            tuple(np.flatnonzero((hosts == host).any(1)).tolist()) for host in np.unique(hosts)
        ]
        groups, own = sorted(set(shards)), shards[jax.process_index()]
        require(
            {len(group) for group in groups} == {self.data / len(groups)},
            f"the mesh data={self.data},model={self.model} does not split evenly over the hosts",
        )
        return Share(own, groups.index(own), len(groups), shards.index(own) == jax.process_index())

    def spread(self, rows: Any) -> Any:
        """The whole batch, from a tree of this host's rows of it."""
        sharding = NamedSharding(self.mesh, PartitionSpec("data"))
        return jax.tree.map(lambda own: jax.make_array_from_process_local_data(sharding, own), rows)

    def spread_shapes(self, rows: Any) -> Any:
        """The shapes of a whole batch, from a tree of one data shard's rows."""
        sharding = NamedSharding(self.mesh, PartitionSpec("data"))

        def of(own: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = len(own) * self.data, *own.shape[1:]
            return jax.ShapeDtypeStruct(shape, own.dtype, sharding=sharding)

        return jax.tree.map(of, rows)


@dataclasses.dataclass(frozen=True)
class Share:
    """A host's part of each batch. Hosts that split the model between them have the same one."""

    shards: tuple[int, ...]  # along `data`
    index: int
    count: int
    leads: bool  # whether it is the first host that has this share


def put(tree: Any, shardings: Any) -> Any:
    """`jax.device_put`, for arrays that every host has whole or that are on the mesh already."""
    # Go through NumPy: with one device on each host, JAX 0.10 would give unreadable shards.
    if jax.process_count() > 1:
        tree = jax.tree.map(lambda a: np.asarray(a) if a.is_fully_addressable else a, tree)
    return jax.device_put(tree, shardings)


def shaped(tree: Any, shardings: Any) -> Any:
    """The tree with a shape in the place of each array, which is all that compiling needs."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, jax.tree.leaves(shardings), strict=True)
    return jax.tree.unflatten(
        structure, (jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s) for a, s in pairs)
    )


def bytes_on_a_chip(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in leaves)


def own_rows(array: Array) -> np.ndarray:
    """A copy of this host's rows of an array that is split over `data` alone."""
    parts = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([parts[start] for start in sorted(parts)])


def whole(array: Array) -> np.ndarray:
    """All of an array, on every host."""
    if isinstance(array, np.ndarray) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
