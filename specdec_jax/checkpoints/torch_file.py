"""Reads the tensors of a `pytorch_model.bin` without torch, and without running any of its code.

Such a file is a pickle that says where each tensor's bytes are. Since torch 1.6 the pickle and the
bytes are the members of a zip archive. Before that, they follow one another.
"""

import collections
import math
import pathlib
import pickle
import struct
import zipfile
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from specdec_jax.errors import require

_TYPES = {
    "Double": np.float64,
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": ml_dtypes.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}
_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C  # A file in the older format starts with this.


class _Storage(NamedTuple):
    kind: str  # This is a key of _TYPES.
    key: str
    size: int  # This is in elements.


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int  # This and the strides are in elements.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorsOnly(pickle.Unpickler):
    """A pickle can call only what `find_class` gives it, and that builds plain records."""

    def __init__(self, file: IO[bytes], path: pathlib.Path):
        super().__init__(file)
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *fields: _Tensor(*fields[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        kind = name.removesuffix("Storage")
        require(
            module in ("torch", "torch.cuda") and kind in _TYPES and kind != name,
            f"{self._path} is refused: it names {module}.{name}, and only tensors may be in it",
        )
        return kind

    def persistent_load(self, fields: Any) -> _Storage:
        _, kind, key, _, size, *view = fields
        require(not any(view), f"{self._path} is from a release of torch before 0.4")
        return self.storages.setdefault(key, _Storage(kind, key, size))


class TorchFile:
    def __init__(self, path: pathlib.Path):
        self._path = path
        with path.open("rb") as file:
            zipped = file.read(4) == b"PK\3\4"
            file.seek(0)
            stored, self._starts = self._read_zip(file) if zipped else self._read_older(file)
        self._tensors = {name: part for name, part in stored.items() if isinstance(part, _Tensor)}

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_tensor(self, name: str) -> np.ndarray:
        storage, offset, shape, strides = self._tensors[name]
        dtype = np.dtype(_TYPES[storage.kind])
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        require(
            offset >= 0 and max(offset + span, math.prod(shape)) <= storage.size,
            f"{self._path} is damaged: {name} is larger than its data",
        )
        start = self._starts[storage.key] + offset * dtype.itemsize
        data = np.fromfile(self._path, np.uint8, span * dtype.itemsize, offset=start)
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ascontiguousarray(np.ndarray(shape, dtype, data, strides=steps))

    def _read_zip(self, file: IO[bytes]) -> tuple[Any, dict[str, int]]:
        """Returns the pickle's value, and where in the file each storage's bytes start."""
        starts = {}
        with zipfile.ZipFile(file) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            with archive.open(members["data.pkl"]) as pickled:
                reader = _TensorsOnly(pickled, self._path)
                stored = reader.load()
        for key in reader.storages:
            member = members[f"data/{key}"]
            require(not member.compress_type, f"{self._path} is compressed, as torch's are not")
            # A member's header is 30 bytes, ending in the sizes of the two fields that follow it.
            file.seek(member.header_offset + 26)
            starts[key] = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        return stored, starts

    def _read_older(self, file: IO[bytes]) -> tuple[Any, dict[str, int]]:
        """Does the same for the older format, which starts with five pickles.

        They are a magic number, a version, the machine's details, the value, and the storages'
        order.
        """
        readers = [_TensorsOnly(file, self._path) for _ in range(5)]
        require(readers[0].load() == _MAGIC_NUMBER, f"{self._path} was not saved by torch")
        _, _, stored, order = (reader.load() for reader in readers[1:])
        starts, end = {}, file.tell()
        for key in order:
            storage, starts[key] = readers[3].storages[key], end + 8  # Its size comes first.
            end = starts[key] + storage.size * np.dtype(_TYPES[storage.kind]).itemsize
        require(end <= self._path.stat().st_size, f"{self._path} is cut short")
        return stored, starts
