"""The sizes and settings of a model. Most families differ only in these."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    width: int
    heads: int
    head_dim: int
    mlp_dim: int
    activation: str = "relu"
    gated: bool = False
    biases: bool = False
    # Whether the norm comes before each sublayer, or after its residual sum.
    norm_first: bool = True
    rms_norm: bool = True  # Whether norms are RMSNorm. Otherwise they are LayerNorm.
    epsilon: float = 1e-6
    scale_queries: bool = True


@dataclasses.dataclass(frozen=True)
class StackConfig:
    depth: int
    layer: LayerConfig


@dataclasses.dataclass(frozen=True)
class RelativePositions:
    """T5's learned attention bias, by bucket of distance."""

    buckets: int
    reach: int  # All distances from this one on fall in the last bucket.
    for_each_layer: bool = False  # Whether each layer has a table. They are stored end to end.


@dataclasses.dataclass(frozen=True)
class RotaryPositions:
    """Attention rotates its queries and keys, so there is no table."""


@dataclasses.dataclass(frozen=True)
class PositionTable:
    """A vector for each position, added to the embeddings."""

    count: int
    trained: bool = True


def sinusoids(positions: np.ndarray, rates: np.ndarray) -> np.ndarray:
    angles = positions[:, None] * rates
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


def standard_positions(count: int, width: int) -> np.ndarray:
    """Returns the original Transformer's position table, with all the sines before the cosines."""
    return sinusoids(np.arange(count), 1e4 ** -(np.arange(0, width, 2) / width))[:, :width]


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    # A config for another architecture than `EncoderDecoder` names that `Network` class here.
    network: ClassVar[Any] = None

    vocab_size: int
    encoder: StackConfig
    decoder: StackConfig
    positions: RelativePositions | PositionTable | RotaryPositions
    tied_head: bool = True
    tied_embeddings: bool = True  # Whether the encoder and the decoder use one table.
    source_vocab_size: int | None = None  # This is set if the encoder has another vocabulary.
    embedding_norm: bool = False
    head_bias: bool = False
    embedding_scale: float = 1.0
    output_scale: float = 1.0

    @property
    def width(self) -> int:
        return self.decoder.layer.width

    @property
    def split_sizes(self) -> dict[str, int]:
        """The sizes that the mesh's `model` axis must divide, under their names for a message."""
        encoder, decoder = self.encoder.layer, self.decoder.layer
        heads = {"attention heads": decoder.heads, "encoder heads": encoder.heads}
        return heads | {"MLP units": decoder.mlp_dim, "encoder MLP units": encoder.mlp_dim}

    @property
    def sizes(self) -> list[int]:
        """The sizes that a drafter depends on, which fine-tuning does not change."""
        sizes = [self.vocab_size]
        for stack in (self.encoder, self.decoder):
            layer = stack.layer
            sizes += [stack.depth, layer.width, layer.heads, layer.head_dim, layer.mlp_dim]
        return sizes

    @property
    def max_positions(self) -> int | None:
        return self.positions.count if isinstance(self.positions, PositionTable) else None
