"""Decode each line of a file."""

import collections
import contextlib
import dataclasses
import itertools
import json
import sys
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from tqdm import tqdm

from specdec_jax.cli import resume
from specdec_jax.cli.arguments import Decoding, join_hosts, parse
from specdec_jax.cli.destinations import check_destination, check_trace
from specdec_jax.data.job_record import JobRecord
from specdec_jax.data.lock import lock_file
from specdec_jax.data.output import open_output
from specdec_jax.data.paths import Path, has_content, same_file
from specdec_jax.errors import require
from specdec_jax.options import DecodeOptions, HostOptions
from specdec_jax.result import Result, trace_of
from specdec_jax.trace import open_page

if TYPE_CHECKING:
    from specdec_jax.generator import Generator
    from specdec_jax.job import DecodeJob


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(HostOptions, Decoding):
    output: Path | None = None
    """Where to write one row for each input row. By default standard output."""
    format: Literal["text", "jsonl"] = "text"
    """jsonl gives text, ids, steps, finish_reason and truncated."""
    resume: bool = False
    """Keep the rows that this job wrote to --output, and decode the rest."""
    overwrite: bool = False
    """Start again over an --output that is unfinished, or that we did not write."""
    trace: Path | None = None
    """Write an HTML page that shows each step's drafts, accepted and rejected."""

    def __post_init__(self) -> None:
        HostOptions.__post_init__(self)
        Decoding.__post_init__(self)
        require(self.output or not self.resume, "--resume needs --output")
        require(self.output or not self.overwrite, "--overwrite needs --output")
        require(not (self.resume and self.overwrite), "give --resume or --overwrite, not both")
        require(
            (self.rows.repeatable and self.output) or not self.distributed,
            "--distributed needs an --input file and an --output",
        )
        require(not self.trace or self.num_beams == 1, "beam search has no drafts to --trace")


def main(argv: list[str]) -> None:
    args = parse(Arguments, "decode", __doc__, argv)
    # A file is checked whole before the output is touched. A pipe can be read only once.
    total, checksum = args.rows.survey() if args.rows.repeatable else (None, 0)
    writes = join_hosts(args)

    from specdec_jax import hosts

    require(len({*hosts.pooled([checksum])}) == 1, f"{args.rows} differs between the hosts")
    with contextlib.ExitStack() as locks:
        kept = _claim_outputs(args, locks) if writes else None
        done, has_tail = hosts.highest([kept.count, kept.has_tail] if kept else [0, 0]).tolist()
        generator = args.load()
        record = JobRecord(_settings(args, generator, total, checksum))
        if kept and args.output:
            resume.require_same_job(args.output, record.settings)
        # A resumed JSON Lines file must get the same `steps`.
        steady = bool(args.output) and args.format == "jsonl"
        job = generator.job(args, args.rows if total is not None else None, steady)
        began, texts = time.perf_counter(), _not_done(args, job, kept, done, bool(has_tail))
        results = locks.enter_context(contextlib.closing(job.results(texts, first=done)))
        counts: collections.Counter[str] = collections.Counter()
        for result in _written(results, args, record, done, total) if writes else results:
            counts.update([result.finish_reason, "rows"])
            counts.update(tokens=len(result.ids), steps=result.steps)
    if writes:
        print(_summary(counts, time.perf_counter() - began, generator, args), file=sys.stderr)


def _claim_outputs(args: Arguments, locks: contextlib.ExitStack) -> resume.KeptRows | None:
    """Refuses to write where that would lose something. Gives the rows to resume from."""
    read = [args.input or Path("/dev/stdin"), *args.model_files()]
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
    kept = resume.KeptRows(args.output)
    require(
        not (kept.count and args.trace and args.trace.exists()),
        f"{args.trace} shows the earlier rows; give --trace a new file for the rest",
    )
    return kept


def _settings(
    args: Arguments, generator: "Generator", total: int | None, checksum: int
) -> dict[str, Any]:
    """All that decides the output's rows. The drafter matters only in relaxed mode."""
    names = {*vars(DecodeOptions()), "dtype", "quantize", "format", "field"}
    names -= {"batch_size", "block_size", "tree_size", "truncate"}
    names |= {"drafter", "block_size", "tree_size"} if args.beta > 1 else set()
    settings = {name: getattr(args, name) for name in sorted(names)}
    settings["model"] = f"weights {generator.model.identity.digest}"
    if total is not None:
        settings["input"] = f"{total} rows with the checksum {checksum:08x}"
    return settings


