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
    pass_cost: float = 0.02  # the least that a pass of a drafter's network costs, in the same
    tree_cost: float | None = None  # the extra for verifying a tree, where trees are the default
    # Whether a position's scores are the same in arrays of any shape, and padding costs nothing.
    ragged: bool = False

    def step_cost(self, drafts: float, tree: bool, rows: int, costs: tuple[float, float]) -> float:
        """In greedy steps of as many rows. `costs` are the drafter's, as its protocol has them."""

        def of_pass(positions: float) -> float:
            return math.hypot(1, positions / self.free_positions) + self.block_cost * (
                positions > 1
            )

        arithmetic = rows * (costs[0] + costs[1] * drafts) / self.free_positions
        passes = (3 if tree else 1 + drafts) * any(costs)
        drafting = max(arithmetic, passes * max(self.pass_cost, costs[1]))
        return (of_pass(rows * (1 + drafts)) + drafting + tree * (self.tree_cost or 0)) / of_pass(
            rows
        )


XLA_ON_CPU = Device(
    rows=8, encoder_tokens=1024, window_batches=16, run_steps=32, free_positions=20, block_cost=1.2
)
CPU_KERNELS = dataclasses.replace(XLA_ON_CPU, free_positions=6, block_cost=0, ragged=True)
# Its costs are kernel launches in t5-small, over those of a greedy step.
ACCELERATOR = Device(
    rows=64,
    encoder_tokens=8192,
    window_batches=64,
    run_steps=None,
    free_positions=200,
    pass_cost=0.22,
    tree_cost=0.15,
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
