"""Faults that other speculative decoders have shipped, with scripted scores and exact tokens."""

import jax.numpy as jnp
import numpy as np
import pytest
from scripted import ScriptedDrafter, ScriptedVerifier, decode, rules_of

from specdec_jax.functional.acceptance import Relaxation
from specdec_jax.functional.policies import Drafts, Policy
from specdec_jax.functional.rules import Rules

END = 1


def run(wanted, drafted, k=6, cap=12, relaxation=None, **rules):
    policy = Policy(rules_of(cap, end_tokens=(END,), **rules), relaxation, Drafts(k))
    verifier, drafter = ScriptedVerifier.wanting(wanted), ScriptedDrafter.of([drafted])
    (result,) = decode(verifier, drafter, [[3]], policy)
    return result.ids, result.steps


def test_stops_at_an_accepted_end_token():
    assert run([3, END, 4], [3, END, 4]) == ([3, END], 1)


def test_the_cap_does_not_hide_an_earlier_end():
    script = [3, 4, END, 5, 6, 7]
    assert run(script, script, cap=5) == ([3, 4, END], 1)


@pytest.mark.parametrize("cap", range(1, 14))
def test_every_cap_gives_exactly_that_many_tokens(cap):
    script = [3, 4, 5, 6, 7] * 4
    assert run(script, script, cap=cap) == (script[:cap], -(-cap // 7))


def test_the_minimum_length_holds_inside_a_block():
    script = [3, END, 4, END, END, END]
    assert run(script, script, min_new_tokens=5)[0] == [3, 9, 4, 9, 9, END]


def test_no_repeat_sees_the_blocks_own_tokens():
    script = [3, 4, 3, 4, END]
    assert run(script, script, no_repeat_ngram_size=2) == ([3, 4, 3, 9, END], 2)


def test_the_repetition_penalty_sees_the_blocks_own_tokens():
    script = [3, 4, 3, 4, END]
    assert run(script, script, repetition_penalty=2.0)[0] == [3, 4, 9, 8, END]


def test_no_banned_token_passes_however_relaxed():
    rules = {"forced_first": (2,), "forced_last": (END,), "suppressed": (5,)}
    rules |= {"suppressed_first": (6,), "min_new_tokens": 4}
    drafts = [7, 6, 5, END, 6, 7]
    ids, _ = run([3] * 6, drafts, cap=6, relaxation=Relaxation(50, np.inf), **rules)
    assert ids == [2, 3, 3, 3, 6, END]


@pytest.mark.parametrize("relaxation", [None, Relaxation(1, np.inf)])
def test_a_tie_goes_to_the_lowest_id(relaxation):
    verifier = ScriptedVerifier(jnp.zeros((128, 10)).at[:, [4, 7]].set(1))
    policy = Policy(Rules(4, end_tokens=(END,)), relaxation, Drafts(3))
    right, wrong = decode(verifier, ScriptedDrafter.of([[4] * 4, [7] * 4]), [[3], [3]], policy)
    assert (right.ids, right.steps, wrong.ids, wrong.steps) == ([4] * 4, 1, [4] * 4, 4)


def test_ties_count_toward_beta_in_the_same_order():
    scores, drafts = jnp.zeros((1, 4, 4)), jnp.arange(4)[None]
    passed = Relaxation(2, 0.0).passes(scores, drafts)
    assert passed.tolist() == [[True, True, False, False]]
