"""The settings of a run that trains a verifier. Imports no JAX."""

import dataclasses
from typing import Literal

from specdec_jax.data.paths import Path
from specdec_jax.errors import require
from specdec_jax.options import without_effect
from specdec_jax.training_options import TrainConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifierConfig(TrainConfig):
    """The shape is that of a new Transformer, and by default Transformer-base."""

    kind: str = "verifier"
    """What to train: attached, independent (the paper's Spec-Drafter) or verifier."""
    model: str | None = None
    """Fine-tune this checkpoint, which keeps its shape and vocabulary, instead of a new model."""
    target: Path | None = None
    """The output to learn for each line of --input."""
    target_field: str | None = None
    """Take that output under this key of --target, or of --input if there is no --target."""
    vocab_size: int = 32768
    """The size of the subword vocabulary, which is learned from both sides."""
    width: int = 512
    """The width of its layers."""
    encoder_depth: int = 6
    """The layers of its encoder."""
    depth: int = 6
    """The layers of its decoder."""
    heads: int = 8
    """Attention heads in each layer."""
    mlp_dim: int = 2048
    """The hidden width of each layer's MLP."""
    norm: Literal["before", "after"] = "before"
    """Where each sublayer is normalised. `after` is the original, and needs a long warm-up."""
    positions: int = 256
    """The most tokens in a source or an output."""
    dropout: float = 0.1
    """The share of each sublayer's output that is dropped."""
    label_smoothing: float = 0.1
    """The share of each target's probability that is spread over the vocabulary."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.width % self.heads == 0,
            f"--width must be a multiple of --heads ({self.heads}), not {self.width}",
        )
        require(
            bool(self.distilled) != bool(self.target or self.target_field),
            "a verifier learns from --input with --target or --target-field, or from --distilled",
        )

    def unused(self) -> list[str]:
        shape = "vocab_size width encoder_depth depth heads mlp_dim norm positions"
        needs = dict.fromkeys(shape.split(), (not self.model, "a new model: --model keeps its own"))
        return super().unused() + without_effect(self, needs)
