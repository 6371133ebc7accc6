"""Decode each line of a file."""

import collections
import contextlib
import dataclasses
import itertools
import json
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from tqdm import tqdm

from specdec_jax.cli import resume
from specdec_jax.cli.arguments import Decoding, join_hosts, parse
from specdec_jax.cli.formats import Formatter
from specdec_jax.cli.summary import Summary
from specdec_jax.errors import require
from specdec_jax.files.destinations import check_destination, check_trace
from specdec_jax.files.job_record import JobRecord
from specdec_jax.files.lock import lock_file
from specdec_jax.files.output import open_output
from specdec_jax.files.paths import Path, has_content, same_file
from specdec_jax.files.rows import survey
from specdec_jax.options.decoding import DecodeOptions, HostOptions
from specdec_jax.result import Result, trace_of
from specdec_jax.text.trace import open_page

if TYPE_CHECKING:
    from specdec_jax.runtime.generator import Generator
    from specdec_jax.runtime.job import DecodeJob


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(HostOptions, Decoding):
    output: Path | None = None
    """Where to write one row for each input row. By default standard output."""
    format: Literal["auto", "text", "jsonl", "table"] = "auto"
    """jsonl has every field. auto is jsonl for scores or alternatives, table for CSV, or text."""
    resume: bool = False
    """Keep the rows that this job wrote to --output, and decode the rest."""
    overwrite: bool = False
    """Start again over an --output that is unfinished, or that we did not write."""
    trace: Path | None = None
    """Write an HTML page that shows each step's drafts, accepted and rejected."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.output or not self.resume, "--resume needs --output")
        require(self.output or not self.overwrite, "--overwrite needs --output")
        require(not (self.resume and self.overwrite), "give --resume or --overwrite, not both")
        require(
            (self.rows.repeatable and self.output) or not self.distributed,
            "--distributed needs an --input file and an --output",
        )
        require(not self.trace or self.num_beams == 1, "beam search has no drafts to --trace")
        rich, table = self.logprobs or self.num_return_sequences > 1, self.rows.is_table
        if self.format == "auto":
            object.__setattr__(self, "format", "jsonl" if rich else "table" if table else "text")
        require(self.format == "jsonl" or not rich, "scores and alternatives need --format jsonl")
        require(self.format != "table" or table, "--format table needs a .csv or .tsv --input")

    @property
    def sources(self) -> Any:
        """The input, with the methods of `Rows`."""
        return self.rows

    @property
    def read_files(self) -> list[Path]:
        return [self.input or Path("/dev/stdin"), *self.model_files()]

    def job(self, generator: "Generator", everything: Any, first_text: str) -> "DecodeJob":
        steady = bool(self.output) and self.format == "jsonl"  # resuming must give the same `steps`
        return generator.job(self, everything, steady, first_text)


def main(argv: list[str]) -> None:
    run(parse(Arguments, "decode", __doc__, argv))


def run(args: Arguments, summarize: bool = True) -> None:
    # A file is checked whole before the output is touched. A pipe can be read only once.
    sources = args.sources
    total, checksum = survey(sources) if sources.repeatable else (None, 0)
    writes = join_hosts(args)

    from specdec_jax.runtime import hosts

    require(len({*hosts.pooled([checksum])}) == 1, f"{args.rows} differs between the hosts")
    with contextlib.ExitStack() as stack:
        kept = _claim_outputs(args, stack) if writes else None
        done, has_tail = hosts.highest([kept.count, kept.has_tail] if kept else [0, 0]).tolist()
        generator = args.load()
        record = JobRecord(_settings(args, generator, total, checksum))
        if kept and args.output:
            resume.require_same_job(args.output, record.settings)
        first_text, texts = _peeked(sources.with_pauses())
        job = args.job(generator, sources if sources.repeatable else None, first_text)
        began, summary = time.perf_counter(), Summary(args, generator.model, job)
        texts = _not_done(args, job, texts, kept, done, bool(has_tail))
        rows = stack.enter_context(contextlib.closing(_with_sources(job, texts, done)))
        for source, result in _written(rows, args, record, done, total) if writes else rows:
            summary.add(source, result)
    if writes and summarize:
        print(summary.text(time.perf_counter() - began), file=sys.stderr)


def _peeked(texts: Iterator[str | None]) -> tuple[str, Iterator[str | None]]:
    first = next((text for text in texts if text is not None), None)
    return first or "", itertools.chain([] if first is None else [first], texts)


def _with_sources(job: "DecodeJob", texts: Iterable[str | None], first: int) -> Any:
    """Each result, with the row that it is for."""
    unanswered: collections.deque[str] = collections.deque()

    def noted() -> Iterator[str | None]:
        for text in texts:
            unanswered.extend([] if text is None else [text])
            yield text

    with contextlib.closing(job.results(noted(), first)) as results:
        for result in results:
            yield unanswered.popleft(), result


def _claim_outputs(args: Arguments, locks: contextlib.ExitStack) -> resume.KeptRows | None:
    """Refuses to write where that would lose something. Gives the rows to resume from."""
    read = args.read_files
    if args.output:
        check_destination(args.output, *read)
    else:
        require(sys.stdout, "standard output is closed; give --output")
        require(not same_file(Path("/dev/stdout"), read[0]), "standard output is the input file")
    check_trace(args.trace, *read, args.output or Path("/dev/stdout"))
    for path in (args.output, args.trace):
        locks.enter_context(lock_file(path))
    if args.output and not (args.resume or args.overwrite):
        resume.require_replaceable(args.output)
    if not (args.output and args.resume):
        return None
    kept = resume.KeptRows(args.output, args.format == "table")
    require(
        not (kept.count and args.trace and args.trace.exists()),
        f"{args.trace} shows the earlier rows; give --trace a new file for the rest",
    )
    return kept


def _settings(
    args: Arguments, generator: "Generator", total: int | None, checksum: int
) -> dict[str, Any]:
    """All that decides the output's rows. The drafts matter only in relaxed mode."""
    names = {*vars(DecodeOptions()), "dtype", "quantize", "format", "field"}
    names -= {"batch_size", "block_size", "tree_size", "truncate"}
    names |= {"drafter", "block_size", "tree_size"} if args.beta > 1 else set()
    settings = {name: getattr(args, name) for name in sorted(names)}
    settings["model"] = f"weights {generator.model.identity.digest}"
    if total is not None:
        settings["input"] = f"{total} rows with the checksum {checksum:08x}"
    return json.loads(json.dumps(settings))


