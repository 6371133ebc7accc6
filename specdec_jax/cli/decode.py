"""Decode each line of a file."""

import contextlib
import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from tqdm import tqdm

from specdec_jax.cli.arguments import Job, check_destination, join_hosts, parse
from specdec_jax.data.output import open_output, whole_rows
from specdec_jax.data.paths import Path, same_file
from specdec_jax.errors import require
from specdec_jax.options import HostOptions
from specdec_jax.result import Result, trace_of
from specdec_jax.trace import open_page

if TYPE_CHECKING:
    from specdec_jax.generator import Generator


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(HostOptions, Job):
    output: Path | None = None
    """Where to write one row for each input row. By default standard output."""
    format: Literal["text", "jsonl"] = "text"
    """jsonl gives text, ids, steps, finish_reason and truncated."""
    resume: bool = False
    """Keep the rows that --output has, and decode the rest."""
    trace: Path | None = None
    """Write an HTML page that shows each step's drafts, accepted and rejected."""

    def __post_init__(self) -> None:
        HostOptions.__post_init__(self)
        Job.__post_init__(self)
        require(self.output or not self.resume, "--resume needs --output")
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
    done = int(hosts.highest(_prepare_output(args) if writes else 0))
    generator, began = args.load(), time.perf_counter()
    if args.output and args.format == "jsonl":  # a resumed file must get the same `steps`
        args = dataclasses.replace(args, block_size=generator.steady_block_size(args, total))
    results = generator.results(_after(done, args), args, first_row=done)
    rows = tokens = steps = 0
    for result in _written(results, args, done, total) if writes else results:
        rows, tokens, steps = rows + 1, tokens + len(result.ids), steps + result.steps
    if writes:
        compiling = generator.engine(args).programs.compiling
        seconds = time.perf_counter() - began - compiling
        print(
            f"{rows} rows, {tokens} tokens in {seconds:.2f} s ({tokens / seconds:.0f} tokens/s) "
            f"and {compiling:.1f} s of compiling; {tokens / max(steps, 1):.2f} tokens per step"
            f"{_method(generator, args)}",
            file=sys.stderr,
        )


def _prepare_output(args: Arguments) -> int:
    """Refuses to write where that would lose something. Gives the rows that are done."""
    source = args.input or Path("/dev/stdin")
    check_destination(args.output, source)
    check_destination(args.trace, source, args.output)
    require(
        args.output or not same_file(Path("/dev/stdout"), source),
        "standard output is the input file",
    )
    count = 0
    for count, row in enumerate(whole_rows(args.output) if args.output and args.resume else (), 1):
        require(
            count > 1 or row.startswith(b'{"text": ') == (args.format == "jsonl"),
            f"{args.output} is not in --format {args.format}",
        )
    require(
        not (count and args.trace and args.trace.exists()),
        f"{args.trace} shows the earlier rows; give --trace a new file for the rest",
    )
    return count


def _after(done: int, args: Arguments) -> Iterator[str | None]:
    rows = args.rows.with_pauses()
    passed = sum(1 for _ in itertools.islice((row for row in rows if row is not None), done))
    require(
        passed == done,
        f"{args.output} has {done} rows and {args.rows} only {passed}, so it is another job's",
    )
    yield from rows


def _written(
    results: Iterator[Result], args: Arguments, done: int, total: int | None
) -> Iterator[Result]:
    # Rows that scroll by on a terminal are progress enough, and a bar would garble them.
    quiet = True if args.output is None and sys.stdout.isatty() else None
    # A job that fails before its first row leaves the files as they were.
    results = itertools.chain(list(itertools.islice(results, 1)), results)
    with contextlib.ExitStack() as stack:
        add = args.trace and stack.enter_context(open_page(args.trace))
        write = stack.enter_context(open_output(args.output, args.resume))
        bar = tqdm(results, "decoding", total, leave=False, unit="row", initial=done, disable=quiet)
        for number, result in enumerate(stack.enter_context(bar), done + 1):
            if args.format == "jsonl":
                row = json.dumps(vars(result), ensure_ascii=False)
            else:
                row = " ".join(result.text.splitlines())
            write(f"{row}\n".encode())
            if add and (trace := trace_of(result)):
                add(number, trace)
            yield result


def _method(generator: "Generator", args: Arguments) -> str:
    used = [k for k, steps in generator.engine(args).steps_by_k.most_common() if steps]
    widths = f" at k={','.join(map(str, used))}" if used else ""
    mode = "sampling" if args.samples else "exact mode"
    if args.num_beams > 1:
        mode = f"beam search of {args.num_beams}, which uses no drafter"
    elif args.beta > 1 and any(used):
        mode = "relaxed mode"
    layout, kernels = generator.model.layout, generator.model.verifier.kernels
    mesh = f", mesh data={layout.data},model={layout.model}" if layout.mesh.size > 1 else ""
    return f"{widths}; {mode}, {args.quantize or args.dtype}, {kernels.name}{mesh}"
