"""Describes TPUs and GPUs that are not present, so that their compilers can target them."""

import dataclasses
import re
from typing import Any, NamedTuple

from specdec_jax.errors import explained, require


class Gpu(NamedTuple):
    """NVIDIA's published figures."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    cores: int  # This and the next two are of one multiprocessor.
    threads: int
    shared_kib: int
    gigahertz: float
    l2_mib: int
    gigabytes_a_second: int
    gib: int


GPUS = {
    "t4": Gpu("Tesla T4", (7, 5), 40, 64, 1024, 64, 1.59, 4, 320, 15),
    "l4": Gpu("NVIDIA L4", (8, 9), 58, 128, 1536, 100, 2.04, 48, 300, 22),
    "a100": Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, 164, 1.41, 40, 1555, 39),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 228, 1.98, 50, 3352, 79),
}
TPU_GIB = {"v4": 32, "v5e": 16, "v5p": 95, "v6e": 32}
GPU_MEMORY_FRACTION = 0.75  # JAX takes this fraction of a GPU's memory unless it is told otherwise.


@dataclasses.dataclass(frozen=True)
class Topology:
    name: str  # This is like v5e:8x8 or h100:8.

    def __post_init__(self) -> None:
        tpus, gpus = "|".join(TPU_GIB), "|".join(GPUS)
        require(
            re.fullmatch(rf"({tpus}):\d+(x\d+)+|({gpus}):[1-9]\d{{0,3}}", self.name),
            f"--topology takes the form v5e:8x8, for {', '.join(TPU_GIB)}, or the form h100:8, for "
            f"{', '.join(GPUS)}; not {self.name!r}",
        )

    @property
    def gpu(self) -> Gpu | None:
        return GPUS.get(self.name.partition(":")[0])

    @property
    def chip_bytes(self) -> int:
        gib = (
            self.gpu.gib * GPU_MEMORY_FRACTION if self.gpu else TPU_GIB[self.name.partition(":")[0]]
        )
        return int(gib * 2**30)

    def devices(self) -> list[Any]:
        import jax
        from jax.experimental import topologies

        if not self.gpu:
            with explained(f"the TPU compiler does not know the slice {self.name}"):
                return topologies.get_topology_desc(self.name, platform="tpu").devices
        jax.devices()  # This loads the plugin.
        options = {
            "target_config": _described(self.gpu),
            "topology": f"1x1x{self.name.split(':')[1]}",
        }
        with explained("the GPU compiler does not load"):
            return topologies.get_topology_desc(self.name, "cuda", **options).devices


def _described(gpu: Gpu) -> str:
    """Returns a GPU's description as the text of XLA's GpuTargetConfigProto."""
    (major, minor), shared = gpu.capability, gpu.shared_kib * 1024
    fields = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        "core_count": gpu.multiprocessors,
        "fpus_per_core": gpu.cores,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": gpu.gib << 30,
        "memory_bandwidth": gpu.gigabytes_a_second * 10**9,
        "l2_cache_size": gpu.l2_mib << 20,
        "shared_memory_per_core": shared,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared - 1024 if major >= 8 else shared,
        "threads_per_core_limit": gpu.threads,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
        **{"block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 65535, "block_dim_limit_z": 65535},
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{gpu.name}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {device} }}"
    )
