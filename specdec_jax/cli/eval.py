"""Compare greedy, beam, exact and relaxed decoding in quality and speed. Lists make a sweep."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal

from specdec_jax.cli.arguments import Inputs, join_hosts, parse, require_extra
from specdec_jax.cli.destinations import check_plots, check_report
from specdec_jax.data.paths import Path
from specdec_jax.data.rows import Rows, is_blank, pairs
from specdec_jax.data.stored import write_record
from specdec_jax.errors import require
from specdec_jax.options import (
    MAX_BEAMS,
    MAX_COUNT,
    DecodeOptions,
    HostOptions,
    LoadOptions,
    RuleOptions,
    check_range,
)

if TYPE_CHECKING:
    from specdec_jax.evaluation.study.table import Study


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(HostOptions, RuleOptions, Inputs):
    reference: Path | None = None
    """The right output for each line of --input."""
    reference_field: str | None = None
    """Take that output under this key of --reference, or of --input if there is no --reference."""
    metric: Literal["bleu", "rouge"] = "bleu"
    """sacreBLEU with chrF, or ROUGE."""
    block_size: tuple[int, ...] = ()
    """Each k of a chain. By default the drafter's own, unless a tree is asked for."""
    tree_size: tuple[int, ...] = ()
    """Each size of tree."""
    beta: tuple[int, ...] = (3,)
    """Each beta of relaxed mode. 1 leaves that mode out."""
    tau: tuple[float, ...] = (1.0,)
    """Each tau of relaxed mode."""
    batch_size: tuple[int, ...] = (1,)
    """Each batch size."""
    num_beams: int = 5
    """The beam of the quality baseline. 1 leaves it out."""
    limit: int | None = None
    """Use only the first this many sources."""
    json: Path | None = None
    """Save every measurement to this file."""
    plots: Path | None = None
    """Draw quality against speed, latency against throughput and acceptance, in this folder."""

    def __post_init__(self) -> None:
        for parent in (HostOptions, RuleOptions, LoadOptions):
            parent.__post_init__(self)
        check_range(self, "limit", 1, MAX_COUNT)
        check_range(self, "num_beams", 1, MAX_BEAMS)
        for name in ("block_size", "tree_size", "beta", "tau", "batch_size"):
            for value in getattr(self, name):
                DecodeOptions(**{name: value})
        require(self.batch_size, "--batch-size needs a number")
        require(
            self.reference or (self.reference_field and self.input),
            "give --reference, or --reference-field with --input",
        )

    def check_outputs(self) -> None:
        check_report(self.json, self.input, self.reference)
        check_plots(self.plots)

    def test_set(self) -> list[tuple[str, str]]:
        """Each source and its reference. Also checks that they can be scored and drawn."""
        scorer = "rouge_score" if self.metric == "rouge" else "sacrebleu"
        require_extra("specdec eval", "eval", scorer)
        if self.plots:
            require_extra("--plots", "plots", "matplotlib")
        references = Rows(self.reference or self.input, self.reference_field)
        texts = [pair for pair in pairs(self.rows, references) if not is_blank(pair[0])]
        require(texts, "the input has no text to decode")
        return texts[: self.limit]


def main(argv: list[str], **given: Any) -> None:
    args = parse(Arguments, "eval", __doc__, argv, **given)
    args.check_outputs()
    texts, reports = args.test_set(), join_hosts(args)

    from specdec_jax.evaluation.bench.timing import machine
    from specdec_jax.evaluation.study.table import methods, run_study

    generator = args.load()
    options = DecodeOptions(**{name: getattr(args, name) for name in vars(RuleOptions())})
    drafter = generator.engine(options).drafter
    compared = methods(
        drafter, args.block_size, args.beta, args.tau, args.num_beams, args.tree_size
    )
    study = run_study(
        generator, texts, options, list(dict.fromkeys(compared)), args.batch_size, args.metric
    )
    if not reports:
        return
    kernels = generator.model.verifier.kernels
    print(f"{args.model}, drafter {args.drafter}, {args.quantize or args.dtype}, {kernels.name}")
    print(_table(study))
    if args.json:
        record = {"settings": vars(args), "machine": machine(kernels), **dataclasses.asdict(study)}
        write_record(args.json, 1, record)
    if args.plots:
        from specdec_jax.evaluation.study.plots import draw

        draw(study, args.plots)


def _table(study: "Study") -> str:
    """In Markdown."""
    figures = ["Tokens/step", "Tokens/s", "Over greedy", "Over beam", "Same as greedy"]
    cells = [["Method", "Batch", *study.signatures, *figures]]
    for row in study.rows:
        scores = [f"{value:.2f}" for value in (*row.scores.values(), row.tokens_per_step)]
        speeds = [f"{ratio:.2f}x" if ratio else "-" for ratio in (row.over_greedy, row.over_beam)]
        shown = [f"{row.tokens_per_second:.0f}", *speeds, f"{row.same_as_greedy:.1%}"]
        cells.append([str(row.method), str(row.batch_size), *scores, *shown])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]
    signatures = [f"{name}: {signature}" for name, signature in study.signatures.items()]
    return "\n".join([f"{study.sources} sources", "", *lines, "", *signatures])
