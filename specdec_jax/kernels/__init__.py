"""The matrix product, attention and the cache write, for each backend."""

import os

import jax

from specdec_jax.errors import require
from specdec_jax.kernels.cpu import ROUNDING, CpuKernels, instruction_sets
from specdec_jax.kernels.protocol import Kernels
from specdec_jax.kernels.xla import XlaKernels


def choose_kernels(
    dtype: str = "float32", name: str | None = None, split: bool = False, bulk: bool = False
) -> Kernels:
    """Returns the fastest kernels, or the one that is named here or in `SPECDEC_KERNELS`.

    A model that is `split` over the mesh's `model` axis needs XLA's own operations. Rounding inputs
    to bfloat16 doubles the speed of 32 rows and slows a few rows, so it is used only in `bulk`.
    """
    paths = [*(instruction_sets() if jax.default_backend() == "cpu" else ()), "xla"]
    best = next(path for path in paths if path != ROUNDING or (bulk and dtype == "bfloat16"))
    path = name or os.environ.get("SPECDEC_KERNELS") or best
    asker = "--kernels" if name else "SPECDEC_KERNELS"
    require(path in paths, f"{asker} is {path!r}, but this machine has: {', '.join(paths)}")
    return XlaKernels(dtype) if split or path == "xla" else CpuKernels(path)
