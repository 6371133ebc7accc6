"""A trained drafter's folder, of either kind: its card, and its weights as named arrays."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from specdec_jax.data.paths import Path, local_copy, write_whole
from specdec_jax.drafters.block import BlockDrafter
from specdec_jax.drafters.block_network import BlockNetwork, BlockShape
from specdec_jax.drafters.card import Card
from specdec_jax.drafters.independent import IndependentDrafter
from specdec_jax.drafters.independent_network import IndependentNetwork, IndependentShape
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.errors import explained
from specdec_jax.models.builder import Builder, given_weights, named_weights
from specdec_jax.models.config import ModelConfig
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.sharding import whole

Network = BlockNetwork | IndependentNetwork
Weights = dict[str, np.ndarray]

_FILE = "weights.safetensors"


def export_weights(network: Network) -> Weights:
    """Matrices become bfloat16, which halves what a draft reads and cannot change the output."""
    arrays = {name: whole(array) for name, array in named_weights(network).items()}
    return {name: a.astype(jnp.bfloat16) if a.ndim == 2 else a for name, a in arrays.items()}


def save_drafter(folder: Path, card: Card, weights: Weights) -> None:
    write_whole(folder / _FILE, safetensors.numpy.save(weights))
    card.write(folder)


def read_weights(folder: Path) -> Weights:
    with explained(f"cannot read the weights in {folder}"):
        return safetensors.numpy.load_file(local_copy(folder / _FILE))


def build_network(build: Builder, kind: str, shape: dict[str, Any], model: ModelConfig) -> Network:
    if kind == "attached":
        return BlockNetwork(build, BlockShape(**shape))
    return IndependentNetwork(build, IndependentShape(**shape), model)


def build_drafter(card: Card, weights: Weights, verifier: EncoderDecoder) -> Drafter:
    dtype = next(array.dtype for array in weights.values() if array.ndim == 2)
    build = Builder(given_weights(weights), verifier.kernels, dtype)
    return as_drafter(build_network(build, card.kind, card.network, verifier.config), verifier)


def as_drafter(network: Network, verifier: EncoderDecoder) -> Drafter:
    if isinstance(network, BlockNetwork):
        return BlockDrafter.of(network, verifier)
    return IndependentDrafter.of(network)


def load_drafter(folder: Path, card: Card, verifier: EncoderDecoder) -> Drafter:
    with explained(f"the weights in {folder} do not fit its card"):
        return build_drafter(card, read_weights(folder), verifier)
