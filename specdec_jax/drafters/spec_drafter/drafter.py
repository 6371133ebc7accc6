"""The Spec-Drafter, as the loop sees it."""

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.protocol import Progress
from specdec_jax.drafters.spec_drafter.network import MASK, Prefix, SpecDrafterNetwork
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Source, Verifier


@flax.struct.dataclass
class SpecDrafter:
    network: SpecDrafterNetwork
    output_rows: Array

    @property
    def block_size(self) -> int:
        return self.network.config.block_size

    max_block_size = block_size

    def start(self, verifier: Verifier, source: Source, memory: Array, slots: int) -> Prefix:
        """Its state is the output so far. The start token's slot stays empty."""
        return self.network.begin(source, slots)

    def draft(self, verifier: Verifier, state: Prefix, progress: Progress, k: int) -> Array:
        # Masks see each other, so it fills as many as it was trained with, whatever k is.
        masks = jnp.full((len(progress.cursor), 1, self.block_size), MASK)
        hidden = self.network.fill(state, masks, progress.cursor[:, None])
        logits = self.network.logits(hidden[:, :k], self.output_rows)
        return self.network.shortlist[self.network.kernels.argmax(logits)]

    def observe(self, state: Prefix, states: Array, before: Progress, after: Progress) -> Prefix:
        span = Span(before.cursor + 1, after.cursor - before.cursor)
        places = span.start[:, None] + jnp.arange(states.shape[1])
        settled = jnp.take_along_axis(after.tokens, places, axis=1, mode="clip")
        return self.network.extend(state, settled, span)


def as_drafter(network: SpecDrafterNetwork, verifier: Verifier) -> SpecDrafter:
    return SpecDrafter(network, jax.jit(SpecDrafterNetwork.output_rows)(network))
