"""The settings of a run that trains a verifier. This module imports no JAX."""

import dataclasses
from typing import Annotated, Literal

from specdec_jax.errors import require
from specdec_jax.files.paths import Path
from specdec_jax.options.checks import Range
from specdec_jax.options.decoding import MAX_NEW_TOKENS
from specdec_jax.options.training import (
    FRACTIONS,
    HEAD_COUNTS,
    LAYER_COUNTS,
    MLP_WIDTHS,
    WIDTHS,
    TrainConfig,
)

_SHAPE = ("vocab_size", "width", "encoder_depth", "depth", "heads", "mlp_dim", "norm", "positions")


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifierConfig(TrainConfig):
    """The sizes describe a new Transformer, and by default Transformer-base."""

    kind: str = "verifier"
    """What to train: attached, independent (the paper's Spec-Drafter) or verifier."""
    model: str | None = None
    """Fine-tune this checkpoint, which keeps its shape and vocabulary, instead of a new model."""
    target: Path | None = None
    """The output to learn for each line of --input."""
    target_field: str | None = None
    """Take that output under this key of --target, or of --input if there is no --target."""
    allow_unknown_tokens: bool = False
    """Fine-tune even if many targets have characters that the model's vocabulary lacks."""
    vocab_size: Annotated[int, Range(258, 2**20)] = 32768
    """The size of the subword vocabulary, learned from both sides. 258 holds only the bytes."""
    width: Annotated[int, WIDTHS] = 512
    """The width of its layers."""
    encoder_depth: Annotated[int, LAYER_COUNTS] = 6
    """The layers of its encoder."""
    depth: Annotated[int, LAYER_COUNTS] = 6
    """The layers of its decoder."""
    heads: Annotated[int, HEAD_COUNTS] = 8
    """Attention heads in each layer."""
    mlp_dim: Annotated[int, MLP_WIDTHS] = 2048
    """The hidden width of each layer's MLP."""
    norm: Literal["before", "after"] = "before"
    """Where each sublayer is normalised. `after` is the original, and needs a long warm-up."""
    positions: Annotated[int, Range(3, MAX_NEW_TOKENS)] = 256
    """The most tokens in a source or an output."""
    dropout: Annotated[float, FRACTIONS] = 0.1
    """The fraction of each sublayer's output that is dropped."""
    label_smoothing: Annotated[float, FRACTIONS] = 0.1
    """The fraction of each target's probability that is spread over the vocabulary."""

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

    def _ineffective(self) -> dict[str, str]:
        reasons = super()._ineffective()
        if self.model:
            reasons |= dict.fromkeys(_SHAPE, "without a new model: --model keeps its own")
        return reasons
