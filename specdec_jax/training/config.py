"""The settings of a training run. Imports no JAX."""

import dataclasses
from pathlib import Path

from specdec_jax.errors import require
from specdec_jax.options import MAX_BLOCK_SIZE, DecodeOptions, check_range

DEFAULT_MINUTES = 20.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    model: str
    """The verifier: a Hugging Face hub id or a checkpoint folder."""
    output: Path
    """The folder for the drafter. Running the same command again resumes it."""
    input: Path | None = None
    """Source text, one a line. By default standard input."""
    field: str | None = None
    """Read JSON Lines, and take the text under this key."""
    prefix: str = ""
    """Text to put before each source, as when decoding."""
    minutes: float | None = None
    """Training time, after distillation. 20 unless --steps is given."""
    steps: int | None = None
    """Train for this many updates instead of a time."""
    max_new_tokens: int | None = None
    """The cap on each distilled output. By default the checkpoint's, or 256."""
    distill_batch_size: int = 32
    """Sources distilled together."""
    block_size: int = 7
    """The most tokens that the drafter can draft in one step."""
    shortlist: int = 4096
    """It drafts only the most frequent tokens of the distilled text: this many."""
    width: int = 192
    """The width of its layers."""
    depth: int = 2
    """The number of its layers."""
    heads: int = 4
    """Attention heads in each layer."""
    mlp_dim: int = 512
    """The hidden width of each layer's MLP."""
    batch_size: int = 32
    """Sentences in each update."""
    blocks: int = 6
    """Blocks taken from each sentence in an update."""
    learning_rate: float = 4e-3
    """The peak learning rate."""
    seed: int = 0
    """Seeds the first weights, the held-out lines and the order of the data."""

    def __post_init__(self) -> None:
        require(self.minutes is None or self.steps is None, "give --minutes or --steps, not both")
        check_range(self, "minutes", 0.001, 1_000_000, whole=False)
        check_range(self, "learning_rate", 1e-9, 1, whole=False)
        check_range(self, "block_size", 1, MAX_BLOCK_SIZE)
        check_range(self, "seed", 0)
        sizes = ("shortlist", "width", "depth", "heads", "mlp_dim", "batch_size", "blocks")
        for name in ("steps", "max_new_tokens", "distill_batch_size", *sizes):
            check_range(self, name, 1)
        require(
            self.width % (2 * self.heads) == 0,
            f"--width must be a multiple of twice --heads ({2 * self.heads}), not {self.width}",
        )

    @property
    def decoding(self) -> DecodeOptions:
        return DecodeOptions(prefix=self.prefix, max_new_tokens=self.max_new_tokens)

    def spent(self, steps: int, seconds: float) -> float:
        """The share of the budget that a run has used."""
        return (
            steps / self.steps if self.steps else seconds / 60 / (self.minutes or DEFAULT_MINUTES)
        )
