"""The attached drafter, as the loop sees it."""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.attached.network import RECENT, AttachedNetwork, Reading, guesses
from specdec_jax.drafters.attached.scorer import Scorer
from specdec_jax.drafters.attached.tree import draft_tree
from specdec_jax.drafters.parts import share_of_a_step
from specdec_jax.drafters.protocol import NO_GUESS, Progress, Tree
from specdec_jax.kernels.cpu import CpuKernels
from specdec_jax.kernels.protocol import Dense, Span
from specdec_jax.models.network import Network
from specdec_jax.models.protocol import Source


@flax.struct.dataclass
class AttachedState:
    reading: Reading
    states: Array  # [B, 1, :]: the verifier's, from when it chose the last settled token


class _Chain(NamedTuple):
    """A chain while the head picks its tokens."""

    place: Array  # the next to pick for
    drafts: Array  # [B, k]
    chance: Array  # [B]: that all of them pass; 0 once a row has stopped
    recent: Array  # [B, 1, RECENT]
    earlier: Array  # [B, 1, width]: the last token but one, embedded
    caches: tuple[Any, ...]


@flax.struct.dataclass
class AttachedDrafter:
    network: AttachedNetwork
    output_layer: Dense
    forks = True

    @property
    def block_size(self) -> int:
        return self.network.config.block_size

    max_block_size = block_size

    def start(self, verifier: Network, source: Source, memory: Array, slots: int) -> AttachedState:
        states = jnp.zeros((len(memory), 1, 2 * memory.shape[2]), jnp.float32)
        return AttachedState(self.network.read(verifier, source, memory), states)

    def costs(self, verifier: Network) -> tuple[float, float]:
        network = self.network
        block = share_of_a_step(network.layers, verifier) * self.block_size
        return block, share_of_a_step(
            [network.head_layers, network.head_mlp, self.output_layer], verifier
        )

    def draft(self, verifier: Network, state: AttachedState, progress: Progress, k: int) -> Array:
        return self.draft_likely(verifier, state, progress, k, least=0)

    def draft_likely(
        self,
        verifier: Network,
        state: AttachedState,
        progress: Progress,
        k: int,
        least: float,
    ) -> Array:
        network, reading, rows = self.network, state.reading, len(progress.cursor)
        recent, earlier, hidden = self._fill(verifier, state, progress, k)
        scorer = Scorer(network, self.output_layer, reading)

        def pick(chain: _Chain) -> _Chain:
            live = (chain.chance > 0).astype(jnp.int32)
            previous = network.embed(verifier, chain.recent[:, :, -1])
            pair = jnp.concatenate([chain.earlier, previous], axis=-1)[:, None]
            own = hidden[:, :, chain.place, None]
            x, caches = network.head(
                reading, own, pair, chain.caches, Span(jnp.full(rows, chain.place), live)
            )
            scores = scorer.scores(x, guesses(reading, chain.recent), live)
            token, chance = scorer.tokens(network.kernels.argmax(scores)), chain.chance
            if least:
                same = scorer.every_token[:, None] == token[:, :, None]
                chance *= jnp.where(same, jax.nn.softmax(scores), 0).sum(axis=(1, 2))
                chance = jnp.where(chance >= least, chance, 0)
            drafts = chain.drafts.at[:, chain.place].set(
                jnp.where(chance > 0, token[:, 0], NO_GUESS)
            )
            recent = jnp.concatenate([chain.recent[:, :, 1:], token[:, :, None]], axis=-1)
            return _Chain(chain.place + 1, drafts, chance, recent, previous, caches)

        caches = tuple(layer.attention.zeros(rows, k) for layer in network.head_layers)
        drafts, chance = (
            jnp.full((rows, k), NO_GUESS, jnp.int32),
            1 - progress.done.astype("float32"),
        )
        chain = _Chain(jnp.int32(0), drafts, chance, recent, earlier, caches)
        if not least:  # a GPU runs a loop of a known length without asking after each turn
            return jax.lax.fori_loop(0, k, lambda _, chain: pick(chain), chain).drafts
        return jax.lax.while_loop(lambda c: (c.place < k) & c.chance.any(), pick, chain).drafts

    @property
    def draft_tree(self) -> Any:
        return self._draft_tree if self.network.tree and self.block_size > 2 else None

    def _draft_tree(
        self, verifier: Network, state: AttachedState, progress: Progress, size: int
    ) -> Tree:
        recent, _, hidden = self._fill(verifier, state, progress, self.block_size)
        scorer = Scorer(self.network, self.output_layer, state.reading)
        return draft_tree(scorer, verifier, recent, hidden, size)

    def _fill(
        self, verifier: Network, state: AttachedState, progress: Progress, k: int
    ) -> tuple[Array, Array, Array]:
        """The recent tokens, the last but one of them embedded, and the block's hidden states."""
        cursor = progress.cursor[:, None]
        places = (cursor + jnp.arange(1 - RECENT, 1)).clip(0)
        recent = jnp.take_along_axis(progress.tokens, places, axis=1, mode="clip")
        earlier, last = jnp.split(self.network.embed(verifier, recent[:, -2:]), 2, axis=1)
        return (
            recent[:, None],
            earlier,
            self.network.fill(state.reading, state.states, last, cursor, k),
        )

    def observe(
        self, state: AttachedState, states: Array, before: Progress, after: Progress
    ) -> AttachedState:
        last = (after.cursor - before.cursor - 1).clip(0)[:, None, None]
        return AttachedState(state.reading, jnp.take_along_axis(states, last, axis=1))


def as_drafter(network: AttachedNetwork, verifier: Network) -> AttachedDrafter:
    return AttachedDrafter(network, _whole_output_layer(network, verifier))


@jax.jit
def _whole_output_layer(network: AttachedNetwork, verifier: Network) -> Dense:
    """It is most of what a draft reads, so on the CPU kernels it is kept in int8."""
    dtype = (
        jnp.int8 if isinstance(network.kernels, CpuKernels) else network.output.linear.weight.dtype
    )
    return network.output_layer(verifier, jnp.arange(network.config.shortlist), dtype)
