"""Distils source text into a folder of shards: the verifier's outputs, to train a drafter on."""

import concurrent.futures
import dataclasses
import hashlib
import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from specdec_jax.checkpoints.model import LoadedModel
from specdec_jax.checkpoints.spec import source_limit
from specdec_jax.drafters.kinds import recorded_width
from specdec_jax.engine import hosts
from specdec_jax.errors import option, require
from specdec_jax.files.examples import Example
from specdec_jax.files.paths import Path, is_remote
from specdec_jax.functional.rules import Rules
from specdec_jax.inputs.sources import SourceEncoder
from specdec_jax.job.progress import progress_bar, say
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.options.training import DistillConfig
from specdec_jax.sharding import HostPart
from specdec_jax.training import records
from specdec_jax.training.claim import claimed
from specdec_jax.training.data.sample import Spool, affordable
from specdec_jax.training.data.shards import Shard, write_shard
from specdec_jax.training.data.teacher import Teacher
from specdec_jax.training.migrations import recorded_source_limit, stripped
from specdec_jax.training.prefix import source_encoder, with_prefix
from specdec_jax.training.records import DATA, RUN, Manifest, shard_path

# A shard closes at this many source tokens: for t5-small, 2,000 sentences and 200 MB.
# Resuming finds shards by number, so a change here needs a new format version.
_SHARD_TOKENS = 65_536
_BYTES_PER_VALUE = 2  # States are stored in float16.


class _Window(NamedTuple):
    """The sources of one shard."""

    number: int
    missing: bool  # Whether the shard has yet to be written.
    sources: list[list[int]]


