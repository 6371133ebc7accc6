"""Compare greedy, beam, exact and relaxed decoding in quality and speed. Lists make a sweep."""

import dataclasses
from typing import TYPE_CHECKING, Any

from specdec_jax.cli.arguments import Inputs, join_hosts, parse
from specdec_jax.errors import require
from specdec_jax.evaluation.study.options import StudyOptions
from specdec_jax.files.destinations import check_plots, check_report
from specdec_jax.files.examples import Example
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Rows, pairs
from specdec_jax.options.decoding import (
    HostOptions,
)

if TYPE_CHECKING:
    from specdec_jax.evaluation.study.outcomes import Study


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(HostOptions, StudyOptions, Inputs):
    reference: Path | None = None
    """The right output for each line of --input. Without it, speed and acceptance are measured."""
    reference_field: str | None = None
    """Take that output under this key of --reference, or of --input if there is no --reference."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.reference or self.input or not self.reference_field,
            "--reference-field needs a --reference or an --input file",
        )

    def check_outputs(self) -> None:
        check_report(vars(self), self.input, self.reference)
        check_plots(vars(self))

    def test_set(self) -> list[Example]:
        """Returns the sources, with any references as targets, if they can be scored and drawn."""
        scored = bool(self.reference or self.reference_field)
        self.require_libraries(scored)
        references = Rows(self.reference or self.input, self.reference_field)
        return list(pairs(self.rows, references) if scored else self.rows)


def main(argv: list[str], **given: Any) -> None:
    args = parse(Arguments, "eval", __doc__, argv, **given)
    args.check_outputs()
    examples, reports = args.test_set(), join_hosts(args)

    from specdec_jax.evaluation.study.table import run_study, save_study

    study = run_study(args.load().job, examples, args)
    if reports:
        kernels = study.machine["kernels"]
        print(f"{args.model}, drafter {study.drafter}, {args.quantize or args.dtype}, {kernels}")
        print(_table(study))
        save_study(study, vars(args))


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
