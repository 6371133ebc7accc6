"""The matrix product, attention and the cache write, for each backend."""

import os

import jax

from specdec_jax.errors import require
from specdec_jax.kernels.cpu import ROUNDING, CpuKernels, instruction_sets
from specdec_jax.kernels.protocol import Kernels
from specdec_jax.kernels.xla import XlaKernels


def choose_kernels(dtype: str = "float32", split: bool = False, bulk: bool = False) -> Kernels:
    """The fastest path for the default device, or the one that `SPECDEC_KERNELS` names.

    A model that is `split` over the mesh's `model` axis needs XLA's own operations. Rounding inputs
    to bfloat16 doubles the speed of 32 rows and slows a few rows, so it is used only in `bulk`.
    """
    paths = [*(instruction_sets() if jax.default_backend() == "cpu" else ()), "xla"]
    best = next(path for path in paths if path != ROUNDING or (bulk and dtype == "bfloat16"))
    path = os.environ.get("SPECDEC_KERNELS") or best
    require(path in paths, f"SPECDEC_KERNELS is {path!r}, but this machine has: {', '.join(paths)}")
    return XlaKernels(dtype) if split or path == "xla" else CpuKernels(path)
