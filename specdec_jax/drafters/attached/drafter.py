"""The attached drafter, as the loop sees it."""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.attached.network import RECENT, AttachedNetwork, Reading
from specdec_jax.drafters.protocol import Progress
from specdec_jax.models.protocol import Source
from specdec_jax.models.transformer import EncoderDecoder


@flax.struct.dataclass
class AttachedState:
    reading: Reading
    states: Array  # [B, 1, :]: the verifier's, from when it chose the last settled token


class _Before(NamedTuple):
    """What the head knows of the tokens before the place that it picks for."""

    tokens: Array  # [B, 1, RECENT]
    earlier: Array  # [B, 1, width]: the last but one, embedded
    caches: tuple[Array, ...]


@flax.struct.dataclass
class AttachedDrafter:
    network: AttachedNetwork
    output_rows: Array

    @property
    def block_size(self) -> int:
        return self.network.config.block_size

    max_block_size = block_size

    def start(
        self, verifier: EncoderDecoder, source: Source, memory: Array, slots: int
    ) -> AttachedState:
        states = jnp.zeros((len(memory), 1, 2 * memory.shape[2]), jnp.float32)
        return AttachedState(self.network.read(verifier, source, memory), states)

    def draft(
        self, verifier: EncoderDecoder, state: AttachedState, progress: Progress, k: int
    ) -> Array:
        network, reading, cursor = self.network, state.reading, progress.cursor[:, None]
        places = (cursor + jnp.arange(1 - RECENT, 1)).clip(0)
        recent = jnp.take_along_axis(progress.tokens, places, axis=1)
        earlier, last = jnp.split(network.embed(verifier, recent[:, -2:]), 2, axis=1)
        hidden = network.fill(reading, state.states, last, cursor, k)

        def pick(before: _Before, place: Array) -> tuple[_Before, Array]:
            previous = network.embed(verifier, before.tokens[:, :, -1])
            pair = jnp.concatenate([before.earlier, previous], axis=-1)[:, None]
            x, caches = network.head(reading, hidden[:, :, place, None], pair, before.caches, place)
            token = self._best(x, reading, before.tokens)
            tokens = jnp.concatenate([before.tokens[:, :, 1:], token[:, :, None]], axis=-1)
            return _Before(tokens, previous, caches), token[:, 0]

        caches = tuple(layer.attention.empty_cache(len(cursor), k) for layer in network.head_layers)
        return jax.lax.scan(pick, _Before(recent[:, None], earlier, caches), jnp.arange(k))[1].T

    def _best(self, x: Array, reading: Reading, recent: Array) -> Array:
        network, size = self.network, self.network.config.shortlist
        listed = network.shortlist_scores(x, self.output_rows, slice(None))
        scores = jnp.concatenate([listed, network.source_scores(x, reading, recent)], axis=-1)
        best = network.kernels.argmax(scores)
        copied = jnp.take_along_axis(reading.tokens, (best - size).clip(0), axis=1, mode="clip")
        return jnp.where(best < size, network.shortlist[...].at[best].get(mode="clip"), copied)

    def observe(
        self, state: AttachedState, states: Array, before: Progress, after: Progress
    ) -> AttachedState:
        last = (after.cursor - before.cursor - 1).clip(0)[:, None, None]
        return AttachedState(state.reading, jnp.take_along_axis(states, last, axis=1))


def as_drafter(network: AttachedNetwork, verifier: EncoderDecoder) -> AttachedDrafter:
    places = jnp.arange(network.config.shortlist)
    return AttachedDrafter(network, jax.jit(AttachedNetwork.output_rows)(network, verifier, places))
