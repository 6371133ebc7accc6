"""Divides a machine's GPUs between the processes of one job that run on it.

Left to itself, JAX gives a process one GPU under Slurm or Open MPI, however many there are. With a
coordinator's address it gives every process every GPU.
"""

import atexit
import dataclasses
import hashlib
import os
import pathlib
import re
import socket
import tempfile

from specdec_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Assignment:
    gpus: int
    """The number of GPUs that this process can see."""
    processes: int
    """The number of the job's processes that see those same GPUs."""
    rank: int
    """This process's place among them, from 0."""

    @property
    def device_ids(self) -> list[int]:
        """The GPUs that this process opens, numbered among those that it can see."""
        each = max(1, self.gpus // self.processes)
        first = self.rank * each % self.gpus
        return list(range(first, first + each))

    def require_even(self) -> None:
        """Refuses an assignment that would leave a GPU idle, or give one to two processes."""
        require(
            self.gpus % self.processes == 0,
            f"{self.processes} processes on {socket.gethostname()} cannot divide its {self.gpus} "
            "GPUs evenly; start one process for each machine or for each GPU, or give each process "
            "its own GPUs in CUDA_VISIBLE_DEVICES",
        )


def assignable_gpus() -> list[str]:
    """Returns the names of the GPUs that this process can see, without opening any.

    The list is empty if the user has assigned them already, through JAX's own variable.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return [name for name in names if name not in ("", "-1", "NoDevFiles")]
    return sorted(path.name for path in pathlib.Path("/dev").glob("nvidia[0-9]*"))


def from_launcher(gpus: int, num_processes: int | None) -> Assignment | None:
    """Returns the assignment under Open MPI or Slurm, or None if neither started the processes."""
    variables = os.environ

    def started_the_job(size_variable: str) -> bool:
        # A shell inside an allocation has these variables too, whatever is started from it.
        return size_variable in variables and num_processes in (None, int(variables[size_variable]))

    if started_the_job("OMPI_COMM_WORLD_SIZE"):
        processes = int(variables["OMPI_COMM_WORLD_LOCAL_SIZE"])
        return Assignment(gpus, processes, int(variables["OMPI_COMM_WORLD_LOCAL_RANK"]))
    if started_the_job("SLURM_NTASKS") and "SLURM_LOCALID" in variables:
        on_node = int(variables.get("SLURM_GPUS_ON_NODE", gpus))
        if "SLURM_GPUS_PER_TASK" in variables or gpus < on_node:  # The task sees only its own.
            return Assignment(gpus, processes=1, rank=0)
        return Assignment(gpus, _slurm_tasks_on_this_node(), int(variables["SLURM_LOCALID"]))
    return None


def _slurm_tasks_on_this_node() -> int:
    """Slurm lists the tasks of each node as in `2(x3),1`, which stands for 2, 2, 2 and 1."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    if not listed:
        return int(os.environ["SLURM_NTASKS"]) // int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    counts = []
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        counts += [int(tasks)] * int(repeats or 1)
    return counts[int(os.environ.get("SLURM_NODEID", 0))]


class LocalPeers:
    """Finds the job's processes that see the same GPUs, when no launcher says which they are.

    Each process leaves a file in one temporary folder before it joins the job. Joining waits for
    all the processes, so afterwards the folder lists every one on this machine.
    """

    def __init__(self, coordinator: str, process_id: int, gpus: list[str]):
        identity = repr((os.getuid(), socket.gethostname(), coordinator, gpus))
        name = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._folder = pathlib.Path(tempfile.gettempdir(), f"specdec-job-{name}")
        self._process_id, self._gpus = process_id, len(gpus)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        own_file = self._folder / f"{process_id}.{os.getpid()}"
        own_file.touch()
        atexit.register(own_file.unlink, missing_ok=True)

    def assignment(self) -> Assignment:
        """Call this once the process has joined the job."""
        peers = set()
        for path in self._folder.iterdir():
            process_id, pid = map(int, path.name.split("."))
            if pathlib.Path("/proc", str(pid)).exists():  # A killed run leaves its files behind.
                peers.add(process_id)
        return Assignment(self._gpus, len(peers), sorted(peers).index(self._process_id))
