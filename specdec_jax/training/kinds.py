"""The settings of each kind of network that can be trained. Imports no JAX."""

import dataclasses
from typing import Literal

from specdec_jax.data.paths import Path
from specdec_jax.errors import require
from specdec_jax.options import MAX_NEW_TOKENS, check_range, without_effect
from specdec_jax.training.config import DrafterConfig, TrainConfig

_LARGEST = {"width": 8192, "mlp_dim": 65_536, "heads": 256, "depth": 128, "encoder_depth": 128}


def _check_shape(config: TrainConfig) -> None:
    for name in sorted(_LARGEST.keys() & vars(config)):
        check_range(config, name, 1, _LARGEST[name])


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttachedConfig(DrafterConfig):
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
        _check_shape(self)
        check_range(self, "head_depth", 0, _LARGEST["depth"])
        require(
            self.width % (2 * self.heads) == 0,
            f"--width must be a multiple of twice --heads ({2 * self.heads}), not {self.width}",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndependentConfig(DrafterConfig):
    """The defaults are the paper's, but for the size of a batch and of the shortlist."""

    SLOTS_FOR_A_BLOCK = 4  # its encoder costs far more than a block, so it takes more from a line

    kind: Literal["attached", "independent"] = "independent"
    """What to train: attached or independent, which are drafters, or verifier."""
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
        _check_shape(self)
        check_range(self, "encoder_rate", 0, 1, whole=False)
        for name in ("dropout", "label_smoothing", "glancing", "glancing_end"):
            check_range(self, name, 0, 0.9, whole=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifierConfig(TrainConfig):
    """The shape is that of a new Transformer, and by default Transformer-base."""

    kind: Literal["verifier"] = "verifier"
    """What to train: attached or independent, which are drafters, or verifier."""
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
        _check_shape(self)
        check_range(self, "vocab_size", 258, 2**20)  # at least every byte and two special tokens
        check_range(self, "positions", 3, MAX_NEW_TOKENS)
        for name in ("dropout", "label_smoothing"):
            check_range(self, name, 0, 0.9, whole=False)
        require(
            self.width % self.heads == 0,
            f"--width must be a multiple of --heads ({self.heads}), not {self.width}",
        )
        require(
            bool(self.distilled) != bool(self.target or self.target_field),
            "a verifier learns from --input with --target or --target-field, or from --distilled",
        )

    def unused(self) -> list[str]:
        shape = (*_LARGEST, "vocab_size", "norm", "positions")
        needs = dict.fromkeys(shape, (not self.model, "a new model: --model keeps its own"))
        return super().unused() + without_effect(self, needs)


CONFIGS: dict[str, type[TrainConfig]] = {
    "attached": AttachedConfig,
    "independent": IndependentConfig,
    "verifier": VerifierConfig,
}
