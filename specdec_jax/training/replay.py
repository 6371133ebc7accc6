"""Measures a drafter on distilled sentences, without running the verifier.

In exact mode a draft passes if it is the verifier's next token, and that is on record.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.drafters.protocol import Drafter, Progress
from specdec_jax.models.protocol import Verifier
from specdec_jax.training.batch import NOTHING, Batch
from specdec_jax.training.shards import Sentence

_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Acceptance:
    tokens_per_step: float
    by_position: list[float]
    """The share of steps in which the first 1, 2, ... k drafts all passed."""


def replay(
    drafter: Drafter, verifier: Verifier, sentences: Sequence[Sentence], start_token: int
) -> Acceptance:
    sentences = sorted(sentences, key=lambda sentence: len(sentence.output))
    slots = max(len(s.source) for s in sentences), len(sentences[-1].output)
    blank = Sentence(*(part[:1] for part in vars(sentences[0]).values()))
    cursor = np.tile(np.arange(1, slots[1] + 1), (_ROWS, 1))  # takes the states of every token
    reached = np.zeros(drafter.block_size + 1, int)
    for first in range(0, len(sentences), _ROWS):
        rows = sentences[first : first + _ROWS]
        batch = Batch.of(rows + [blank] * (_ROWS - len(rows)), cursor, slots, start_token)
        reached += _count(drafter, verifier, batch, len(rows), drafter.block_size)
    steps, tokens = int(reached[0]), sum(len(sentence.output) for sentence in sentences)
    return Acceptance(tokens / steps, (reached[1:] / steps).tolist())


@functools.partial(jax.jit, static_argnames="k")
def _count(drafter: Drafter, verifier: Verifier, batch: Batch, rows: int, k: int) -> Array:
    """The steps of the first `rows` rows in which at least 0, 1, ... k drafts passed."""
    output = jnp.asarray(batch.output)
    lengths = (output != NOTHING).sum(axis=1, dtype=jnp.int32) * (jnp.arange(len(output)) < rows)
    tokens = jnp.pad(output, ((0, 0), (1, 0)), constant_values=batch.start_token)

    def settled(cursor: Array) -> Progress:
        known = jnp.arange(tokens.shape[1]) <= cursor[:, None]
        return Progress(jnp.where(known, tokens, batch.start_token), cursor, cursor == lengths)

    def step(carry: tuple[Progress, Any, Array]) -> tuple[Progress, Any, Array]:
        before, state, reached = carry
        places = before.cursor[:, None] + jnp.arange(k + 1)
        wanted = jnp.take_along_axis(output, places[:, :k], axis=1, mode="clip")
        right = drafter.draft(verifier, state, before, k) == wanted
        passed = jnp.cumprod(right & (places[:, :k] < lengths[:, None]), axis=1).sum(axis=1)
        after = settled(jnp.minimum(before.cursor + passed + 1, lengths))
        states = jnp.take_along_axis(batch.states, places[:, :, None], axis=1, mode="clip")
        reached += ((passed[:, None] >= jnp.arange(k + 1)) & ~before.done[:, None]).sum(axis=0)
        return after, drafter.observe(state, states.astype(jnp.float32), before, after), reached

    memory = jnp.asarray(batch.memory, jnp.float32)
    state = drafter.start(verifier, batch.source, memory, tokens.shape[1])
    start = settled(jnp.zeros_like(lengths)), state, jnp.zeros(k + 1, jnp.int32)
    return jax.lax.while_loop(lambda carry: ~carry[0].done.all(), step, start)[2]
