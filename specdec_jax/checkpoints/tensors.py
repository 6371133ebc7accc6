"""A checkpoint's stored tensors by name, from safetensors or from torch's own files."""

import contextlib
import functools
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
import safetensors

from specdec_jax.checkpoints.repository import Repository
from specdec_jax.checkpoints.torch_file import TorchFile
from specdec_jax.errors import explained
from specdec_jax.files.encoding import read_json
from specdec_jax.files.paths import Path, local_copy

# Each tensor is read when its function is called, so a host never holds the whole model.
Tensors = dict[str, Callable[[], np.ndarray]]


def read_tensors(repository: Repository, filenames: Sequence[str]) -> Tensors:
    """Returns the tensors of the first of `filenames` that exists, as one file or in shards."""
    for filename in filenames:
        if single := repository.find(filename):
            return _in_file(local_copy(single), filename)
        if index := repository.find(f"{filename}.index.json"):
            parts = (_in_file(local_copy(repository.file(name)), name) for name in shards_in(index))
            return {name: read for part in parts for name, read in part.items()}
    raise repository.lacks(" or ".join(filenames))


def shards_in(index: Path) -> list[str]:
    with explained(f"{index} is not an index of shards"):
        return sorted(set(read_json(index)["weight_map"].values()))


def _in_file(path: pathlib.Path, filename: str) -> Tensors:
    with explained(f"cannot read {path}"):
        pickled = None if filename.endswith(".safetensors") else TorchFile(path)

    @contextlib.contextmanager
    def opened() -> Iterator[Any]:
        with explained(f"cannot read {path}"):
            if pickled:
                yield pickled
                return
            # Closing the file each time lets go of its mapped pages, which count as our memory.
            with safetensors.safe_open(path, "numpy") as file:
                yield file

    def read(name: str) -> np.ndarray:
        with opened() as file:
            return file.get_tensor(name)

    with opened() as file:
        return {name: functools.partial(read, name) for name in file.keys()}  # noqa: SIM118
