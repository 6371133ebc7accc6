"""A drafter and a verifier that do as a test tells them."""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from specdec_jax.drafters.protocol import Tree
from specdec_jax.functional import loop
from specdec_jax.functional.prefill import Arrivals, StateShape, prefill
from specdec_jax.kernels import choose_kernels
from specdec_jax.models.protocol import Scored
from specdec_jax.runtime.batching import pad_sources
from specdec_jax.runtime.search import Decoded

SLOTS = 40


@flax.struct.dataclass
class ScriptedDrafter:
    """Drafts `script[row, i]` for output position i."""

    script: jax.Array
    max_block_size = None

    @classmethod
    def of(cls, scripts):
        padded = [np.pad(np.array(script), (0, 128 - len(script))) for script in scripts]
        return cls(jnp.array(np.stack(padded), jnp.int32))

    def start(self, verifier, source, memory, slots):
        return ()

    def draft(self, verifier, state, progress, k):
        return jnp.take_along_axis(self.script, progress.cursor[:, None] + jnp.arange(k), axis=1)

    def observe(self, state, states, before, after):
        return state


@flax.struct.dataclass
class ScriptedTrees(ScriptedDrafter):
    """Drafts the tree `script[row, i]` with `parents[row, i]` when the output has i tokens."""

    parents: jax.Array
    depth: int = flax.struct.field(pytree_node=False)

    def draft_tree(self, verifier, state, progress, size):
        at = jnp.arange(len(self.script)), progress.cursor
        return Tree(self.script[at], self.parents[at], self.depth)


@flax.struct.dataclass
class ScriptedVerifier:
    """Gives `logits[i]` for output position i, whatever came before."""

    logits: jax.Array
    vocab_size = 10
    kernels = choose_kernels()

    @classmethod
    def wanting(cls, tokens):
        """Likes `tokens[i]` best at position i, and then the highest ids."""
        logits = np.tile(np.linspace(0.1, 1, cls.vocab_size, dtype=np.float32), (128, 1))
        logits[np.arange(len(tokens)), tokens] = 1.5
        return cls(jnp.array(logits))

    def as_output(self, ids):
        return ids

    def encode(self, source):
        return jnp.zeros((*source.ids.shape, 1))

    def new_cache(self, *_):
        return ()

    empty_cache = follow = new_cache

    def score(self, cache, tokens, span):
        logits = self.logits[span.positions(tokens.shape[1])]
        return Scored(logits, logits, logits), cache

    def best(self, scored, limits, live):
        return self.kernels.argmax(limits.applied(scored.logits))


def first_state(verifier, drafter, source, policy):
    rows, slots = source.ids.shape
    shape = StateShape(
        rows, slots, SLOTS, policy.drafts, True, policy.rules.start_token, policy.logprobs
    )
    state = prefill(
        verifier,
        drafter,
        Arrivals(source, pad_sources([], rows, 0), jnp.arange(rows), jnp.arange(rows)),
        shape,
    )
    cache = verifier.new_cache(verifier.encode(source), source.lengths, shape.cache_slots)
    return dataclasses.replace(state, cache=cache)


def outputs(state):
    rows = jax.device_get((state.progress.tokens, state.progress.cursor, state.history.settled))
    return [
        Decoded(tokens[1 : cursor + 1].tolist(), np.count_nonzero(settled))
        for tokens, cursor, settled in zip(*rows, strict=True)
    ]


@jax.jit
def _decode(verifier, drafter, source, policy):
    state = first_state(verifier, drafter, source, policy)
    return loop.run(verifier, drafter, state, policy, SLOTS, len(source.ids))[1]


def decode(verifier, drafter, sources, policy):
    """Weights, scripts and caps are traced, so tests that vary them share one compiled loop."""
    return outputs(_decode(verifier, drafter, pad_sources(sources, len(sources)), policy))
