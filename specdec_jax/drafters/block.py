"""The attached block drafter, as the loop sees it."""

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.block_network import BlockNetwork, Context
from specdec_jax.drafters.protocol import Progress
from specdec_jax.models.protocol import Source
from specdec_jax.models.transformer import EncoderDecoder


@flax.struct.dataclass
class BlockState:
    context: Context
    states: Array  # [B, 1, :]: the verifier's, from when it chose the last settled token


@flax.struct.dataclass
class BlockDrafter:
    network: BlockNetwork
    output_rows: Array

    @classmethod
    def attach(cls, network: BlockNetwork, verifier: EncoderDecoder) -> "BlockDrafter":
        return cls(network, jax.jit(BlockNetwork.output_rows)(network, verifier))

    @property
    def block_size(self) -> int:
        return self.network.config.block_size

    @property
    def max_block_size(self) -> int:
        return self.block_size

    def start(
        self, verifier: EncoderDecoder, source: Source, memory: Array, slots: int
    ) -> BlockState:
        states = jnp.zeros((len(memory), 1, 2 * memory.shape[2]), jnp.float32)
        return BlockState(self.network.context(memory, source.lengths), states)

    def draft(
        self, verifier: EncoderDecoder, state: BlockState, progress: Progress, k: int
    ) -> Array:
        network, cursor = self.network, progress.cursor[:, None]
        recent = jnp.take_along_axis(progress.tokens, (cursor - jnp.array([1, 0])).clip(0), axis=1)
        earlier, last = jnp.split(network.embed(verifier, recent), 2, axis=1)
        hidden = network.block(state.context, state.states, last, cursor, k)

        def pick(before: tuple[Array, Array], hidden: Array) -> tuple[tuple[Array, Array], Array]:
            logits = network.logits(hidden[:, None], *before, self.output_rows)
            token = network.shortlist[network.kernels.argmax(logits)]
            return (before[1], network.embed(verifier, token)), token[:, 0]

        return jax.lax.scan(pick, (earlier, last), hidden.swapaxes(0, 1))[1].T

    def observe(
        self, state: BlockState, states: Array, before: Progress, after: Progress
    ) -> BlockState:
        last = (after.cursor - before.cursor - 1).clip(0)
        return BlockState(state.context, jnp.take_along_axis(states, last[:, None, None], axis=1))
