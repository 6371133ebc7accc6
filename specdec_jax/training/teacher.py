"""Decodes training sources with the verifier, keeping its states."""

import functools
from collections.abc import Iterator, Sequence

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.decoding.batching import batches, bucket
from specdec_jax.decoding.beam import Beam, beam_search
from specdec_jax.decoding.engine import Engine
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.rules import Rules
from specdec_jax.drafters.protocol import NO_GUESS, Progress
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.protocol import Source, Span, Verifier
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.training.shards import Sentence


@flax.struct.dataclass
class Recording:
    """Both have unit RMS, so float16 holds them."""

    memory: Array  # [B, S, width]
    states: Array  # [B, slots, 2 * width]

    @classmethod
    def of(cls, memory: Array, states: Array, width: int) -> "Recording":
        kept = unit_rms(memory)[:, :, :width], states[:, :, : 2 * width]
        return cls(*(part.astype(jnp.float16) for part in kept))


@flax.struct.dataclass
class Recorder:
    """Sits in the drafter's seat to see the states; computing them again would double the cost."""

    width: int = flax.struct.field(pytree_node=False)
    block_size = max_block_size = 0

    def start(self, verifier: Verifier, source: Source, memory: Array, slots: int) -> Recording:
        return Recording.of(memory, jnp.zeros((len(memory), slots, 2 * self.width)), self.width)

    def draft(self, verifier: Verifier, state: Recording, progress: Progress, k: int) -> Array:
        return jnp.full((len(progress.cursor), k), NO_GUESS)

    def observe(
        self, state: Recording, states: Array, before: Progress, after: Progress
    ) -> Recording:
        places = state.states.at[jnp.arange(len(states)), before.cursor]
        return Recording(state.memory, places.set(states[:, 0, : 2 * self.width].astype("float16")))


class Teacher:
    def __init__(self, verifier: EncoderDecoder, rules: Rules, beam: Beam, keep_states: bool):
        self._verifier, self._rules, self._beam = verifier, rules, beam
        self.width = verifier.config.width * keep_states
        self._engine = Engine(verifier, Recorder(self.width))

    def decode(self, sources: Sequence[Sequence[int]], rows: int) -> Iterator[tuple[int, Sentence]]:
        """Each source's index and sentence, as they finish."""
        for indices, batch in batches(sources, rows):
            tokens, lengths, recording = jax.device_get(self._finish(batch))
            for row, index in enumerate(indices):
                source, length = np.array(sources[index], np.int32), lengths[row]
                parts = (
                    recording.memory[row, : len(source)],
                    tokens[row, 1 : length + 1],
                    recording.states[row, :length],
                )
                yield index, Sentence(source, *map(np.array, parts))  # copies free the batch

    def _finish(self, source: Source) -> tuple[Array, Array, Recording]:
        if self._beam.size > 1:
            slots = bucket(self._rules.max_new_tokens) + 1
            return _search(self._verifier, source, self._rules, self._beam, slots, self.width)
        state = self._engine.finish(source, Policy(self._rules))
        return state.progress.tokens, state.progress.cursor, state.drafter


@functools.partial(jax.jit, static_argnames=("slots", "width"))
def _search(
    verifier: EncoderDecoder, source: Source, rules: Rules, beam: Beam, slots: int, width: int
) -> tuple[Array, Array, Recording]:
    """Which hypothesis wins is known only at the end, so its states take one more pass."""
    memory = verifier.encode(source)
    found = beam_search(verifier, memory, source.lengths, rules, beam, slots)
    tokens, lengths = found.tokens[:, 0], found.lengths[:, 0]
    cache = verifier.new_cache(memory, source.lengths, slots)
    scored, _ = verifier.score(cache, tokens, Span.leading(lengths))
    return tokens, lengths, Recording.of(memory, scored.states, width)
