"""Give the model's log-probability of each source's target, for filtering and reranking."""

import dataclasses

from specdec_jax.cli import decode
from specdec_jax.cli.arguments import RowJob, parse
from specdec_jax.errors import require
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Rows
from specdec_jax.options.decoding import ScoreOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(RowJob, ScoreOptions):
    target: Path | None = None
    """The target for each row of --input."""
    target_field: str | None = None
    """Take the target under this key of --target, or of --input if there is no --target."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.target or (self.target_field and self.rows.repeatable),
            "give --target, or --target-field with an --input file",
        )


def main(argv: list[str]) -> None:
    """Scoring reads, writes and resumes as decoding does, and always writes JSON Lines."""
    flags = dict(vars(parse(Arguments, "score", __doc__, argv)))
    targets = Rows(flags.pop("target") or flags["input"], flags.pop("target_field"))
    decode.run(decode.Arguments(**flags, drafter="none", logprobs=True), targets)
