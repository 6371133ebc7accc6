"""What a study compares. Lists make a sweep. Imports no JAX."""

import dataclasses
from typing import Literal

from specdec_jax.data.paths import Path
from specdec_jax.errors import require, require_extra
from specdec_jax.options import MAX_BEAMS, MAX_COUNT, DecodeOptions, RuleOptions, check_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyOptions(RuleOptions):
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
    keep_outputs: bool = False
    """Keep each method's texts, in the input's order, as `outputs` in its row."""

    def __post_init__(self) -> None:
        RuleOptions.__post_init__(self)
        check_range(self, "limit", 1, MAX_COUNT)
        check_range(self, "num_beams", 1, MAX_BEAMS)
        for name in ("block_size", "tree_size", "beta", "tau", "batch_size"):
            for value in getattr(self, name):
                DecodeOptions(**{name: value})
        require(self.batch_size, "--batch-size needs a number")

    def require_libraries(self, scored: bool) -> None:
        """`scored` says whether there are references."""
        require(scored or not self.plots, "--plots draws quality, so it needs references")
        if scored:
            require_extra(
                "scoring", "eval", "rouge_score" if self.metric == "rouge" else "sacrebleu"
            )
        if self.plots:
            require_extra("--plots", "plots", "matplotlib")

    @property
    def decoding(self) -> DecodeOptions:
        return DecodeOptions(**{name: getattr(self, name) for name in vars(RuleOptions())})