class _Digest:
    """A digest of the sources' ids, by which a record knows its input."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, source: Sequence[int]) -> None:
        self._hash.update(json.dumps(source).encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


@dataclasses.dataclass
class _Survey:
    """The size of the input, and of the part that is not distilled yet."""

    digest: str = ""
    lines: int = 0
    shards: int = 0
    missing: int = 0  # The lines that are not distilled yet.
    missing_vectors: int = 0  # The hidden states that those would store, each of the model's width.


def distill(
    config: DistillConfig,
    model: LoadedModel,
    examples: Iterable[Example],
    folder: Path,
    deadline: float | None = None,
) -> Manifest:
    """Writes the shards that `folder` lacks.

    With a `deadline` by `time.monotonic`, new data is of as large a sample as can be done by then.
    """
    config = with_prefix(config, model, records.recorded(folder, DATA))
    options = _options(config, model, folder)
    encoder = source_encoder(model, options)
    say("reading and checking the input")
    # The whole input is checked before hours go into it, and standard input can be read only once.
    with claimed(folder, DATA), tempfile.TemporaryFile("w+") as file:
        spool = Spool((each for each in examples if str(each.source).strip()), file)
        earlier = records.recorded(folder, DATA)
        if not earlier:
            encoder.require_target_language()
        spool.strips = _began_stripped(
            earlier or records.recorded(config.output, RUN), spool, encoder
        )
        for example in spool.sample(None):
            encoder.check_length(example)
        width = _stored_width(config, model, folder)

        def teacher_for(width: int) -> Teacher:
            return Teacher(model, options, width, config.distill_batch_size, spool.count)

        size = earlier.get("sample")
        if deadline and not earlier:
            size = affordable(
                teacher_for(width), spool, lambda example: encoder.encode(example).ids, deadline
            )
        with tempfile.TemporaryFile("w+") as windows:
            sources = (tuple(source.ids) for source in encoder.encode_all(spool.sample(size)))
            survey = _survey(sources, folder, model.policy(options).rules, windows)
            needed = survey.missing_vectors * width * _BYTES_PER_VALUE
            may_recompute = width and not earlier and config.states == "auto"
            if may_recompute and hosts.maximum(2 * needed > _free_bytes(folder)):
                width = needed = 0
            manifest = _manifest(config, options, model, survey, bool(width), size)
            records.check(config.output, RUN, {"input": survey.digest})
            records.check(folder, DATA, vars(manifest))
            require(
                needed <= _free_bytes(folder),
                f"distilling needs about {needed / 1e9:.1f} GB in {folder}, and "
                f"{_free_bytes(folder) / 1e9:.1f} GB is free; use another disk, "
                f"or {option('states', 'recomputed')}",
            )
            hosts.once(lambda: records.write(folder, DATA, vars(manifest)))
            if size:
                say(f"the time allows a random {size} of the {spool.count} lines")
            windows.seek(0)
            done = survey.lines - survey.missing
            with progress_bar("distilling", survey.lines, initial=done, unit="line") as bar:
                listed = (_Window(*json.loads(line)) for line in windows)
                _write_shards(
                    teacher_for(width), listed, model.layout.host_part, folder, bar.update
                )
        hosts.wait()
    return manifest


def _stored_width(config: DistillConfig, model: LoadedModel, folder: Path) -> int:
    """Returns the width of the states to store, or 0 if the data holds token ids alone."""
    width = recorded_width(config.kind, model.config.width)
    if not width or width != model.config.encoder.layer.width:  # No drafter could read those.
        return 0
    if records.recorded(folder, DATA):
        states = "stored" if Manifest.read(folder).states else "recomputed"
        require(
            config.states in ("auto", states),
            f"{folder} holds {DATA.what} (--states was {states!r} and is now {config.states!r}); "
            "give --output a new folder",
        )
    elif config.states == "auto":
        # An accelerator computes the states again faster than a host could read them.
        on_cpu = model.layout.mesh.devices.flat[0].platform == "cpu"
        states = "stored" if on_cpu else "recomputed"
    else:
        states = config.states
    return width if states == "stored" else 0


def _began_stripped(record: dict[str, Any], spool: Spool, encoder: SourceEncoder) -> bool:
    """Returns whether the record is of these sources without the white space at their ends."""
    if not record or all(each.source == str(each.source).strip() for each in spool.sample(None)):
        return False
    digest = _Digest()
    for example in stripped(spool.sample(record.get("sample"))):
        digest.add(encoder.encode(example).ids)
    return str(digest) == record.get("input")


def _options(config: DistillConfig, model: LoadedModel, folder: Path) -> DecodeOptions:
    """Returns the options to decode with. Resumed data keeps the source limit that it had."""
    limit = config.max_source_tokens
    if not limit and (earlier := records.recorded(folder, DATA)):
        limit = recorded_source_limit(earlier, model.config.max_positions)
    return dataclasses.replace(config.decoding, max_source_tokens=limit)


def _manifest(
    config: DistillConfig,
    options: DecodeOptions,
    model: LoadedModel,
    survey: _Survey,
    states: bool,
    sample: int | None,
) -> Manifest:
    lines = survey.lines
    require(lines >= 2, f"training needs at least 2 different lines, and got {lines}")
    require(len({*hosts.all_gather([survey.digest])}) == 1, "the input differs between the hosts")
    return Manifest(
        **{name: getattr(config, name) for name in Manifest.SETTINGS},
        model=config.model,
        kind=config.kind,
        **model.identity.recorded,
        max_source_tokens=source_limit(model.config, options) if options.cuts_sources else None,
        input=survey.digest,
        lines=lines,
        shards=survey.shards,
        states=states,
        sample=sample,
    )


def _write_shards(
    teacher: Teacher,
    windows: Iterator[_Window],
    host_part: HostPart,
    folder: Path,
    count: Callable[[int], object],
) -> None:
    """Distils the missing shards, and calls `count` with the lines that are done.

    In each round every host takes a window. It writes one shard while it decodes the next.
    """
    missing = (window for window in windows if window.missing)
    with concurrent.futures.ThreadPoolExecutor(1) as writer:
        writing = None
        while taken := list(itertools.islice(missing, host_part.count)):
            local = (
                taken[host_part.index] if host_part.index < len(taken) else _Window(-1, False, [])
            )
            sentences = {}
            for index, sentence in teacher.decode(local.sources):
                sentences[index] = sentence
                count(1)
            if writing:
                writing.result()
            if sentences and host_part.leads:
                ordered = [sentences[index] for index in sorted(sentences)]
                writing = writer.submit(write_shard, shard_path(folder, local.number), ordered)
                del ordered
            count(sum(len(other.sources) for other in taken if other is not local))
        if writing:
            writing.result()


def _survey(
    sources: Iterable[tuple[int, ...]], folder: Path, rules: Rules, spool: IO[str]
) -> _Survey:
    """Counts the input, and writes its windows to `spool`."""
    survey, digest = _Survey(), _Digest()

    def digested() -> Iterator[tuple[int, ...]]:
        for source in sources:
            digest.add(source)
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
    survey.digest = str(digest)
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


def _free_bytes(folder: Path) -> float:
    return math.inf if is_remote(folder) else shutil.disk_usage(folder).free
