"""The choice of k, on a simulated device."""

import collections

import numpy as np
import pytest

from specdec_jax.runtime.block_size import ACCELERATOR, CPU_KERNELS, XLA_ON_CPU, Chooser

SIZES = (0, 1, 3, 5, 7, 15)
COMPILE_SECONDS = 2.0
DEVICES = {
    "cpu": lambda k, rows: 0.006 * max(1, 0.85 + rows * (k + 1) / 12) + 0.0003 * k,
    "xla on a cpu": lambda k, rows: 0.007 * (1 if rows * (k + 1) == 1 else 2 + rows * (k + 1) / 20),
    "gpu": lambda k, rows: 0.001 * (1 + 0.04 * k + rows * (k + 1) / 2000),
}
GUESSES = {"cpu": CPU_KERNELS, "xla on a cpu": XLA_ON_CPU, "gpu": ACCELERATOR}


def simulate(chooser, cost, rows, rate, seconds):
    """The speed over that time, and the runs at each k."""
    random, spent, tokens, used = np.random.default_rng(0), 0.0, 0, collections.Counter()
    while spent < seconds:
        k = chooser.pick(COMPILE_SECONDS)
        settled = np.minimum(random.geometric(1 - rate, (rows, 16)), k + 1)
        taken = 16 * cost(k, rows) * random.uniform(0.9, 1.1)
        chooser.observe(k, taken, settled)
        spent, tokens = spent + taken, tokens + settled.sum()
        used[k] += 1
    return tokens / spent, used


def best_speed(cost, rows, rate):
    return max(rows * sum(rate**n for n in range(k + 1)) / cost(k, rows) for k in SIZES)


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.7, 0.95])
@pytest.mark.parametrize("rows", [1, 8, 32])
@pytest.mark.parametrize("device", DEVICES)
def test_it_comes_near_the_best_k_and_never_far_below_greedy(device, rows, rate):
    cost, chooser = DEVICES[device], Chooser(SIZES, rows, GUESSES[device])
    simulate(chooser, cost, rows, rate, 30)
    assert simulate(chooser, cost, rows, rate, 30)[0] > 0.95 * rows / cost(0, rows)
    simulate(chooser, cost, rows, rate, 240)
    assert simulate(chooser, cost, rows, rate, 30)[0] > 0.85 * best_speed(cost, rows, rate)


def test_it_drafts_again_when_the_text_gets_easier():
    cost, chooser = DEVICES["cpu"], Chooser(SIZES, 1, CPU_KERNELS)
    simulate(chooser, cost, 1, 0.0, 30)
    assert chooser.k == 0
    simulate(chooser, cost, 1, 0.9, 120)
    assert chooser.k >= 5


def test_a_short_job_compiles_one_k():
    _, used = simulate(Chooser(SIZES, 1, CPU_KERNELS), DEVICES["cpu"], 1, 0.0, COMPILE_SECONDS / 2)
    assert len(used) == 1


@pytest.mark.parametrize(("device", "wrong"), [("gpu", "xla on a cpu"), ("xla on a cpu", "gpu")])
def test_measurements_overrule_a_wrong_first_guess(device, wrong):
    cost, chooser = DEVICES[device], Chooser(SIZES, 32, GUESSES[wrong])
    first = sum(0.7**n for n in range(chooser.k + 1)) * 32 / cost(chooser.k, 32)
    simulate(chooser, cost, 32, 0.7, 600)
    assert first < 0.8 * best_speed(cost, 32, 0.7) < simulate(chooser, cost, 32, 0.7, 30)[0]
