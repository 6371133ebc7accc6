"""The Spec-Drafter, as the loop sees it."""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.lattice import CANDIDATES, likeliest_paths, tree_of
from specdec_jax.drafters.parts import share_of_a_step
from specdec_jax.drafters.protocol import Progress, Tree
from specdec_jax.drafters.spec_drafter.network import MASK, Prefix, SpecDrafterNetwork
from specdec_jax.kernels.protocol import Dense, Span
from specdec_jax.models.protocol import Source, Verifier


@flax.struct.dataclass
class SpecDrafter:
    network: SpecDrafterNetwork
    output_layer: Dense

    @property
    def block_size(self) -> int:
        return self.network.config.block_size

    max_block_size = block_size

    def start(self, verifier: Verifier, source: Source, memory: Array, slots: int) -> Prefix:
        """Its state is the output so far. The start token's slot stays empty."""
        return self.network.begin(source, slots)

    def costs(self, verifier: Any) -> tuple[float, float]:
        layers = share_of_a_step(self.network.layers, verifier)
        return 2 * layers * self.block_size, share_of_a_step(self.output_layer, verifier)

    def draft(self, verifier: Verifier, state: Prefix, progress: Progress, k: int) -> Array:
        best = self.network.kernels.argmax(self._logits(state, progress, k))
        return self.network.shortlist[best]

    def draft_tree(self, verifier: Verifier, state: Prefix, progress: Progress, size: int) -> Tree:
        """Its places are independent, so a candidate is as likely after one token as another."""
        logits = self._logits(state, progress, min(size, self.block_size))
        count = min(CANDIDATES, logits.shape[2])
        chances, best = jax.lax.top_k(jax.nn.log_softmax(logits), count)
        tokens, chances = self.network.shortlist[best], chances[:, :, None].repeat(count, 2)
        return tree_of(likeliest_paths(tokens, chances, size))

    def _logits(self, state: Prefix, progress: Progress, k: int) -> Array:
        # Masks see each other, so it fills as many as it was trained with, whatever k is.
        masks = jnp.full((len(progress.cursor), 1, self.block_size), MASK)
        hidden = self.network.fill(state, masks, progress.cursor[:, None])
        return self.network.logits(hidden[:, :k], self.output_layer)

    def observe(self, state: Prefix, states: Array, before: Progress, after: Progress) -> Prefix:
        span = Span(before.cursor + 1, after.cursor - before.cursor)
        places = span.start[:, None] + jnp.arange(states.shape[1])
        settled = jnp.take_along_axis(after.tokens, places, axis=1, mode="clip")
        return self.network.extend(state, settled, span)


def as_drafter(network: SpecDrafterNetwork, verifier: Verifier) -> SpecDrafter:
    return SpecDrafter(network, jax.jit(SpecDrafterNetwork.output_layer)(network))
