"""Reads what a training run wrote."""

import struct

import numpy as np
import orbax.checkpoint as ocp
from tensorboardX.proto.event_pb2 import Event


def scalars(folder):
    """TensorBoard's `{tag: {step: value}}`. A record is a length, a checksum, data, a checksum."""
    found = {}
    for path in sorted((folder / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            for value in event.summary.value:
                found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


def saved_steps(folder):
    return [int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdigit()]


def last_checkpoint(folder):
    """All its arrays but the clock."""
    path = folder / "checkpoints" / str(max(saved_steps(folder))) / "default"
    with ocp.PyTreeCheckpointer() as reader:
        names = reader.metadata(path).item_metadata.tree
        plain = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
        arrays = reader.restore(path, restore_args=plain)
    return {name: array for name, array in arrays.items() if name not in ("seconds", "setup")}
