"""The choice of what to draft."""

import pytest

from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.functional.policies import Drafts
from specdec_jax.runtime.chooser import PilotChooser, RunningChooser, Tally, first_guess
from specdec_jax.runtime.device import ACCELERATOR, CPU_KERNELS

GOOD, USELESS = Tally(tokens=30, steps=10, offered=70), Tally(tokens=30, steps=30, offered=210)
CHAIN, NONE = Drafts(7), Drafts()


def cost(offered):
    return 1 + offered / 20


def guesses(device):
    return [first_guess(CopyDrafter(), rows, device, (0.1, 0.05)) for rows in (1, 4, 32, 4096)]


def test_an_accelerator_drafts_a_tree_that_narrows_as_the_batch_grows():
    *trees, largest = guesses(ACCELERATOR)
    assert all(drafts.tree for drafts in trees) and largest == NONE
    assert trees[0].size >= 31 and trees[0].size > trees[1].size > trees[2].size


def test_a_cpu_drafts_a_chain_that_must_be_likelier_as_the_batch_grows():
    one, four, _, largest = guesses(CPU_KERNELS)
    assert not (one.tree or four.tree) and largest == NONE
    assert 0 < one.min_probability < four.min_probability < 1


@pytest.mark.parametrize(("tally", "later"), [(GOOD, CHAIN), (USELESS, NONE)])
def test_a_pilot_decides_by_the_first_rows_alone(tally, later):
    chooser = PilotChooser(CHAIN, cost, batch=8)
    pilot, start = chooser.ends
    for number in range(1, start):
        chooser.observe(
            number, True, tally if number < pilot else Tally(1000 * (later == NONE), 99)
        )
    assert (chooser.pick(start - 1), chooser.waits(start - 1), chooser.waits(start)) == (
        CHAIN,
        0,
        1,
    )
    chooser.observe(0, True, tally)
    assert (chooser.waits(start), chooser.pick(start), chooser.pick(10**6)) == (0, later, later)


def test_a_useless_drafter_rests_nearly_always_and_drafts_again_when_the_text_gets_easier():
    chooser = RunningChooser(CHAIN, cost, batch=1)

    def share_drafted(tally, rows):
        picks = []
        for number in range(rows):
            picks.append(chooser.pick(number) == CHAIN)
            chooser.observe(number, picks[-1], tally if picks[-1] else USELESS)
        return sum(picks) / rows

    assert 0 < share_drafted(USELESS, 2000) < 0.02
    assert share_drafted(GOOD, 2000) > 0.8
    assert share_drafted(USELESS, 200) < 0.1
