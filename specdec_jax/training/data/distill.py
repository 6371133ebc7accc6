"""From source text to a folder of distilled shards, a window of the input at a time."""

import concurrent.futures
import dataclasses
import hashlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from tqdm.auto import tqdm

from specdec_jax import hosts
from specdec_jax.data.paths import Path, is_remote
from specdec_jax.decoding.rules import Rules
from specdec_jax.drafters.kinds import recorded_width
from specdec_jax.errors import require
from specdec_jax.options import DecodeOptions
from specdec_jax.pretrained import Pretrained, source_limit
from specdec_jax.sharding import Share
from specdec_jax.training import records
from specdec_jax.training.claim import claimed
from specdec_jax.training.data.shards import Shard, write_shard
from specdec_jax.training.data.teacher import Teacher
from specdec_jax.training.records import DATA, RUN, Manifest, shard_path
from specdec_jax.training_options import DistillConfig

# A shard closes at this many source tokens: for t5-small, 2,000 sentences and 200 MB.
# Resuming finds shards by number, so a change here needs a new format version.
_SHARD_TOKENS = 65_536
_VERSION_2_LIMIT = 1024  # where that version cut the sources of a model with no position table


class _Window(NamedTuple):
    number: int
    missing: bool  # whether it has no shard yet
    sources: list[list[int]]


@dataclasses.dataclass
class _Survey:
    digest: str = ""
    lines: int = 0
    shards: int = 0
    missing: int = 0  # lines
    missing_vectors: int = 0  # of the model's width


def distill(
    config: DistillConfig, model: Pretrained, texts: Iterable[str], folder: Path
) -> Manifest:
    """Writes the shards that `folder` lacks."""
    with claimed(folder, DATA):
        return _distill(config, model, texts, folder)


def _options(config: DistillConfig, model: Pretrained, folder: Path) -> DecodeOptions:
    """Data that is being resumed goes on cutting its sources where it began to."""
    limit = config.max_source_tokens
    if not limit and (earlier := records.recorded(folder, DATA)):
        limit = earlier.get("max_source_tokens", model.config.max_positions or _VERSION_2_LIMIT)
    return dataclasses.replace(config.decoding, max_source_tokens=limit)


def _distill(
    config: DistillConfig, model: Pretrained, texts: Iterable[str], folder: Path
) -> Manifest:
    options, layout = _options(config, model, folder), model.layout
    width = recorded_width(config.kind, model.config.width)
    sources = (tuple(source.ids) for source in model.encode(texts, options))
    # The whole input is checked before hours go into it, and standard input can be read only once.
    with tempfile.TemporaryFile("w+") as spool:
        survey = _survey(sources, folder, model.policy(options).rules, spool)
        require(
            survey.lines >= 2, f"training needs at least 2 different lines, and got {survey.lines}"
        )
        require(len({*hosts.pooled([survey.digest])}) == 1, "the input differs between the hosts")
        manifest = Manifest(
            **{name: getattr(config, name) for name in Manifest.SETTINGS},
            model=config.model,
            kind=config.kind,
            **vars(model.identity),
            max_source_tokens=source_limit(model.config, options) if options.cuts_sources else None,
            input=survey.digest,
            lines=survey.lines,
            shards=survey.shards,
        )
        records.check(config.output, RUN, {"input": survey.digest})
        records.check(folder, DATA, vars(manifest))
        _check_room(folder, survey.missing_vectors * width * 2)
        hosts.once(lambda: records.write(folder, DATA, vars(manifest)))

        teacher = Teacher(model, options, width, config.distill_batch_size, survey.lines)
        spool.seek(0)
        done, quiet = survey.lines - survey.missing, not hosts.is_first()
        bar = tqdm(None, "distilling", survey.lines, initial=done, unit="line", disable=quiet)
        with bar:
            windows = (_Window(*json.loads(line)) for line in spool)
            _write_shards(teacher, windows, layout.share, folder, bar.update)
    hosts.wait()
    return manifest


def _write_shards(
    teacher: Teacher,
    windows: Iterator[_Window],
    share: Share,
    folder: Path,
    count: Callable[[int], object],
) -> None:
    """In each round every host takes a window. It writes one shard while it decodes the next."""
    missing = (window for window in windows if window.missing)
    with concurrent.futures.ThreadPoolExecutor(1) as writer:
        writing: concurrent.futures.Future[object] = writer.submit(int)
        while taken := list(itertools.islice(missing, share.count)):
            own = taken[share.index] if share.index < len(taken) else _Window(-1, False, [])
            sentences = {}
            for index, sentence in teacher.decode(own.sources):
                sentences[index] = sentence
                count(1)
            writing.result()
            if sentences and share.leads:
                ordered = [sentences[index] for index in sorted(sentences)]
                writing = writer.submit(write_shard, shard_path(folder, own.number), ordered)
                del ordered
            count(sum(len(other.sources) for other in taken if other is not own))
        writing.result()


def _survey(
    sources: Iterable[tuple[int, ...]], folder: Path, rules: Rules, spool: IO[str]
) -> _Survey:
    """Counts the input, and writes its windows to `spool`."""
    survey, digest = _Survey(), hashlib.sha256()

    def digested() -> Iterator[tuple[int, ...]]:
        for source in sources:
            digest.update(json.dumps(source).encode())
            yield source

    for window in _windows(digested()):
        path = shard_path(folder, survey.shards)
        # A bucket's shard is taken on trust, since looking would download it.
        there = path.exists() and (is_remote(path) or len(Shard(path).lengths) == len(window))
        print(json.dumps([survey.shards, not there, window]), file=spool)
        if not there:
            survey.missing += len(window)
            # This guesses that an output is as long as its source, up to the cap.
            survey.missing_vectors += sum(n + 2 * min(n, rules.cap(n)) for n in map(len, window))
        survey.lines += len(window)
        survey.shards += 1
    survey.digest = digest.hexdigest()[:16]
    return survey


def _windows(sources: Iterable[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """Cuts the sources into one list for each shard, in order and without repeats."""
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
    if is_remote(folder):
        return
    free = shutil.disk_usage(folder).free
    require(
        needed <= free,
        f"distilling needs about {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB is "
        "free; use fewer lines or another disk",
    )
