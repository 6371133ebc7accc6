"""From a head's vectors to the tokens that they choose: of the shortlist, or of the source."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.attached.network import AttachedNetwork, Reading
from specdec_jax.kernels.protocol import Dense
from specdec_jax.models.sublayers import all_live


class Scorer(NamedTuple):
    network: AttachedNetwork
    output_layer: Dense
    reading: Reading

    def scores(self, x: Array, matched: Array, live: Array | None = None) -> Array:
        """`[B, T, shortlist + S]`, given the lengths from `guesses`."""
        network, live = self.network, all_live(x) if live is None else live
        listed = network.kernels.linear(x, self.output_layer, live)
        return jnp.concatenate([listed, network.source_scores(x, self.reading, matched)], axis=-1)

    @property
    def every_token(self) -> Array:
        """The token of each score."""
        listed = jnp.tile(self.network.shortlist[...], (len(self.reading.tokens), 1))
        return jnp.concatenate([listed, self.reading.tokens], axis=1)

    def tokens(self, choices: Array) -> Array:
        flat = choices.reshape(len(choices), -1)
        return jnp.take_along_axis(self.every_token, flat, 1, mode="clip").reshape(choices.shape)

    def likeliest(self, scores: Array, count: int) -> tuple[Array, Array]:
        """The best tokens, and their chances as if there were no others."""
        best, choices = jax.lax.top_k(scores, min(count, scores.shape[-1]))
        return self.tokens(choices), jax.nn.softmax(best)
