"""From source text to a saved drafter: distil, train, save, measure."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from specdec_jax.data.stored import read_record, write_record
from specdec_jax.data.text import read_rows
from specdec_jax.decoding.batching import batch_rows
from specdec_jax.decoding.engine import Decoded, Engine
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.pretrained import Pretrained
from specdec_jax.drafters.storage import Card, holds_drafter, load_drafter, save_drafter
from specdec_jax.errors import require
from specdec_jax.training.config import TrainConfig
from specdec_jax.training.distill import distill
from specdec_jax.training.trainer import Spent, fit, new_network

# Covers run.json and the checkpoints beside it.
RUN_FORMAT_VERSION = 1
_RUN = "run.json"
_MOST_HELD_OUT = 256
# These may differ when a run resumes. The model and the input are compared by their content.
_FREE = {
    "output",
    "model",
    "input",
    "field",
    "minutes",
    "steps",
    "learning_rate",
    "distill_batch_size",
}


@dataclasses.dataclass(frozen=True)
class Report:
    lines: int
    held_out: int
    spent: Spent
    tokens_per_step: float
    kernels: str


def train(config: TrainConfig) -> Report:
    folder = config.output
    require(
        not folder.exists() or (folder / _RUN).exists() or not any(folder.iterdir()),
        f"{folder} holds other files; give --output a new or empty folder",
    )
    require(
        not holds_drafter(folder) or any(folder.glob("checkpoints/*/*")),
        f"{folder} holds a finished drafter with no checkpoints to train on from; "
        "give --output a new folder",
    )
    lines = list(dict.fromkeys(filter(None, read_rows(config.input, config.field))))
    require(len(lines) >= 2, f"training needs at least 2 different lines, and got {len(lines)}")
    model = Pretrained.load(config.model)
    verifier, rules = model.verifier, model.rules(config.decoding)
    sources = [encoded.ids for encoded in model.encode(lines, config.decoding)]
    fingerprint = verifier.fingerprint()
    settings = {name: value for name, value in vars(config).items() if name not in _FREE}
    digest = hashlib.sha256(json.dumps(lines).encode()).hexdigest()[:16]
    _claim(folder, settings | {"model": fingerprint, "input": digest})

    sources = [sources[i] for i in np.random.default_rng(config.seed).permutation(len(sources))]
    count = min(_MOST_HELD_OUT, max(1, len(sources) // 20))
    held_out, training = sources[:count], sources[count:]
    corpus = distill(verifier, rules, training, config.distill_batch_size, folder / "distilled")
    network = new_network(config, verifier, corpus)
    spent = fit(config, network, verifier, corpus, folder / "checkpoints")
    save_drafter(folder, Card(config.model, fingerprint, config.prefix, network.config), network)

    engine = Engine(verifier, load_drafter(folder, config.model, verifier))
    speed = _tokens_per_step(engine, held_out, Policy(rules, k=config.block_size))
    return Report(len(training), count, spent, speed, verifier.kernels.name)


def _claim(folder: Path, settings: dict[str, Any]) -> None:
    """Marks the folder as this run's, or checks that it is."""
    path = folder / _RUN
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_record(path, RUN_FORMAT_VERSION, settings)
    changes = [
        f"--{name.replace('_', '-')} was {old!r} and is now {settings.get(name)!r}"
        for name, old in read_record(path, RUN_FORMAT_VERSION).items()
        if old != settings.get(name)
    ]
    require(
        not changes,
        f"{folder} holds another run ({'; '.join(changes)}); give --output a new folder",
    )


def _tokens_per_step(engine: Engine, sources: list[list[int]], policy: Policy) -> float:
    rows = batch_rows(len(sources), 8)
    results: list[Decoded] = []
    for first in tqdm(range(0, len(sources), rows), desc="held-out lines", unit="batch"):
        results += engine.decode(sources[first : first + rows], policy, rows)
    return sum(len(result.ids) for result in results) / sum(result.steps for result in results)