def _not_done(
    args: Arguments, job: "DecodeJob", kept: resume.KeptRows | None, done: int, has_tail: bool
) -> Iterator[str | None]:
    """The texts after the `done` rows, once those have proved to be this job's."""
    from specdec_jax.decoding.sampling import row_seed

    def too_few(passed: int) -> str:
        return (
            f"{args.output} has {done} rows and {args.rows} only {passed}, so it is another job's"
        )

    wanted, pilot = resume.sampled(done, has_tail), range(min(done, job.pilot))
    samples, rest = resume.after(done, args.rows.with_pauses(), {*wanted, *pilot}, too_few)
    # An earlier release seeded a row by its number alone, and may have written some of these.
    seedings = [row_seed, lambda number, _: number][: 1 + args.samples]
    with warnings.catch_warnings(action="ignore"):
        collections.deque(job.results(samples[number] for number in pilot), maxlen=0)
        again = {
            number: [
                _row(result, args)
                for seed_of in reversed(seedings)  # today's comes last, so the pilot keeps it
                for result in job.results([samples[number]], number, seed_of)
            ]
            for number in sorted(wanted & samples.keys())
        }
    if kept:
        kept.require_ours(again)
    return rest


def _row(result: Result, args: Arguments) -> bytes:
    if args.format == "jsonl":
        return f"{json.dumps(vars(result), ensure_ascii=False)}\n".encode()
    return f"{' '.join(result.text.splitlines())}\n".encode()


def _written(
    results: Iterator[Result], args: Arguments, record: JobRecord, done: int, total: int | None
) -> Iterator[Result]:
    # Rows that scroll by on a terminal are progress enough, and a bar would garble them.
    quiet = True if args.output is None and sys.stdout.isatty() else None
    # A job that fails before its first row leaves the files as they were.
    first = list(itertools.islice(results, 1))
    for path in () if first or args.resume or args.overwrite else (args.output, args.trace):
        require(
            not (path and has_content(path)), f"{args.rows} has no rows, so {path} is left alone"
        )
    with contextlib.ExitStack() as stack:
        add = args.trace and stack.enter_context(open_page(args.trace))
        write = stack.enter_context(open_output(args.output, args.resume))
        if args.output:
            record.write(args.output)
        rows = itertools.chain(first, results)
        bar = tqdm(rows, "decoding", total, leave=False, unit="row", initial=done, disable=quiet)
        for number, result in enumerate(stack.enter_context(bar), done + 1):
            write(_row(result, args))
            if add and (trace := trace_of(result)):
                add(number, trace)
            yield result
    if args.output:
        record.finish(args.output)


def _summary(
    counts: collections.Counter[str], seconds: float, generator: "Generator", args: Arguments
) -> str:
    engine, tokens = generator.engine(args), counts["tokens"]
    compiling, seconds = engine.compiling, seconds - engine.compiling
    used = [drafts for drafts, steps in engine.steps.most_common() if steps]
    sizes = f" at {' and '.join(dict.fromkeys(map(str, used)))}" if used else ""
    mode = "sampling" if args.samples else "exact mode"
    if args.num_beams > 1:
        mode = f"beam search of {args.num_beams}, which uses no drafter"
    elif args.beta > 1 and any(drafts.size for drafts in used):
        mode = "relaxed mode"
    layout, kernels = generator.model.layout, generator.model.verifier.kernels
    mesh = f", mesh data={layout.data},model={layout.model}" if layout.mesh.size > 1 else ""
    capped = f"\n{counts['length']} of {counts['rows']} outputs were cut at the cap; "
    return (
        f"{counts['rows']} rows, {tokens} tokens in {seconds:.2f} s ({tokens / seconds:.0f} "
        f"tokens/s) and {compiling:.1f} s of compiling; {tokens / max(counts['steps'], 1):.2f} "
        f"tokens per step{sizes}; {mode}, {args.quantize or args.dtype}, {kernels.name}{mesh}"
        + (f"{capped}--max-new-tokens raises it" if counts["length"] else "")
    )
