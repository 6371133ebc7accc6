"""Give the model's log-probability of each source's target, for filtering and reranking."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from specdec_jax.cli import decode
from specdec_jax.cli.arguments import parse
from specdec_jax.errors import require
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Row, Rows, pairs
from specdec_jax.options.decoding import HostOptions, LoadOptions, ScoreOptions

if TYPE_CHECKING:
    from specdec_jax.runtime.generator import Generator
    from specdec_jax.runtime.job import DecodeJob


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(HostOptions, ScoreOptions, LoadOptions):
    model: str
    """A Hugging Face hub id, a checkpoint folder, or a verifier from `specdec train`."""
    input: Path | None = None
    """The sources, in any form that `decode` reads. By default standard input."""
    field: str | None = None
    """The key or the column of the source."""
    target: Path | None = None
    """The target for each row of --input."""
    target_field: str | None = None
    """Take the target under this key of --target, or of --input if there is no --target."""
    output: Path | None = None
    """Where to write JSON Lines, with `logprobs` and `score`. By default standard output."""
    resume: bool = False
    """Keep the rows that this job wrote to --output, and score the rest."""
    overwrite: bool = False
    """Start again over an --output that is unfinished, or that we did not write."""


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """Rows that have targets."""

    sources: Rows
    targets: Rows

    def __iter__(self) -> Iterator[Row]:
        rows: Any = pairs(self.sources, self.targets)
        return (Row.of(source, source.place, source.record, target) for source, target in rows)

    with_pauses = __iter__

    @property
    def repeatable(self) -> bool:
        return self.sources.repeatable and self.targets.repeatable


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Job(decode.Arguments):
    """Scoring reads, writes and resumes as decoding does."""

    target: Path | None
    target_field: str | None

    @property
    def sources(self) -> _Pairs:
        return _Pairs(self.rows, Rows(self.target or self.input, self.target_field))

    @property
    def read_files(self) -> list[Path]:
        return [*super().read_files, *filter(None, [self.target])]

    def job(self, generator: "Generator", everything: Any, first_text: str) -> "DecodeJob":
        return generator.scoring(self, everything)


def main(argv: list[str]) -> None:
    args = parse(Arguments, "score", __doc__, argv)
    require(
        args.target or (args.target_field and Rows(args.input).repeatable),
        "give --target, or --target-field with an --input file",
    )
    decode.run(_Job(**vars(args), drafter="none", logprobs=True), summarize=False)
