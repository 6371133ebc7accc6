"""Trees of drafts: seeded random ones against plain decoding, and scripted ones by hand."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny
from scripted import SLOTS, ScriptedTrees, ScriptedVerifier, decode
from test_loop_properties import PLAIN, STRICT, TRIGRAMS, model, random_job

from specdec_jax.drafters import lattice
from specdec_jax.functional.acceptance import Relaxation
from specdec_jax.functional.policies import Drafts, Policy
from specdec_jax.functional.rules import Rules
from specdec_jax.functional.sampling import Sampling

DEPTH = 4


def random_trees(random, outputs, size):
    """For each cursor: many right tokens, some twice, among wrong ones and impossible parents."""
    tokens, parents = np.zeros((2, len(outputs), SLOTS + 1, size), np.int32)
    for row, cursor in np.ndindex(tokens.shape[:2]):
        depths, coming = [0], [*outputs[row][cursor:], *[3] * (size + 1)]
        for node in range(size):
            parent = random.integers(max(node - 4, 0), node + 1)
            depths.append(depths[parent] + 1)
            token = random.choice([coming[depths[parent]], random.integers(-2, tiny.VOCAB + 2)])
            parent = random.choice([parent, -1, node + 1, 999], p=[0.94, 0.02, 0.02, 0.02])
            tokens[row, cursor, node], parents[row, cursor, node] = token, parent
    return ScriptedTrees(jnp.array(tokens), jnp.array(parents), DEPTH)


def steps_for(output, tokens, parents):
    """Each step takes the longest path that spells the output's next tokens."""
    cursor = steps = 0
    while cursor < len(output):
        right = {0: 0}  # the depth of each node on such a path
        for node, (token, parent) in enumerate(
            zip(tokens[cursor], parents[cursor], strict=True), 1
        ):
            depth = right.get(parent, DEPTH)
            if depth < DEPTH and output[cursor + depth :][:1] == [token]:
                right[node] = depth + 1
        cursor, steps = cursor + max(right.values()) + 1, steps + 1
    return steps


@pytest.mark.parametrize(
    ("family", "path", "size", "batch", "rules"),
    [
        ("t5", "best", 20, 3, STRICT),
        ("t5", "xla", 9, 2, TRIGRAMS),
        ("bart", "best", 7, 1, PLAIN),
        ("bart", "xla", 12, 2, STRICT),
    ],
)
def test_any_tree_gives_greedys_output_by_its_longest_right_path(family, path, size, batch, rules):
    random, saved = np.random.default_rng(size), 0
    for _ in range(6):
        sources, job = random_job(random, batch, rules)
        expected = [oracle.greedy(model(family, "xla"), source, job) for source in sources]
        trees = random_trees(random, expected, size)
        results = decode(
            model(family, path), trees, sources, Policy(job, drafts=Drafts(size, True))
        )
        assert [result.ids for result in results] == expected
        scripts = expected, trees.script.tolist(), trees.parents.tolist()
        assert [result.steps for result in results] == list(map(steps_for, *scripts))
        saved += sum(len(result.ids) - result.steps for result in results)
    assert saved > 10


def test_a_tree_changes_no_sample():
    random, sampling = np.random.default_rng(0), Sampling(np.uint32(5), temperature=0.7)
    sources, job = random_job(random, 3, TRIGRAMS)
    policy = Policy(
        dataclasses.replace(job, max_new_tokens=30, min_new_tokens=30), sampling=sampling
    )
    plain = [result.ids for result in decode(model("t5"), None, sources, policy)]
    drafted = dataclasses.replace(policy, drafts=Drafts(12, True))
    results = decode(model("t5"), random_trees(random, plain, 12), sources, drafted)
    assert [result.ids for result in results] == plain
    assert all(result.steps < 25 for result in results)


