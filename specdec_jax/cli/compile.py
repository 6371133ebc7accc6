"""Compile decoding and training for a TPU slice, with no TPU or weights, and say if they fit."""

import dataclasses
import os
import sys
from typing import TYPE_CHECKING, Any, Literal

from specdec_jax.cli import train
from specdec_jax.cli.arguments import parse, require_extra
from specdec_jax.cli.destinations import check_report
from specdec_jax.cli.recipe_file import is_recipe, read_recipe
from specdec_jax.data.paths import Path
from specdec_jax.data.stored import write_record
from specdec_jax.errors import require
from specdec_jax.options import MAX_NEW_TOKENS, DecodeOptions, LoadOptions, check_range

if TYPE_CHECKING:
    from specdec_jax.evaluation.compile.programs import Compiled

# libtpu would otherwise ask a cloud metadata server where it is.
_NO_TPU = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(DecodeOptions, LoadOptions):
    topology: str
    """The slice, such as v5e:2x2, v5e:8x8 or v6e:2x4."""
    model: str | None = None
    """A checkpoint, for its config alone, or a shape such as t5-11b. By default --config's."""
    config: Path | None = None
    """A run's YAML, or a recipe. By default an attached drafter, with 1536 tokens a shard."""
    drafter: Literal["trained", "copy", "none"] = "trained"
    """What decoding drafts with: a drafter of the shape that the run trains, `copy`, or nothing."""
    only: Literal["decoding", "training"] | None = None
    """Leave the other out."""
    training_tokens: int = 128
    """The length of the sources and outputs in the training batch."""
    json: Path | None = None
    """Save the report to this file."""

    def __post_init__(self) -> None:
        DecodeOptions.__post_init__(self)
        LoadOptions.__post_init__(self)
        check_range(self, "training_tokens", 2, MAX_NEW_TOKENS)
        check_report(self.json, self.config)
        require(self.model or self.config, "give --model, or a --config")
        require(self.num_beams == 1, "this compiles the speculative loop, and not beam search")


def main(argv: list[str]) -> None:
    args = parse(Arguments, "compile", __doc__, argv)
    runs = _runs(args)
    require_extra("specdec compile", "tpu", "libtpu")
    os.environ.update(_NO_TPU)

    from specdec_jax.drafters.copy import CopyDrafter
    from specdec_jax.evaluation.compile.job import PodJob

    first = next(iter(runs.values()))
    job, parts = PodJob(args.topology, args.mesh, first), {}
    if args.only != "training":
        drafters = {"trained": runs.get("training") or CopyDrafter(), "copy": CopyDrafter()}
        parts["decoding"] = job.decoding(args, args, drafters.get(args.drafter))
    for name, run in runs.items() if args.only != "decoding" else ():
        parts[name] = job.training(run, args.training_tokens, for_each_shard=not args.config)
    mesh, limit = f"data={job.layout.data},model={job.layout.model}", job.chip_bytes
    print(f"{first.model or 'a new model'} on {args.topology}, mesh {mesh}; compiled, not run")
    report = {}
    for name, part in parts.items():
        print(f"\n{name.replace('_', ' ')}: {part.description}", flush=True)
        report[name] = part.compile()
        print(_described(report[name], limit))
    if args.json:
        results = {name: dataclasses.asdict(compiled) for name, compiled in report.items()}
        write_record(args.json, 1, {"settings": vars(args), "chip_bytes": limit, **results})
    if not all(compiled.fits for compiled in report.values()):
        print(
            "\nto fit, raise `model` in --mesh, lower the batch, or use --dtype bfloat16; "
            "in training, also set shard_weights"
        )
        sys.exit(1)


def _runs(args: Arguments) -> dict[str, Any]:
    """The configs of the job's training runs."""
    if args.config and is_recipe(args.config):
        require(not args.model, "a recipe names its own model, so leave --model out")
        stages = read_recipe(args.config, Path(), (), {})
        runs = [stages[name].config for name in ("verifier", "drafter") if name in stages]
        require(runs, f"{args.config} trains nothing")
    else:
        flags = ["--config", str(args.config)] if args.config else []
        given = {"model": args.model, "revision": args.revision, "output": os.devnull}
        runs = [train.read_config(flags, **{name: value for name, value in given.items() if value})]
    return {"verifier_training" if run.kind == "verifier" else "training": run for run in runs}


def _described(compiled: "Compiled", limit: int) -> str:
    if not (compiled.contents and compiled.memory_bytes and compiled.flops):
        return f"  does not fit: {compiled.refusal}"
    verdict = "fits" if compiled.fits else "does not fit"
    lines = [
        f"{compiled.memory_bytes / 2**30:.2f} of {limit >> 30} GiB on each chip: {verdict}",
        f"{compiled.flops / 1e9:.2f} GFLOP on each chip in one iteration",
        f"collectives in one iteration: {sum(c.count for c in compiled.contents.collectives)}",
        *(f"  {c.count:4} {c.kind} {c.result[:70]}" for c in compiled.contents.collectives),
    ]
    return "\n".join(f"  {line}" for line in lines)
