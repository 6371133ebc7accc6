"""Communication between the processes of one job. With one process, it costs nothing.

Every host must make the same calls in the same order.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from specdec_jax.engine import gpu_assignment
from specdec_jax.errors import explained

T = TypeVar("T")
# A host that is silent for this long is taken for dead, and the others stop.
_HEARTBEAT_SECONDS = 40


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Starts JAX's runtime for many hosts, and gives this process its part of the machine's GPUs.

    Without a coordinator's address, JAX asks the TPU pod or the launcher for all three values.
    """
    if jax.distributed.is_initialized():
        return
    gpus = gpu_assignment.assignable_gpus()
    assignment = gpu_assignment.from_launcher(len(gpus), count) if gpus else None
    peers = None
    if gpus and assignment is None and coordinator and index is not None:
        peers = gpu_assignment.LocalPeers(coordinator, index, gpus)
    with explained(
        "cannot join the other hosts; outside a TPU pod or Slurm, give --coordinator, "
        "--num-processes and --process-id"
    ):
        # The preemption service would catch SIGTERM, which training handles itself.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            local_device_ids=assignment.device_ids if assignment else None,
            cluster_detection_method="deactivate" if coordinator else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    if peers:  # JAX has not opened any GPU yet, so it still follows this setting.
        assignment = peers.assignment()
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, assignment.device_ids)))
    if assignment and jax.default_backend() == "gpu":
        assignment.require_even()


def is_first() -> bool:
    return jax.process_index() == 0


def maximum(values: ArrayLike) -> np.ndarray:
    """Returns the elementwise maximum over all hosts. Numbers are sent in 32 bits."""
    return np.asarray(maximum_later(values))


def maximum_later(values: ArrayLike) -> Any:
    """Does what `maximum` does, but returns an array that blocks only when it is read."""
    values = np.asarray(values)
    if jax.process_count() == 1:
        return values
    each = NamedSharding(Mesh(np.array(jax.devices()), "devices"), PartitionSpec("devices"))
    local = np.repeat(values[None], jax.local_device_count(), axis=0)
    greatest = jax.jit(_greatest, out_shardings=each.update(spec=PartitionSpec()))
    return greatest(jax.make_array_from_process_local_data(each, local))


def _greatest(by_device: jax.Array) -> jax.Array:
    return by_device.max(axis=0)


def all_gather(items: Iterable[T]) -> Iterator[T]:
    """Returns the items of all hosts, in host order. A single process yields its own lazily."""
    if jax.process_count() == 1:
        return iter(items)
    data = pickle.dumps(list(items))
    # The size is rounded up to a power of two, because each size compiles a program.
    size = 2 ** int(maximum(len(data))).bit_length()
    rows = multihost_utils.process_allgather(np.frombuffer(data.ljust(size), np.uint8))
    return (item for row in rows for item in pickle.loads(row.tobytes()))


def wait() -> None:
    """Returns once every host has come this far."""
    maximum(0)


def once(write: Callable[[], object]) -> None:
    """Runs `write` on the first host, while the others wait."""
    wait()
    if is_first():
        write()
    wait()
