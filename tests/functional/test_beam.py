import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from scripted import decode

from specdec_jax.engine.batching import pad_sources
from specdec_jax.functional.policies import Beam, Policy
from specdec_jax.functional.rules import Rules
from specdec_jax.functional.token_lists import TokenSet
from specdec_jax.kernels.protocol import Span

SOURCES = [[5, 9, 4, 8, 1], [7, 3, 1], [12, 1]]


def search(verifier, sources, rules, beam):
    return [row.ids for row in decode(verifier, None, sources, Policy(rules, beam=beam))]


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_a_beam_that_holds_every_output_finds_the_best(penalty):
    verifier, words = tiny.model("t5"), [3, 4, 5]
    banned = tuple(set(range(tiny.VOCAB)) - {*words, tiny.END})
    rules = Rules(max_new_tokens=3, end_tokens=(tiny.END,), suppressed=TokenSet.of(banned))
    texts = [[*ids, tiny.END] for n in range(3) for ids in itertools.product(words, repeat=n)]
    texts += map(list, itertools.product(words, repeat=3))

    def best(ids):
        source = pad_sources([ids] * len(texts), len(texts))
        cache = verifier.new_cache(verifier.encode(source), source.lengths, 3)
        inputs = jnp.array([[0, *text, 0][:3] for text in texts])
        logits = verifier.decode(cache, inputs, Span.leading(jnp.full(len(texts), 3)))[0].logits
        rows = zip(np.asarray(jax.nn.log_softmax(logits)), texts, strict=True)
        return texts[np.argmax([p[range(len(t)), t].sum() / len(t) ** penalty for p, t in rows])]

    assert search(verifier, SOURCES, rules, Beam(40, penalty)) == list(map(best, SOURCES))


def test_a_row_of_a_batch_gets_its_solo_output():
    verifier, rules = tiny.model("bart"), Rules(max_new_tokens=12, end_tokens=(tiny.END, 4, 6))
    solo = [search(verifier, [source], rules, Beam(3))[0] for source in SOURCES]
    assert search(verifier, SOURCES, rules, Beam(3)) == solo
