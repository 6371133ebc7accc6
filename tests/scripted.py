"""A drafter and a verifier that do as a test tells them."""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from specdec_jax import functional as F
from specdec_jax.drafters.protocol import Tree
from specdec_jax.engine.batching import pad_sources
from specdec_jax.engine.scheduler import Decoded
from specdec_jax.functional.rules import NoRepeats, Rules
from specdec_jax.functional.token_lists import BOUNDARY, BadWords, TokenSet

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

    @property
    def vocab_size(self):
        return self.logits.shape[1]

    @classmethod
    def wanting(cls, tokens):
        """Likes `tokens[i]` best at position i, and then the highest ids."""
        logits = np.tile(np.linspace(0.1, 1, 10, dtype=np.float32), (128, 1))
        logits[np.arange(len(tokens)), tokens] = 1.5
        return cls(jnp.array(logits))

    def encode(self, source):
        return jnp.zeros((*source.ids.shape, 1))

    def new_cache(self, *_):
        return ()

    keep_path = new_cache

    def decode(self, cache, tokens, span):
        return self.logits[span.positions(tokens.shape[1])], cache


def sized(policy):
    """Caps are traced, so tests that vary them share one compiled loop."""
    return dataclasses.replace(policy, slots=SLOTS)


def outputs(output):
    rows = jax.device_get((output.ids, output.lengths, output.steps))
    return [Decoded(ids[:length].tolist(), steps) for ids, length, steps in zip(*rows, strict=True)]


def decode(verifier, drafter, sources, policy):
    source = pad_sources(sources, len(sources))
    return outputs(F.generate(verifier, drafter, source, sized(policy)))


def rules_of(
    cap,
    suppressed=(),
    suppressed_first=(),
    bad_words=(),
    bad_words_after_boundary=(),
    word_boundaries=(),
    no_repeat_ngram_size=0,
    **others,
):
    """Makes generation rules from plain tuples."""
    words = [*bad_words, *((BOUNDARY, *word) for word in bad_words_after_boundary)]
    is_boundary = np.isin(np.arange(32), word_boundaries) if word_boundaries else None
    return Rules(
        cap,
        suppressed=TokenSet.of(suppressed),
        suppressed_first=TokenSet.of(suppressed_first),
        bad_words=BadWords.of(words, is_boundary) if words else None,
        no_repeats=NoRepeats.of(no_repeat_ngram_size),
        **others,
    )
