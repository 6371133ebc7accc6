"""The sizes that suit each kind of device, and the first guess at what a step costs there.

The CPU's figures were measured on one processor, and the accelerators' follow from published
speeds. Tuning replaces the costs with those of the device in hand.
"""

import dataclasses
import functools
import math
import os
import pathlib
import platform
import re

import jax
import jax.numpy as jnp

from specdec_jax.errors import warn
from specdec_jax.kernels.xla_attention import CacheWrite
from specdec_jax.models.protocol import Verifier
from specdec_jax.models.verifiers import is_batch_invariant
from specdec_jax.sharding import Layout

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


@dataclasses.dataclass(frozen=True)
class Device:
    """The default sizes and the guessed costs for one kind of device."""

    batch_size: int  # The default for each data shard.
    encoder_tokens: int  # This many are encoded together, padding included.
    window_batches: int  # This many batches of sentences are read ahead and sorted by length.
    # The loop returns to the host after at most this many steps. None means no limit.
    run_steps: int | None
    # A pass over up to about this many positions costs only the reading of the weights.
    free_positions: int
    largest_batch: int | None = None  # A larger batch would take more memory, and be no faster.
    # The next three costs are in greedy steps.
    block_cost: float = 0.0  # The extra for a pass over more than one position.
    pass_cost: float = 0.02  # The least that one pass of a drafter's network costs.
    tree_cost: float | None = None  # The extra for a tree, where trees are the first guess.
    # Whether padding costs nothing, and a position's scores are the same in arrays of any shape.
    skips_padding: bool = False
    cache_writes: tuple[CacheWrite, ...] = ()  # Tuning times these ways to write the KV cache.

    def batches_in_a_window(self, batch_size: int) -> int:
        """Large batches get fewer, since a window's first result may come only at its end."""
        if self.largest_batch is None:
            return self.window_batches
        return min(self.window_batches, 4 * self.largest_batch // max(batch_size, 1))

    def step_cost(
        self, drafts: float, tree: bool, batch_size: int, drafter_costs: tuple[float, float]
    ) -> float:
        """Returns the guessed cost of a step, in greedy steps of the same batch.

        `drafter_costs` are those of a block and of each draft, as the drafter's `costs` gives them.
        """

        def pass_over(positions: float) -> float:
            extra = self.block_cost if positions > 1 else 0
            return math.hypot(1, positions / self.free_positions) + extra

        for_a_block, for_a_draft = drafter_costs
        drafting = 0.0
        if for_a_block or for_a_draft:
            arithmetic = batch_size * (for_a_block + for_a_draft * drafts) / self.free_positions
            passes = 3 if tree else 1 + drafts
            drafting = max(arithmetic, passes * max(self.pass_cost, for_a_draft))
        choosing_a_path = 0.0
        if tree and self.tree_cost is not None:
            choosing_a_path = self.tree_cost
        verifying = pass_over(batch_size * (1 + drafts))
        return (verifying + drafting + choosing_a_path) / pass_over(batch_size)


XLA_ON_CPU = Device(
    batch_size=8,
    encoder_tokens=1024,
    window_batches=16,
    run_steps=32,
    free_positions=20,
    largest_batch=256,
    block_cost=1.2,
)
CPU_KERNELS = dataclasses.replace(XLA_ON_CPU, free_positions=6, block_cost=0, skips_padding=True)
# The costs of a pass and of a tree are kernel launches in t5-small, over those of a greedy step.
ACCELERATOR = Device(
    batch_size=64,
    encoder_tokens=8192,
    window_batches=64,
    run_steps=None,
    free_positions=200,
    pass_cost=0.22,
    tree_cost=0.15,
)
# Products at full float32 precision leave about 40 positions free on an H100, and 80 on a v5e.
ACCELERATOR_IN_FLOAT32 = dataclasses.replace(ACCELERATOR, free_positions=50)


def device_of(verifier: Verifier, layout: Layout) -> Device:
    kind = layout.mesh.devices.flat[0].platform
    if kind != "cpu":
        largest = max(jax.tree.leaves(verifier), key=lambda array: array.size, default=None)
        in_float32 = largest is None or largest.dtype == jnp.float32
        device = ACCELERATOR_IN_FLOAT32 if in_float32 else ACCELERATOR
        if kind == "tpu" and hasattr(verifier, "with_kernels"):
            return dataclasses.replace(device, cache_writes=("product", "scatter"))
        return device
    device = CPU_KERNELS if is_batch_invariant(verifier) else XLA_ON_CPU
    # Hosts must make the same calls, so none may decide by what it sees in its own batch.
    return device if jax.process_count() == 1 else dataclasses.replace(device, run_steps=None)


def device_name(layout: Layout) -> str:
    """Returns the accelerator's kind, or the processor with the number of cores in use."""
    chip = layout.mesh.devices.flat[0]
    if chip.platform != "cpu":
        return str(chip.device_kind)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{_processor()}, {os.environ.get('PJRT_NPROC') or allowed} cores"


@functools.cache
def _processor() -> str:
    """Returns the processor's name, with its family and model since a virtual one's is vague."""
    description = pathlib.Path("/proc/cpuinfo")
    first_core = description.read_text().partition("\n\n")[0] if description.exists() else ""
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", first_core, re.MULTILINE))
    if {"model name", "cpu family", "model"} <= fields.keys():
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()


def warn_of_idle_accelerator() -> None:
    """Warns if JAX has fallen back to the CPU, as it does when a device's plugin is missing."""
    if jax.default_backend() != "cpu":
        return
    for name, extra in _installed_accelerators():
        remedy = f"pip install 'jax[{extra}]=={jax.__version__}', and start Python again"
        if jax.config.values["jax_platforms"] == "cpu":
            remedy = "unset JAX_PLATFORMS"
        warn(f"this machine has {name}, but JAX runs on the CPU; to use it, {remedy}", stacklevel=2)


def _installed_accelerators(root: pathlib.Path = pathlib.Path("/")) -> list[tuple[str, str]]:
    """Returns each kind of accelerator that Linux shows, with JAX's extra for it."""
    found = []
    if any((root / "dev" / name).exists() for name in ("nvidia0", "nvidiactl", "dxg")):
        found.append(("an NVIDIA GPU", "cuda12"))
    for vendor in root.glob("sys/bus/pci/devices/*/vendor"):
        is_googles = vendor.read_text().strip() == _GOOGLE_PCI_VENDOR
        if is_googles and vendor.with_name("device").read_text().strip() in _TPU_PCI_DEVICES:
            return [*found, ("a TPU", "tpu")]
    return found
