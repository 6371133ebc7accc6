"""The settings of distillation and of a training run. Imports no JAX."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

from specdec_jax.errors import require
from specdec_jax.options import MAX_BLOCK_SIZE, DecodeOptions, check_dtype, check_range

DEFAULT_MINUTES = 20.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillConfig:
    model: str
    """The verifier: a Hugging Face hub id or a checkpoint folder."""
    output: Path
    """The folder to write. Running the same command again resumes it."""
    input: Path | None = None
    """Source text, one a line. By default standard input."""
    field: str | None = None
    """Read JSON Lines, and take the text under this key."""
    kind: Literal["attached", "independent"] = "attached"
    """The kind of drafter. Data for an attached one serves both, and is far larger."""
    prefix: str = ""
    """Text to put before each source, as when decoding."""
    max_new_tokens: int | None = None
    """The cap on each distilled output. By default the checkpoint's, or 256."""
    num_beams: int = 1
    """Above 1, distil by beam search. Exact mode accepts more from a drafter taught greedily."""
    length_penalty: float = 1.0
    """Beam search divides an output's log-probability by its length to this power."""
    distill_batch_size: int = 32
    """Sources distilled together."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "num_beams", "distill_batch_size"):
            check_range(self, name, 1)
        check_range(self, "length_penalty", -10, 10, whole=False)

    @property
    def decoding(self) -> DecodeOptions:
        return DecodeOptions(prefix=self.prefix, max_new_tokens=self.max_new_tokens)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(DistillConfig):
    """What both kinds of drafter share."""

    SLOTS_FOR_A_BLOCK: ClassVar[int]

    distilled: Path | None = None
    """Train on this output of `specdec distill`, instead of distilling --input."""
    start_from: Path | None = None
    """Start from this drafter, a folder or a bundled one's name, to adapt it to other text."""
    minutes: float | None = None
    """Training time, after distillation. 20 unless --steps is given."""
    steps: int | None = None
    """Train for this many updates instead of a time."""
    block_size: int = 7
    """The most tokens that the drafter can draft in one step."""
    shortlist: int = 6144
    """It drafts the most frequent tokens of the distilled text: this many."""
    batch_tokens: int = 1536
    """Tokens in a batch, padding included, on the longer of the source and output sides."""
    batch_size: int | None = None
    """Sentences in a batch, whatever their length, instead of --batch-tokens."""
    blocks: int | None = None
    """Blocks taken from each sentence of a batch. By default in proportion to its length."""
    accumulate: int = 1
    """Batches whose gradients are summed for each update."""
    dtype: str = "float32"
    """The type of matrix products: float32 or bfloat16. Weights are updated in float32."""
    optimizer: Literal["muon", "adam"] = "muon"
    """Muon learns more from each update, and its own cost grows with the cube of the width."""
    learning_rate: float = 4e-3
    """The peak learning rate."""
    schedule: Literal["linear", "inverse-sqrt"] = "linear"
    """How the rate falls after the warm-up."""
    warmup: float = 0.03
    """The share of the budget over which the rate rises."""
    evaluations: int = 10
    """Times to measure tokens per step on the held-out lines. The best drafter is the one saved."""
    average: int = 1
    """Also measure the mean of this many last checkpoints, a hundredth of the budget apart."""
    seed: int = 0
    """Seeds the first weights, the held-out lines and the order of the data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.minutes is None or self.steps is None, "give --minutes or --steps, not both")
        require(not (self.input and self.distilled), "give --input or --distilled, not both")
        check_dtype(self.dtype)
        check_range(self, "minutes", 0.001, 1_000_000, whole=False)
        check_range(self, "learning_rate", 1e-9, 1, whole=False)
        check_range(self, "warmup", 1e-6, 0.5, whole=False)
        check_range(self, "block_size", 1, MAX_BLOCK_SIZE)
        check_range(self, "average", 1, 100)
        check_range(self, "seed", 0)
        sizes = ("shortlist", "batch_tokens", "batch_size", "blocks", "accumulate")
        for name in ("steps", "evaluations", *sizes):
            check_range(self, name, 1)

    def spent(self, steps: int, seconds: float) -> float:
        """The share of the budget that a run has used."""
        minutes = self.minutes or DEFAULT_MINUTES
        return min(steps / self.steps if self.steps else seconds / 60 / minutes, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttachedConfig(TrainConfig):
    SLOTS_FOR_A_BLOCK = 8

    width: int = 192
    """The width of its layers."""
    depth: int = 1
    """Layers that run once over the whole block."""
    head_depth: int = 1
    """Layers that run for each drafted token in turn. 0 runs an MLP alone, and accepts less."""
    heads: int = 4
    """Attention heads in each layer."""
    mlp_dim: int = 512
    """The hidden width of each layer's MLP."""
    copying: Literal["enabled", "disabled"] = "enabled"
    """Whether it can also draft any token of the source."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("width", "depth", "heads", "mlp_dim"):
            check_range(self, name, 1)
        check_range(self, "head_depth", 0)
        require(
            self.width % (2 * self.heads) == 0,
            f"--width must be a multiple of twice --heads ({2 * self.heads}), not {self.width}",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndependentConfig(TrainConfig):
    """The defaults are the paper's, but for the size of a batch and of the shortlist."""

    SLOTS_FOR_A_BLOCK = 4  # its encoder costs far more than a block, so it takes more from a line

    kind: Literal["attached", "independent"] = "independent"
    """The kind of drafter."""
    batch_tokens: int = 384
    """Tokens in a batch, padding included, on the longer of the source and output sides."""
    optimizer: Literal["muon", "adam"] = "adam"
    """Muon learns more from each update, and its own cost grows with the cube of the width."""
    learning_rate: float = 5e-4
    """The peak learning rate."""
    schedule: Literal["linear", "inverse-sqrt"] = "inverse-sqrt"
    """How the rate falls after the warm-up."""
    average: int = 10
    """Also measure the mean of this many last checkpoints, a hundredth of the budget apart."""
    encoder_depth: int = 12
    """The layers of its encoder, which starts as the verifier's."""
    encoder_rate: float = 1.0
    """The share of the learning rate that the encoder and the embeddings get."""
    depth: int = 2
    """The layers of its decoder."""
    dropout: float = 0.1
    """The share of each sublayer's output that is dropped."""
    label_smoothing: float = 0.1
    """The share of each target's probability that is spread over the shortlist."""
    glancing: float = 0.5
    """Masks revealed for each that a first pass got wrong, at the start of the run."""
    glancing_end: float = 0.3
    """The same at its end."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("encoder_depth", "depth"):
            check_range(self, name, 1)
        check_range(self, "encoder_rate", 0, 1, whole=False)
        for name in ("dropout", "label_smoothing", "glancing", "glancing_end"):
            check_range(self, name, 0, 0.9, whole=False)


CONFIGS: dict[str, type[TrainConfig]] = {
    "attached": AttachedConfig,
    "independent": IndependentConfig,
}
