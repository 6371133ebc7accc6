"""Writes what `torch.save` does for a dictionary of tensors, with no torch."""

import io
import pickle
import struct
import sys
import types
import zipfile
from unittest import mock


def _rebuild_tensor_v2():
    """Only its name is pickled."""


class FloatStorage:
    def __init__(self, key, size):
        self.key, self.size = key, size


_rebuild_tensor_v2.__module__, FloatStorage.__module__ = "torch._utils", "torch"
_TORCH = types.SimpleNamespace(_rebuild_tensor_v2=_rebuild_tensor_v2, FloatStorage=FloatStorage)


class _Tensor:
    """It is stored transposed, so that its strides matter."""

    def __init__(self, key, array):
        self.key, self.array = key, array

    def __reduce__(self):
        strides = tuple(step // 4 for step in self.array.T.copy().T.strides)
        storage = FloatStorage(self.key, self.array.size)
        return _rebuild_tensor_v2, (storage, 0, self.array.shape, strides, False, {})


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        if isinstance(value, FloatStorage):
            return "storage", FloatStorage, value.key, "cpu", value.size


def save(path, arrays, zipped=True, **others):
    tensors = {name: _Tensor(str(key), arrays[name]) for key, name in enumerate(arrays)}
    data = {tensor.key: tensor.array.T.tobytes() for tensor in tensors.values()}
    pickled = io.BytesIO()
    with mock.patch.dict(sys.modules, {"torch": _TORCH, "torch._utils": _TORCH}):
        _Pickler(pickled, 2).dump(tensors | others)
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickled.getvalue())
            archive.writestr("archive/version", "3")
            for key, values in data.items():
                archive.writestr(f"archive/data/{key}", values)
        return
    order = sorted(data, reverse=True)
    parts = [pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {})]
    parts += [pickled.getvalue(), pickle.dumps(order, 2)]
    parts += [struct.pack("<q", len(data[key]) // 4) + data[key] for key in order]
    path.write_bytes(b"".join(parts))
