"""Decodes training sources with the verifier, keeping its states."""

from collections.abc import Iterator

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.drafters.protocol import NO_GUESS, Progress
from specdec_jax.errors import if_out_of_memory
from specdec_jax.kernels.xla import unit_rms
from specdec_jax.models.protocol import Source, Verifier
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.runtime.batching import Request, Sources, shard_rows
from specdec_jax.runtime.engine import Engine
from specdec_jax.runtime.policy import search_for
from specdec_jax.runtime.pretrained import Pretrained
from specdec_jax.runtime.search import Pace
from specdec_jax.runtime.worker import worker
from specdec_jax.training.data.shards import Sentence

_FEWEST_ROWS = 32
_LESS_MEMORY = "lower --distill-batch-size, or split the model with --mesh model=N"


@flax.struct.dataclass
class Recording:
    """Both are scaled to unit RMS, so float16 can hold them."""

    memory: Array  # [B, S, width]
    states: Array  # [B, slots, 2 * width]


@flax.struct.dataclass
class Recorder:
    """A drafter that only watches. Computing the states again would double the cost."""

    width: int = flax.struct.field(pytree_node=False)
    block_size = max_block_size = 0

    def start(self, verifier: Verifier, source: Source, memory: Array, slots: int) -> Recording:
        states = jnp.zeros((len(memory), slots, 2 * self.width), jnp.float16)
        return Recording(unit_rms(memory)[:, :, : self.width].astype(jnp.float16), states)

    def draft(self, verifier: Verifier, state: Recording, progress: Progress, k: int) -> Array:
        return jnp.full((len(progress.cursor), k), NO_GUESS)

    def observe(
        self, state: Recording, states: Array, before: Progress, after: Progress
    ) -> Recording:
        rows, places = jnp.indices(states.shape[:2])
        where = state.states.at[rows, before.cursor[:, None] + places]
        return Recording(state.memory, where.set(states[..., : 2 * self.width].astype("float16")))


def distilling_rows(batch_size: int | None, engine: Engine, count: int | None = None) -> int:
    shards = engine.layout.data
    return shard_rows(batch_size or max(_FEWEST_ROWS, engine.device.rows) * shards, shards, count)


class Teacher:
    def __init__(
        self,
        model: Pretrained,
        options: DecodeOptions,
        width: int,
        batch_size: int | None,
        count: int,
    ):
        """For `count` sources. It keeps states if `width` is the model's, and none if it is 0."""
        self._engine = engine = Engine(model.verifier, Recorder(width), model.layout)
        self._pace, share = Pace(distilling_rows(batch_size, engine, count)), model.layout.share
        self.batch, self.shares = self._pace.rows * len(share.shards), share.count
        self._search = search_for(engine, model.policy(options), shrink=not batch_size)

    @property
    def compiling(self) -> float:
        return self._engine.compiling

    def decode(self, sources: Sources) -> Iterator[tuple[int, Sentence]]:
        """The index and the sentence of each of this host's sources, as they finish."""
        requests = [Request(*pair) for pair in enumerate(sources)]
        with if_out_of_memory(_LESS_MEMORY), worker() as start:
            for index, found in start(self._search.decode(requests, self._pace)):
                source, output = np.array(sources[index], np.int32), np.array(found.ids, np.int32)
                memory, states = found.seen.memory[: len(source)], found.seen.states[: len(output)]
                # These are copied, since a slice would keep its neighbours in memory.
                yield index, Sentence(source, np.array(memory), output, np.array(states))
