"""T5Gemma has only the public `Verifier` protocol, and everything above it must still work."""

import jax
import numpy as np
import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError, train
from specdec_jax import functional as F
from specdec_jax.models.protocol import OptimizedVerifier

TEXTS = tiny.sentences(9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_t5gemma(tmp_path_factory.mktemp("t5gemma"))


@pytest.fixture(scope="module")
def model(folder):
    return SpecDec.from_pretrained(folder, "copy")


@pytest.fixture(scope="module")
def greedy(model):
    return model.generate(TEXTS, block_size=0, batch_size=2, logprobs=True)


def ids(results):
    return [result.ids for result in results]


def test_steps_with_a_cache_give_the_scores_of_one_pass(model, greedy):
    assert not isinstance(model.verifier, OptimizedVerifier)
    assert len({tuple(each) for each in ids(greedy)}) > 1 and max(map(len, ids(greedy))) > 8
    for stepped, scored in zip(greedy, model.score(TEXTS, ids(greedy)), strict=True):
        np.testing.assert_allclose(stepped.logprobs, scored.logprobs, atol=1e-4)


def test_a_tree_of_copies_is_exact(model, greedy):
    assert ids(model.generate(TEXTS, tree_size=7, batch_size=2)) == ids(greedy)


def test_a_smaller_model_drafts(model, folder, greedy):
    results = model.replace(drafter=folder).generate(TEXTS, block_size=3, batch_size=2)
    assert ids(results) == ids(greedy)
    assert 2 * sum(r.steps for r in results) < sum(r.steps for r in greedy)


def test_an_attached_drafter_learns(model, folder, greedy, tmp_path):
    sizes = {"width": 32, "heads": 2, "mlp_dim": 64, "block_size": 4, "tree_depth": 0}
    budget = {"steps": 60, "learning_rate": 0.02, "evaluations": 1, "timing_seconds": 0}
    train(model=folder, input=tiny.sentences(200, seed=1), output=tmp_path, **sizes, **budget)
    results = model.replace(drafter=tmp_path).generate(TEXTS, block_size=4, batch_size=2)
    assert ids(results) == ids(greedy)
    assert sum(r.steps for r in results) < 0.8 * sum(r.steps for r in greedy)
    with pytest.raises(SpecDecError, match="use kind='attached'"):
        train(model=folder, input=TEXTS, output=tmp_path / "other", kind="independent")


def test_it_has_gradients(folder):
    model = SpecDec.from_pretrained(folder, "none", kernels="xla")
    source, target = model.tokenize(TEXTS[:2]), model.tokenize_targets(TEXTS[2:4])
    gradients = jax.grad(lambda v: F.score(v, source, target, model.policy()).sum())(model.verifier)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradients))
