"""Seeded property tests of the loop against the plain statements in oracle.py."""

import dataclasses
import functools

import jax
import numpy as np
import oracle
import pytest
import tiny
from scripted import ScriptedDrafter, decode, outputs, rules_of, sized

from specdec_jax import functional as F
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.engine.batching import pad_sources
from specdec_jax.functional.acceptance import Relaxation
from specdec_jax.functional.policies import Drafts, Policy
from specdec_jax.functional.rules import Rules
from specdec_jax.kernels import XlaKernels, choose_kernels

PLAIN = Rules(tiny.POSITIONS, end_tokens=(tiny.END,))
STRICT = rules_of(
    tiny.POSITIONS,
    start_token=2,
    end_tokens=(tiny.END, 7),
    forced_first=(4,),
    forced_last=(tiny.END,),
    suppressed=(5, 9),
    suppressed_first=(3, 6, 8),
    bad_words=((10,), *((a, a + 3) for a in range(3, 20)), (4, 11, 12), (2, 4), (16, 14, 6, 20)),
    no_repeat_ngram_size=2,
    repetition_penalty=1.3,
)
# Its value is part of the key of JAX's caches, so a trace for one platform serves no other.
PRETENDED_PLATFORM = jax.make_user_context()
TRIGRAMS = rules_of(tiny.POSITIONS, end_tokens=(tiny.END,), no_repeat_ngram_size=3)


@functools.cache
def model(family, path="best"):
    return tiny.model(family, XlaKernels() if path == "xla" else choose_kernels())


def random_job(random, batch, rules):
    sources = [
        random.integers(3, tiny.VOCAB, random.integers(1, 30)).tolist() for _ in range(batch)
    ]
    cap = int(random.integers(1, tiny.POSITIONS + 1))
    floor = int(random.integers(0, cap + 1))
    return sources, dataclasses.replace(rules, max_new_tokens=cap, min_new_tokens=floor)


def corrupt(random, output):
    """The right answer with any share of wrong tokens, some of them outside the vocabulary."""
    script = np.pad(output, (0, 100 - len(output)))
    wrong = random.random(100) < random.choice([0, 0.1, 0.4, 1])
    return np.where(wrong, random.integers(-2, tiny.VOCAB + 2, 100), script)


@pytest.mark.parametrize(
    ("family", "path", "k", "batch", "rules"),
    [
        ("t5", "best", 0, 2, STRICT),
        ("t5", "best", 1, 1, PLAIN),
        ("t5", "best", 4, 3, STRICT),
        ("t5", "best", 25, 2, TRIGRAMS),
        ("t5", "xla", 3, 3, TRIGRAMS),
        ("bart", "best", 2, 5, TRIGRAMS),
        ("bart", "best", 7, 1, STRICT),
        ("bart", "xla", 9, 2, STRICT),
    ],
)
def test_exact_mode_is_greedy_whatever_is_drafted(family, path, k, batch, rules):
    random = np.random.default_rng(k)
    for _ in range(12):
        sources, job = random_job(random, batch, rules)
        expected = [oracle.greedy(model(family, "xla"), source, job) for source in sources]
        drafter = ScriptedDrafter.of([corrupt(random, output) for output in expected])
        results = decode(model(family, path), drafter, sources, Policy(job, drafts=Drafts(k)))
        assert [result.ids for result in results] == expected


@pytest.mark.parametrize(("k", "batch", "rules"), [(1, 1, PLAIN), (3, 3, STRICT), (8, 2, TRIGRAMS)])
def test_relaxed_mode_follows_the_rule(k, batch, rules):
    random, verifier, departures = np.random.default_rng(k), model("t5"), 0
    for _ in range(15):
        sources, job = random_job(random, batch, rules)
        beta, tau = int(random.choice([1, 2, 5, 50])), float(random.choice([0, 0.5, 2, np.inf]))
        scripts = random.integers(0, tiny.VOCAB, (batch, 100))
        policy = Policy(job, Relaxation(beta, tau), Drafts(k))
        results = decode(verifier, ScriptedDrafter.of(scripts), sources, policy)
        for source, script, result in zip(sources, scripts, results, strict=True):
            expected = oracle.speculative(verifier, source, job, script, k, beta, tau)
            assert (result.ids, result.steps) == expected
            departures += result.ids != oracle.greedy(verifier, source, job)
    assert departures > 0