def _not_done(
    args: Arguments,
    job: "DecodeJob",
    texts: Iterator[str | None],
    kept: resume.KeptRows | None,
    done: int,
    has_tail: bool,
) -> Iterator[str | None]:
    """The texts after the `done` rows, once those have proved to be this job's."""
    from specdec_jax.functional.sampling import row_seed

    def too_few(passed: int) -> str:
        return (
            f"{args.output} has {done} rows and {args.rows} only {passed}, so it is another job's"
        )

    def as_written(number: int, row: Any) -> Iterator[bytes]:
        # An earlier release seeded a row by its number alone, and kept none of the input's keys.
        for seed_of in [*[lambda number, _: number][: args.samples], row_seed]:
            for result in job.results([row], number, seed_of):
                for record in [row.record, *[None] * (args.format == "jsonl")]:
                    yield Formatter(args.format).row(result, record, number == 0)

    wanted, pilot = resume.sampled(done, has_tail), range(min(done, job.pilot))
    samples, rest = resume.after(done, texts, {*wanted, *pilot}, too_few)
    with warnings.catch_warnings(action="ignore"):
        collections.deque(job.results(samples[number] for number in pilot), maxlen=0)
        again = {n: list(as_written(n, samples[n])) for n in sorted(wanted & samples.keys())}
    if kept:
        kept.require_ours(again)
    return rest


def _written(
    rows: Iterator[tuple[Any, Result]],
    args: Arguments,
    record: JobRecord,
    done: int,
    total: int | None,
) -> Iterator[tuple[Any, Result]]:
    # Rows that scroll by on a terminal are progress enough, and a bar would garble them.
    quiet = True if args.output is None and sys.stdout.isatty() else None
    # A job that fails before its first row leaves the files as they were.
    first, formatter = list(itertools.islice(rows, 1)), Formatter(args.format)
    for path in () if first or args.resume or args.overwrite else (args.output, args.trace):
        require(
            not (path and has_content(path)), f"{args.rows} has no rows, so {path} is left alone"
        )
    with contextlib.ExitStack() as stack:
        add = args.trace and stack.enter_context(open_page(args.trace))
        write = stack.enter_context(open_output(args.output, args.resume, args.format == "table"))
        if args.output:
            record.write(args.output)
        rows = itertools.chain(first, rows)
        bar = tqdm(rows, "decoding", total, leave=False, unit="row", initial=done, disable=quiet)
        for number, (source, result) in enumerate(stack.enter_context(bar), done + 1):
            write(formatter.row(result, source.record, number == 1))
            if add and (trace := trace_of(result)):
                add(number, trace)
            yield source, result
    if args.output:
        record.finish(args.output)
