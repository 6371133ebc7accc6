"""The choice of k, on a simulated device."""

import collections

import numpy as np
import pytest

from specdec_jax.decoding.pace import ACCELERATOR, CPU_KERNELS, XLA_ON_CPU, Pace

WIDTHS = (0, 1, 3, 5, 7, 15)
COMPILE_SECONDS = 2.0
DEVICES = {
    "cpu": lambda k, rows: 0.006 * max(1, 0.85 + rows * (k + 1) / 12) + 0.0003 * k,
    "xla on a cpu": lambda k, rows: 0.007 * (1 if rows * (k + 1) == 1 else 2 + rows * (k + 1) / 20),
    "gpu": lambda k, rows: 0.001 * (1 + 0.04 * k + rows * (k + 1) / 2000),
}
GUESSES = {"cpu": CPU_KERNELS, "xla on a cpu": XLA_ON_CPU, "gpu": ACCELERATOR}


def simulate(pace, cost, rows, rate, seconds):
    """The speed over that time, and the runs at each k."""
    random, spent, tokens, used = np.random.default_rng(0), 0.0, 0, collections.Counter()
    while spent < seconds:
        k = pace.pick(COMPILE_SECONDS)
        settled = np.minimum(random.geometric(1 - rate, (rows, 16)), k + 1)
        taken = 16 * cost(k, rows) * random.uniform(0.9, 1.1)
        pace.observe(k, taken, settled)
        spent, tokens = spent + taken, tokens + settled.sum()
        used[k] += 1
    return tokens / spent, used


def best_speed(cost, rows, rate):
    return max(rows * sum(rate**n for n in range(k + 1)) / cost(k, rows) for k in WIDTHS)


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.7, 0.95])
@pytest.mark.parametrize("rows", [1, 8, 32])
@pytest.mark.parametrize("device", DEVICES)
def test_it_comes_near_the_best_width_and_never_far_below_greedy(device, rows, rate):
    cost, pace = DEVICES[device], Pace(WIDTHS, rows, GUESSES[device])
    simulate(pace, cost, rows, rate, 30)
    assert simulate(pace, cost, rows, rate, 30)[0] > 0.95 * rows / cost(0, rows)
    simulate(pace, cost, rows, rate, 240)
    assert simulate(pace, cost, rows, rate, 30)[0] > 0.85 * best_speed(cost, rows, rate)


def test_it_drafts_again_when_the_text_gets_easier():
    cost, pace = DEVICES["cpu"], Pace(WIDTHS, 1, CPU_KERNELS)
    simulate(pace, cost, 1, 0.0, 30)
    assert pace.k == 0
    simulate(pace, cost, 1, 0.9, 120)
    assert pace.k >= 5


def test_a_short_job_compiles_one_width():
    _, used = simulate(Pace(WIDTHS, 1, CPU_KERNELS), DEVICES["cpu"], 1, 0.0, COMPILE_SECONDS / 2)
    assert len(used) == 1
