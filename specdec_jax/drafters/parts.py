"""What the trained drafters share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.models.network import Network

_LEAST = 4e6  # a step takes as long as reading this many weights, however small the model is


@dataclasses.dataclass(frozen=True)
class TextStatistics:
    """What a new network takes from its training text."""

    written: np.ndarray  # [V]: how often each token is in an output
    copied: np.ndarray  # [V]: how often it is in that output's source too
    memory: np.ndarray  # [n, width]: samples of the encoder's output
    states: np.ndarray  # [n, 2 * width]: samples of the decoder's states

    def shortlist(self, most: int, copying: bool) -> np.ndarray:
        """The most frequent tokens. For a drafter that can copy, copies count for little."""
        counts = self.written - 0.95 * copying * self.copied
        return np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts))]

    @property
    def frequencies(self) -> np.ndarray:
        """Of each token in the outputs. None is quite zero."""
        return ((self.written + 0.5) / self.written.sum()).astype(np.float32)


def shortlist_places(shortlist: Array, tokens: Array, vocab_size: int) -> Array:
    """Where each token is on the shortlist; -1 if it is not, or is negative itself."""
    places = jnp.full(vocab_size, -1).at[shortlist].set(jnp.arange(len(shortlist)))
    return jnp.where(tokens >= 0, places[tokens], -1)


def share_of_a_step(modules: Any, verifier: Network) -> float:
    """How many weights these have, beside those that one of the verifier's steps reads."""

    def count(tree: Any) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(tree))

    return count(modules) / max(count([verifier.decoder.layers, verifier.output_matrix]), _LEAST)


def waves(positions: Array, width: int) -> Array:
    """Sinusoidal positions."""
    rates = np.geomspace(1, 1e-3, (width + 1) // 2, dtype=np.float32)
    angles = positions[..., None].astype(jnp.float32) * rates
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :width]
