"""Turns the vectors of the attached drafter's heads into scores, and choices into tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.attached.network import AttachedNetwork, EncodedSource
from specdec_jax.kernels.protocol import Dense
from specdec_jax.models.sublayers import all_live


class Scorer(NamedTuple):
    """Scores the choices for a draft: each shortlist token, and then each source position."""

    network: AttachedNetwork
    output_layer: Dense
    encoded: EncodedSource

    def scores(self, x: Array, matched: Array, live: Array | None = None) -> Array:
        """Returns the scores `[B, T, shortlist + S]` of `x[B, T, width]`.

        `matched[B, T, S]` comes from `copy_match_lengths`.
        """
        network = self.network
        if live is None:
            live = all_live(x)
        listed = network.kernels.linear(x, self.output_layer, live)
        return jnp.concatenate([listed, network.source_scores(x, self.encoded, matched)], axis=-1)

    @property
    def every_token(self) -> Array:
        """The token `[B, shortlist + S]` that each choice stands for."""
        listed = jnp.tile(self.network.shortlist[...], (len(self.encoded.tokens), 1))
        return jnp.concatenate([listed, self.encoded.tokens], axis=1)

    def tokens(self, choices: Array) -> Array:
        """Returns the tokens for `choices[B, ...]`, which index the scores' last axis."""
        flat = choices.reshape(len(choices), -1)
        return jnp.take_along_axis(self.every_token, flat, 1, mode="clip").reshape(choices.shape)

    def likeliest(self, scores: Array, count: int) -> tuple[Array, Array]:
        """Returns the `count` best tokens, and their probabilities as if there were no others."""
        best, choices = jax.lax.top_k(scores, min(count, scores.shape[-1]))
        return self.tokens(choices), jax.nn.softmax(best)
