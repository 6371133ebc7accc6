"""What the processes of one job say to each other. With one process, none of it costs anything.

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

from specdec_jax.errors import explained

T = TypeVar("T")
# A host that is silent for this long is taken for dead, and the others stop.
_HEARTBEAT_SECONDS = 40


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Starts JAX's runtime for many hosts. It asks the cluster only for what is not given."""
    if jax.distributed.is_initialized():
        return
    with explained(
        "cannot join the other hosts; outside a TPU pod or Slurm, give --coordinator, "
        "--num-processes and --process-id"
    ):
        jax.config.update("jax_enable_preemption_service", False)  # or it would catch SIGTERM
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate" if coordinator else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )


def is_first() -> bool:
    return jax.process_index() == 0


def highest(values: ArrayLike) -> np.ndarray:
    """The greatest that any host has, for each element. Numbers travel in 32 bits."""
    return np.asarray(highest_later(values))


def highest_later(values: ArrayLike) -> Any:
    """The same, as an array that nobody waits for until it is read."""
    values = np.asarray(values)
    if jax.process_count() == 1:
        return values
    each = NamedSharding(Mesh(np.array(jax.devices()), "devices"), PartitionSpec("devices"))
    own = np.repeat(values[None], jax.local_device_count(), axis=0)
    greatest = jax.jit(_greatest, out_shardings=each.update(spec=PartitionSpec()))
    return greatest(jax.make_array_from_process_local_data(each, own))


def _greatest(rows: jax.Array) -> jax.Array:
    return rows.max(axis=0)


def pooled(items: Iterable[T]) -> Iterator[T]:
    """Every host's items, once all have them. A single process has them as they come."""
    if jax.process_count() == 1:
        return iter(items)
    data = pickle.dumps(list(items))
    size = 1 << int(highest(len(data))).bit_length()  # a power of two, since each size is compiled
    rows = multihost_utils.process_allgather(np.frombuffer(data.ljust(size), np.uint8))
    return (item for row in rows for item in pickle.loads(row.tobytes()))


def wait() -> None:
    """Returns once every host has come this far."""
    highest(0)


def once(write: Callable[[], object]) -> None:
    """Runs `write` on the first host, while the others wait."""
    wait()
    if is_first():
        write()
    wait()
