"""The Spec-Drafter, as the loop sees it."""

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.protocol import NO_GUESS, Progress
from specdec_jax.drafters.spec_drafter.network import MASK, Prefix, SpecDrafterNetwork
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Source, Verifier


@flax.struct.dataclass
class SpecDrafterState:
    prefix: Prefix  # the output so far; the start token's slot stays empty
    cached: Array  # [B]: the output tokens in `prefix`. It falls behind while the drafter rests


@flax.struct.dataclass
class SpecDrafter:
    network: SpecDrafterNetwork
    output_rows: Array

    @property
    def block_size(self) -> int:
        return self.network.config.block_size

    max_block_size = block_size

    def start(
        self, verifier: Verifier, source: Source, memory: Array, slots: int
    ) -> SpecDrafterState:
        return SpecDrafterState(self.network.begin(source, slots), jnp.zeros_like(source.lengths))

    def draft(
        self, verifier: Verifier, state: SpecDrafterState, progress: Progress, k: int
    ) -> Array:
        # Masks see each other, so it fills as many as it was trained with, whatever k is.
        masks = jnp.full((len(progress.cursor), 1, self.block_size), MASK)
        hidden = self.network.fill(state.prefix, masks, progress.cursor[:, None])
        logits = self.network.logits(hidden[:, :k], self.output_rows)
        drafts = self.network.shortlist[self.network.kernels.argmax(logits)]
        return jnp.where((state.cached == progress.cursor)[:, None], drafts, NO_GUESS)

    def observe(
        self, state: SpecDrafterState, states: Array, before: Progress, after: Progress
    ) -> SpecDrafterState:
        """Caches the new tokens. That takes one pass, or several after the drafter has rested."""
        size = states.shape[1]

        def extend(state: SpecDrafterState) -> SpecDrafterState:
            span = Span(state.cached + 1, jnp.minimum(after.cursor - state.cached, size))
            places = span.start[:, None] + jnp.arange(size)
            settled = jnp.take_along_axis(after.tokens, places, axis=1, mode="clip")
            prefix = self.network.extend(state.prefix, settled, span)
            return SpecDrafterState(prefix, state.cached + span.live)

        return jax.lax.while_loop(lambda state: (state.cached < after.cursor).any(), extend, state)


def as_drafter(network: SpecDrafterNetwork, verifier: Verifier) -> SpecDrafter:
    return SpecDrafter(network, jax.jit(SpecDrafterNetwork.output_rows)(network))
