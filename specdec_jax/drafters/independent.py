"""The independent Spec-Drafter, as the loop sees it."""

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.independent_network import MASK, IndependentNetwork, Prefix
from specdec_jax.drafters.protocol import Progress
from specdec_jax.models.protocol import Source, Span, Verifier


@flax.struct.dataclass
class IndependentDrafter:
    """Its state is the prefix after the start token, which says nothing and is left empty."""

    network: IndependentNetwork
    output_rows: Array

    @classmethod
    def of(cls, network: IndependentNetwork) -> "IndependentDrafter":
        return cls(network, jax.jit(IndependentNetwork.output_rows)(network))

    @property
    def block_size(self) -> int:
        return self.network.config.block_size

    @property
    def max_block_size(self) -> int:
        return self.block_size

    def start(self, verifier: Verifier, source: Source, memory: Array, slots: int) -> Prefix:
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
