"""Brings a run of format 1 to the present one."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from specdec_jax.data.stored import read_record, write_record
from specdec_jax.training.records import OWN_DATA, RUN, V1_SHARDS, check, recorded
from specdec_jax.training.shards import Shard

_SHAPE = ("block_size", "width", "depth", "heads", "mlp_dim", "head_depth", "copying")


def upgrade_run(folder: Path, texts: Iterable[str], verifier_width: int) -> Iterable[str]:
    """Hands back the run's input. An interrupted upgrade can be run again."""
    path, data = folder / RUN.file, folder / OWN_DATA
    if not path.exists() or read_record(path, RUN.version)[1] > 1:
        return texts
    lines, values = list(dict.fromkeys(texts)), recorded(folder, RUN)
    digest = hashlib.sha256(json.dumps(lines).encode()).hexdigest()[:16]
    check(folder, RUN, {"input": digest}, free=())
    del values["input"]
    for shard in list(data.glob("[0-9]*.safetensors")):
        shard.rename(shard.with_name(V1_SHARDS.replace("*", shard.stem)))
    if shards := list(data.glob(V1_SHARDS)):
        tokens = np.unique(np.concatenate([ids for s in shards for ids in Shard(s).outputs()]))
        values["network"] = {name: values[name] for name in _SHAPE} | {
            "verifier_width": verifier_width,
            "shortlist": min(values["shortlist"], len(tokens)),
        }
    write_record(path, RUN.version, values)
    return lines
