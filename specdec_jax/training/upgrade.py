"""Brings a run of format 1 to the present one."""

import hashlib
import json
from collections.abc import Iterable

from specdec_jax import hosts
from specdec_jax.data.paths import Path, matching
from specdec_jax.data.stored import read_record
from specdec_jax.training.checkpoints import Checkpoints, has_checkpoint
from specdec_jax.training.records import OWN_DATA, RUN, V1_SHARDS, check, recorded, write

_SHAPE = ("block_size", "width", "depth", "heads", "mlp_dim", "head_depth", "copying")


def upgrade_run(folder: Path, texts: Iterable[str], verifier_width: int) -> Iterable[str]:
    """Hands back the run's input. An interrupted upgrade can be run again."""
    path, data = folder / RUN.file, folder / OWN_DATA
    if not path.exists() or read_record(path, RUN.version)[1] > 1:
        return texts
    lines, values = list(dict.fromkeys(texts)), recorded(folder, RUN)
    digest = hashlib.sha256(json.dumps(lines).encode()).hexdigest()[:16]
    check(folder, RUN, {"input": digest})
    del values["input"]
    if has_checkpoint(folder):
        with Checkpoints.open(folder) as checkpoints:
            shortlist = checkpoints.shapes()["frozen.shortlist.value"]
        values["network"] = {name: values[name] for name in _SHAPE} | {
            "verifier_width": verifier_width,
            "shortlist": shortlist.shape[0],
        }

    def rewrite() -> None:
        for shard in matching(data, "[0-9]*.safetensors"):
            shard.rename(shard.with_name(V1_SHARDS.replace("*", shard.stem)))
        write(folder, RUN, values)

    hosts.once(rewrite)
    return lines
