"""The choice of k."""

import pytest

from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.runtime.chooser import PilotChooser, RunningChooser, Tally, first_guess
from specdec_jax.runtime.device import ACCELERATOR, CPU_KERNELS

GOOD, USELESS = Tally(tokens=30, steps=10), Tally(tokens=30, steps=30)


@pytest.mark.parametrize("device", [CPU_KERNELS, ACCELERATOR])
def test_a_larger_batch_drafts_less(device):
    guesses = [first_guess(CopyDrafter(), rows, device) for rows in (1, 8, 64, 4096)]
    assert guesses == sorted(guesses, reverse=True)
    assert guesses[0] >= 5 and guesses[-1] == 0


@pytest.mark.parametrize(("tally", "later"), [(GOOD, 7), (USELESS, 0)])
def test_a_pilot_decides_by_the_first_rows_alone(tally, later):
    chooser = PilotChooser(7, cost=1.3, batch=8)
    pilot, start = chooser.ends
    for number in range(1, start):
        chooser.observe(number, 7, tally if number < pilot else Tally(1000 * (later == 0), 100))
    assert (chooser.pick(start - 1), chooser.waits(start - 1), chooser.waits(start)) == (7, 0, 1)
    chooser.observe(0, 7, tally)
    assert (chooser.waits(start), chooser.pick(start), chooser.pick(10**6)) == (0, later, later)


def test_a_useless_drafter_rests_nearly_always_and_drafts_again_when_the_text_gets_easier():
    chooser = RunningChooser(7, cost=1.3, batch=1)

    def share_drafted(tally, rows):
        picks = []
        for number in range(rows):
            picks.append(chooser.pick(number))
            chooser.observe(number, picks[-1], tally if picks[-1] else USELESS)
        return picks.count(7) / rows

    assert 0 < share_drafted(USELESS, 2000) < 0.02
    assert share_drafted(GOOD, 2000) > 0.8
    assert share_drafted(USELESS, 200) < 0.1