@pytest.mark.parametrize("path", ["best", "xla"])
def test_uneven_rows_equal_their_solo_runs(path):
    random, verifier = np.random.default_rng(0), model("t5", path)
    sources = [random.integers(3, tiny.VOCAB, length).tolist() for length in (3, 30, 200)]
    policy = Policy(dataclasses.replace(TRIGRAMS, min_new_tokens=20), drafts=Drafts(4))
    solo = [decode(verifier, CopyDrafter(), [source], policy)[0] for source in sources]
    assert decode(verifier, CopyDrafter(), sources, policy) == solo
    assert len({result.steps for result in solo}) > 1


@pytest.mark.parametrize("path", ["best", "xla"])
def test_a_rejection_at_each_place_leaves_nothing_stale(path):
    k, verifier, source = 4, model("t5", path), [5, 9, 12, 3, 1]
    rules = dataclasses.replace(TRIGRAMS, min_new_tokens=tiny.POSITIONS)
    expected = oracle.greedy(verifier, source, rules)
    for place in range(k + 1):
        script = np.array(expected)
        script[place :: place + 1] = (script[place :: place + 1] + 1) % tiny.VOCAB
        (result,) = decode(
            verifier, ScriptedDrafter.of([script]), [source], Policy(rules, drafts=Drafts(k))
        )
        assert result.ids == expected
        assert result.steps == -(-len(expected) // (place + 1))


@pytest.mark.parametrize("path", ["best", "xla"])
def test_a_block_may_run_off_the_position_table(path):
    verifier, source = model("bart", path), [5, 9, 12, 3, 1]
    rules = dataclasses.replace(TRIGRAMS, min_new_tokens=tiny.POSITIONS)
    expected = oracle.greedy(verifier, source, rules)
    (result,) = decode(
        verifier, ScriptedDrafter.of([expected]), [source], Policy(rules, drafts=Drafts(25))
    )
    assert (result.ids, result.steps, len(expected)) == (expected, 2, tiny.POSITIONS)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_arithmetic_of_a_gpu_and_of_a_tpu_gives_greedys_output(monkeypatch, platform, dtype):
    """Each platform's own branches run here on the CPU: its bfloat16 product, its cache write and
    its attention. They round by shape, so a token may differ where the best two nearly tie.
    """
    taken = []

    def as_if_there(*arguments, default=None, **branches):
        taken.append(branches.get(platform, default))
        return taken[-1](*arguments)

    random, verifier = np.random.default_rng(0), tiny.model("t5", XlaKernels(dtype), dtype)
    sources, job = random_job(random, 6, TRIGRAMS)
    job = dataclasses.replace(job, max_new_tokens=30, min_new_tokens=30)
    plain = tiny.model("t5", XlaKernels())
    scripts = [corrupt(random, oracle.greedy(plain, source, job)) for source in sources]
    with PRETENDED_PLATFORM(platform), monkeypatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", as_if_there)
        results = decode(
            verifier, ScriptedDrafter.of(scripts), sources, Policy(job, drafts=Drafts(4))
        )
    assert len(taken) > 3
    for source, result in zip(sources, results, strict=True):
        for place, token in enumerate(result.ids):
            scores = oracle.scores_after(plain, source, result.ids[:place], job)
            assert scores.max() - scores[token] <= (0.15 if dtype == "bfloat16" else 0)


def test_generate_is_start_and_then_steps_of_draft_verify_and_accept():
    verifier, drafter, sources = model("t5"), CopyDrafter(), [[5, 9, 12, 1], [7, 7, 3, 8, 20, 1]]
    policy = sized(Policy(dataclasses.replace(TRIGRAMS, min_new_tokens=20), drafts=Drafts(4)))
    state = F.start(verifier, drafter, pad_sources(sources, 2), policy)
    for _ in range(3):
        state = F.step(verifier, drafter, state, policy)
    assert [row.steps for row in outputs(state.output())] == [3, 3]
    while not state.done.all():
        block, state = F.draft(verifier, drafter, state, policy)
        verified, state = F.verify(verifier, state, block, policy)
        state = F.accept(verifier, drafter, state, block, verified, policy)
    assert outputs(state.output()) == decode(verifier, drafter, sources, policy)
