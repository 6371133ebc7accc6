"""Relaxed mode's default with an attached drafter, in which a runner-up may replace a token."""

import dataclasses

import flax.struct
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny

from specdec_jax import SpecDec
from specdec_jax import functional as F

TEXTS = tiny.sentences(12, seed=3)
RELAXED = {"beta": 3, "tau": 1.5, "no_repeat_ngram_size": 2}


@flax.struct.dataclass
class Bigrams:
    """A verifier whose logits depend on the last token alone."""

    logits: jnp.ndarray
    vocab_size = 8

    def encode(self, source):
        return source.lengths

    def new_cache(self, memory, source_lengths, slots):
        return memory

    def decode(self, cache, tokens, span):
        return self.logits[tokens], cache

    def keep_path(self, cache, start, path):
        return cache


@flax.struct.dataclass
class NoDrafts:
    block_size = max_block_size = 2
    forks = True

    def start(self, verifier, source, memory, slots):
        return source.lengths

    def draft_likely(self, verifier, state, progress, k, least):
        return jnp.full((len(state), k), -1, jnp.int32)

    def observe(self, state, states, before, after):
        return state


@pytest.mark.parametrize(
    ("runner_up", "doubt", "expected"),
    [(4.8, 5, [3, 7, 1]), (4.8, -9, [2, 4, 1]), (3.9, 5, [2, 4, 1])],
    ids=["the best token leads into doubt", "it does not", "the runner-up is past tau"],
)
def test_the_runner_up_wins_if_what_follows_it_is_likelier(runner_up, doubt, expected):
    logits = np.full((8, 8), -9, np.float32)
    logits[0, [2, 3]] = 5, runner_up
    logits[2, [4, 5, 6]] = 5.1, doubt, doubt
    logits[3, 7] = logits[4:, 1] = 5
    policy = F.policy(start_token=0, end_tokens=1, max_new_tokens=6, beta=2, logprobs=True)
    source = F.Source(jnp.ones((1, 2), jnp.int32), jnp.array([2]))
    output = F.generate(Bigrams(jnp.array(logits)), NoDrafts(), source, policy)
    assert output.ids[0, : output.lengths[0]].tolist() == expected
    first = logits[0, expected[0]] - np.logaddexp.reduce(logits[0])
    assert output.logprobs[0, 0] == pytest.approx(first, abs=1e-5)


@pytest.fixture(scope="module")
def model(t5_folder, trained):
    return SpecDec.from_pretrained(t5_folder, trained)


@pytest.fixture(scope="module")
def results(model):
    found = model.generate(TEXTS, batch_size=4, logprobs=True, **RELAXED)
    assert model.last_choice.first.forks
    return found


def test_every_token_passes_the_rule_and_has_its_own_logprob(model, results):
    rules, verifier, departures = model.policy(**RELAXED).rules, model.verifier, 0
    for text, result in zip(TEXTS, results, strict=True):
        source = model.tokenizer.encode(text)
        assert oracle.finished(result.ids, rules)
        for place, token in enumerate(result.ids):
            scores = oracle.scores_after(verifier, source, result.ids[:place], rules)
            assert (scores > scores[token]).sum() < 3 and scores.max() - scores[token] <= 1.501
            departures += token != scores.argmax()
        expected = oracle.logprobs(verifier, source, result.ids)
        np.testing.assert_allclose(result.logprobs, expected, atol=1e-4)
    assert departures > 0


def test_the_output_is_the_same_when_streamed_and_when_judged_by_all_scores(model, results):
    assert ["".join(model.stream(text, **RELAXED)) for text in TEXTS] == [r.text for r in results]
    policy = model.policy(**RELAXED)
    rule = dataclasses.replace(policy.acceptance, candidates=0)
    policy = dataclasses.replace(policy, acceptance=rule)
    output = F.generate(model.verifier, model.drafter, model.tokenize(TEXTS), policy)
    pairs = zip(output.ids.tolist(), output.lengths.tolist(), strict=True)
    assert [ids[:length] for ids, length in pairs] == [result.ids for result in results]
