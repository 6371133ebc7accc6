"""From source text to a folder of distilled shards, a window of the input at a time."""

import dataclasses
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from tqdm.auto import tqdm

from specdec_jax.decoding.batching import batch_rows
from specdec_jax.decoding.beam import Beam
from specdec_jax.decoding.pretrained import Pretrained
from specdec_jax.errors import require
from specdec_jax.training.config import DistillConfig
from specdec_jax.training.records import (
    DATA,
    RUN,
    V1_SHARDS,
    Manifest,
    check,
    claim,
    require_ours,
    shard_path,
)
from specdec_jax.training.shards import Shard, write_shard
from specdec_jax.training.teacher import Teacher

# A shard closes at this many source tokens: for t5-small, 2,000 sentences and 200 MB.
# Resuming finds shards by number, so a change here needs a new format version.
_SHARD_TOKENS = 65_536


@dataclasses.dataclass
class _Plan:
    digest: str = ""
    lines: int = 0
    shards: int = 0
    missing: int = 0  # lines
    missing_vectors: int = 0  # of the model's width


def distill(
    config: DistillConfig, model: Pretrained, texts: Iterable[str], folder: Path
) -> Manifest:
    """Writes the shards that `folder` lacks."""
    require_ours(folder, DATA.file, V1_SHARDS)
    rules, beam = model.rules(config.decoding), Beam(config.num_beams, config.length_penalty)
    teacher = Teacher(model.verifier, rules, beam, keep_states=config.kind == "attached")
    sources = (tuple(source.ids) for source in model.encode(texts, config.decoding))
    # The whole input is checked before hours go into it, and standard input can be read only once.
    with tempfile.TemporaryFile("w+") as spool:
        plan = _plan(sources, folder, rules.max_new_tokens, spool)
        require(plan.lines >= 2, f"training needs at least 2 different lines, and got {plan.lines}")
        settings = {name: getattr(config, name) for name in Manifest.SETTINGS}
        manifest = Manifest(
            **settings,
            model=config.model,
            kind=config.kind,
            fingerprint=model.verifier.fingerprint(),
            input=plan.digest,
            lines=plan.lines,
            shards=plan.shards,
        )
        check(config.output, RUN, {"input": plan.digest}, free=())
        _check_room(folder, plan.missing_vectors * teacher.width * 2)
        claim(folder, DATA, vars(manifest), free={"model", "lines", "shards"})

        rows, done = batch_rows(plan.lines, config.distill_batch_size), plan.lines - plan.missing
        spool.seek(0)
        with tqdm(desc="distilling", total=plan.lines, initial=done, unit="line") as bar:
            for number, window in map(json.loads, spool):
                sentences = {}
                for index, sentence in teacher.decode(window, rows):
                    sentences[index] = sentence
                    bar.update()
                write_shard(shard_path(folder, number), [sentences[i] for i in range(len(window))])
    return manifest


def _plan(sources: Iterable[tuple[int, ...]], folder: Path, cap: int, spool: IO[str]) -> _Plan:
    """Counts the input, and spools the windows that have no shard yet."""
    # Format 1 sorted the whole input by length. Its shards stay, and their lines are passed over.
    earlier = {
        tuple(source.tolist())
        for path in folder.glob(V1_SHARDS)
        for source in Shard(path).sources()
    }
    plan, digest = _Plan(lines=len(earlier)), hashlib.sha256()

    def fresh() -> Iterator[tuple[int, ...]]:
        for source in sources:
            digest.update(json.dumps(source).encode())
            if source not in earlier:
                yield source

    for window in _windows(fresh()):
        path = shard_path(folder, plan.shards)
        if not path.exists() or len(Shard(path).lengths) != len(window):
            print(json.dumps([plan.shards, window]), file=spool)
            plan.missing += len(window)
            # A guess that an output is as long as its source, up to the cap.
            plan.missing_vectors += sum(len(ids) + 2 * min(len(ids), cap) for ids in window)
        plan.lines += len(window)
        plan.shards += 1
    plan.digest = digest.hexdigest()[:16]
    return plan


def _windows(sources: Iterable[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """Runs of sources in input order, each without repeats."""
    window: dict[tuple[int, ...], None] = {}
    tokens = 0
    for source in sources:
        if tokens >= _SHARD_TOKENS:
            yield list(window)
            window, tokens = {}, 0
        window[source] = None
        tokens += len(source)
    if window:
        yield list(window)


def _check_room(folder: Path, needed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    require(
        needed <= free,
        f"distilling needs about {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB is "
        "free; use fewer lines or another disk",
    )
