"""The sizes and costs that suit each kind of device.

Those of the CPU were measured. Those of accelerators follow from their published speeds.
"""

import dataclasses
import math
import warnings

import jax
from jax._src import hardware_utils

from specdec_jax.kernels.cpu import CpuKernels
from specdec_jax.kernels.protocol import Kernels
from specdec_jax.sharding import Layout


@dataclasses.dataclass(frozen=True)
class Device:
    rows: int  # of each data shard, unless the user names a batch size
    encoder_tokens: int  # encoded together, padding included
    window_batches: int  # the batches of sentences that are read ahead and sorted by length
    run_steps: int | None  # the most between the host's looks at the batch, if it looks
    free_positions: int  # up to about this many, a pass costs only the reading of the weights
    block_cost: float = 0.0  # the extra for a pass over more than one position, in greedy steps
    draft_cost: float = 0.02  # for each draft, in greedy steps
    same_bits: bool = False  # whether a position's scores are the same in arrays of any shape

    def step_cost(self, k: int, rows: float) -> float:
        positions = rows * (k + 1)
        extra = self.block_cost * (positions > 1) + self.draft_cost * k
        return math.hypot(1, positions / self.free_positions) + extra


XLA_ON_CPU = Device(
    rows=8, encoder_tokens=1024, window_batches=16, run_steps=32, free_positions=20, block_cost=1.2
)
CPU_KERNELS = dataclasses.replace(XLA_ON_CPU, free_positions=10, block_cost=0, same_bits=True)
ACCELERATOR = Device(
    rows=64, encoder_tokens=8192, window_batches=64, run_steps=None, free_positions=200
)


def device_of(kernels: Kernels, layout: Layout) -> Device:
    if layout.mesh.devices.flat[0].platform != "cpu":
        return ACCELERATOR
    device = CPU_KERNELS if isinstance(kernels, CpuKernels) else XLA_ON_CPU
    # Hosts must make the same calls, so none may decide by what it sees in its own rows.
    return device if jax.process_count() == 1 else dataclasses.replace(device, run_steps=None)


def warn_of_idle_accelerator() -> None:
    """JAX falls back to the CPU when its plugin for a device is missing or of another version."""
    if jax.default_backend() != "cpu":
        return
    present = {
        ("an NVIDIA GPU", "cuda12"): hardware_utils.has_visible_nvidia_gpu(),
        ("a TPU", "tpu"): hardware_utils.num_available_tpu_chips_and_device_id()[0],
    }
    for name, extra in filter(present.get, present):
        remedy = f"pip install 'jax[{extra}]=={jax.__version__}', and start Python again"
        if jax.config.values["jax_platforms"] == "cpu":
            remedy = "unset JAX_PLATFORMS"
        warnings.warn(
            f"this machine has {name}, but JAX runs on the CPU; to use it, {remedy}", stacklevel=2
        )