def test_in_relaxed_mode_every_token_of_a_trees_output_passes_the_rule():
    random, verifier, departures = np.random.default_rng(0), model("t5"), 0
    for _ in range(6):
        sources, job = random_job(random, 2, STRICT)
        trees = random_trees(random, [oracle.greedy(verifier, s, job) for s in sources], 20)
        results = decode(
            verifier, trees, sources, Policy(job, Relaxation(3, 1.0), Drafts(20, True))
        )
        for source, result in zip(sources, results, strict=True):
            assert oracle.finished(result.ids, job)
            for place, token in enumerate(result.ids):
                assert not oracle.finished(result.ids[:place], job)
                scores = oracle.scores_after(verifier, source, result.ids[:place], job)
                assert (scores > scores[token]).sum() < 3 and scores.max() - scores[token] <= 1.001
                departures += token != scores.argmax()
    assert departures > 0


@pytest.mark.parametrize("lone", [3, 7])
@pytest.mark.parametrize(("second", "expected"), [(4.9, [4, 5, 6]), (2.5, [3, 5, 6])])
def test_relaxed_mode_keeps_the_path_that_scores_best_and_not_the_longest(lone, second, expected):
    """One branch is the best first token alone, or a wrong one. The second best goes on."""
    logits = np.full((128, 10), -9, np.float32)
    logits[0, [3, 4]], logits[1, 5], logits[2:, 6] = (5, second), 5, 5
    tokens, parents = np.full((1, SLOTS + 1, 3), -1), np.tile([0, 0, 2], (1, SLOTS + 1, 1))
    tokens[0, 0] = lone, 4, 5
    trees = ScriptedTrees(jnp.array(tokens), jnp.array(parents), DEPTH)
    policy = Policy(Rules(3), Relaxation(2, 3.0), Drafts(3, True))
    assert decode(ScriptedVerifier(jnp.array(logits)), trees, [[3]], policy)[0].ids == expected


def spelled(tree):
    paths = [()]
    for token, parent in zip(tree.tokens[0].tolist(), tree.parents[0].tolist(), strict=True):
        paths.append((*paths[parent], token) if token >= 0 else None)
    return list(filter(None, paths))


@pytest.mark.parametrize("size", [5, 60])
def test_an_extended_tree_holds_the_likeliest_paths_that_stray_once(size):
    random = np.random.default_rng(size)
    given = [(), (1,), (2,), (1, 0), (7,), (2, 2), (1, 0, 1), (7, 1)]  # 7 is nobody's successor
    paths = np.array([[(*path, *[-1] * (4 - len(path))) for path in [*given, ()]]])
    successors = random.permuted(np.tile(np.arange(3), (1, 9, 1)), axis=2)
    logprobs = np.log(random.dirichlet(np.ones(4), (1, 9))[..., 1:], dtype="f4")
    found = {(): 0}
    for node, stem in enumerate(given):
        for token, logprob in zip(successors[0, node].tolist(), logprobs[0, node], strict=True):
            found |= {(*stem, token): found[stem] + logprob} if stem in found else {}
    tree = jax.jit(lattice.best_extensions, static_argnums=3)(paths, successors, logprobs, size)
    assert spelled(tree) == sorted(found, key=found.get, reverse=True)[1 : size + 1]


def test_an_accelerator_ranks_as_a_cpu_does():
    values = np.random.default_rng(0).choice([-np.inf, -1, 0, 0.5, 3], (4, 50))
    np.testing.assert_array_equal(
        lattice.top_indices_by_pairs(values, 45), lattice.top_indices(values, 45)
    )


@pytest.mark.parametrize(("depth", "count", "size"), [(3, 4, 10), (4, 3, 31), (2, 2, 9)])
def test_the_tree_from_a_lattice_holds_its_likeliest_paths(depth, count, size):
    random = np.random.default_rng(size)
    logprobs = np.log(random.dirichlet(np.ones(count + 1), (1, depth, count))[..., 1:], dtype="f4")
    tokens = np.arange(depth * count).reshape(1, depth, count)
    tree = jax.jit(
        lambda: lattice.tree_from_paths(lattice.likeliest_paths(tokens, logprobs, size))
    )()
    paths = [tuple(token % count for token in path) for path in spelled(tree)]

    def logprob(path):
        return sum(
            logprobs[0, place, before, own]
            for place, (before, own) in enumerate(zip((0, *path), path, strict=False))
        )

    every = [p for n in range(depth) for p in itertools.product(range(count), repeat=n + 1)]
    assert paths == sorted(every, key=logprob, reverse=True)[:size]
