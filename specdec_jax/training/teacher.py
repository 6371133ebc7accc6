"""Decodes training sources with the verifier, keeping its states."""

from collections.abc import Iterator
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.decoding.batching import Sources
from specdec_jax.decoding.beam import Beam, beam_search
from specdec_jax.decoding.engine import Engine
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.pretrained import Pretrained
from specdec_jax.decoding.rules import Rules
from specdec_jax.decoding.slots import Task
from specdec_jax.drafters.protocol import NO_GUESS, Progress
from specdec_jax.errors import if_out_of_memory
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.protocol import Source, Span, Verifier
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.options import DecodeOptions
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
    def __init__(self, model: Pretrained, options: DecodeOptions, width: int):
        """It keeps states if `width` is the model's, and none if it is 0."""
        self._rules, self._beam = model.rules(options), model.defaults.beam(options)
        self._engine = Engine(model.verifier, Recorder(width), model.layout)

    def decode(self, sources: Sources, rows: int) -> Iterator[tuple[int, Sentence]]:
        """The index and the sentence of each of this host's sources, as they finish."""
        with if_out_of_memory("lower --distill-batch-size, or split the model with --mesh model=N"):
            for index, ids, recording in self._outputs(sources, rows):
                source, output = np.array(sources[index], np.int32), np.array(ids, np.int32)
                memory, states = recording.memory[: len(source)], recording.states[: len(output)]
                # The copies let go of the batch.
                yield index, Sentence(source, np.array(memory), output, np.array(states))

    def _outputs(self, sources: Sources, rows: int) -> Iterator[tuple[int, Any, Recording]]:
        if self._beam.size == 1:
            tasks = [Task(*pair) for pair in enumerate(sources)]
            for index, output in self._engine.decode(tasks, Policy(self._rules), rows, (0,)):
                yield index, output.ids, output.seen
            return
        for index, found in self._engine.in_batches(search, sources, rows, self._rules, self._beam):
            tokens, length, recording = found
            yield index, tokens[1 : length + 1], recording


def search(
    verifier: EncoderDecoder,
    recorder: Recorder,
    source: Source,
    rules: Rules,
    beam: Beam,
    slots: int,
) -> tuple[Array, Array, Recording]:
    """Which hypothesis wins is known only at the end, so its states take one more pass."""
    memory = verifier.encode(source)
    tokens, lengths, _ = beam_search(verifier, memory, source.lengths, rules, beam, slots)
    cache = verifier.new_cache(memory, source.lengths, 0)
    scored, _ = verifier.score(cache, tokens, Span.leading(lengths))
    return tokens, lengths, Recording.of(memory, scored.states, recorder.width)
