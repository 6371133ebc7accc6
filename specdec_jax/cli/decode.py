"""Decode each line of a file."""

import contextlib
import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from specdec_jax.cli.arguments import Job, parse
from specdec_jax.data.text import read_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(Job):
    output: Path | None = None
    """Where to write one row for each input row. By default standard output."""
    format: Literal["text", "jsonl"] = "text"
    """jsonl gives text, ids, steps, finish_reason and truncated."""


def main(argv: list[str]) -> None:
    args = parse(Arguments, "decode", __doc__, argv)
    args.check_destination(args.output)
    texts = read_rows(args.input, args.field)

    from specdec_jax.generator import Generator

    generator = Generator.load(args.model, args.drafter, args.dtype)
    engine = generator.engine(args)
    began = time.perf_counter()
    results = generator.results(texts, args)
    tokens = steps = 0
    sink = args.output.open("wb") if args.output else contextlib.nullcontext(sys.stdout.buffer)
    # Rows that scroll by on a terminal are progress enough, and a bar would garble them.
    quiet = True if args.output is None and sys.stdout.isatty() else None
    with sink as output:
        for result in tqdm(results, "decoding", len(texts), leave=False, unit="row", disable=quiet):
            if args.format == "jsonl":
                row = json.dumps(dataclasses.asdict(result), ensure_ascii=False)
            else:
                row = " ".join(result.text.splitlines())
            output.write(row.encode() + b"\n")
            output.flush()
            tokens, steps = tokens + len(result.ids), steps + result.steps

    compiling = engine.clock.compile
    seconds = time.perf_counter() - began - compiling
    policy = generator.policy(args, sum(map(bool, texts)))
    print(
        f"{len(texts)} rows, {tokens} tokens in {seconds:.2f} s ({tokens / seconds:.0f} tokens/s) "
        f"and {compiling:.1f} s of compiling; {tokens / max(steps, 1):.2f} tokens per step at "
        f"k={policy.k}; {'relaxed' if policy.relaxation else 'exact'} mode, {args.dtype}, "
        f"{generator.model.verifier.kernels.name}",
        file=sys.stderr,
    )
