import itertools

import jax
import pytest
import tiny

from specdec_jax import SpecDec
from specdec_jax.result import trace_of
from specdec_jax.runtime.batching import groups, windows
from specdec_jax.runtime.block_size import Chooser
from specdec_jax.runtime.scheduler import Scheduler

TEXTS = [*tiny.sentences(90), *tiny.sentences(30, longest=70)]


@pytest.fixture(scope="module")
def solo(t5_folder):
    return SpecDec.from_pretrained(t5_folder, "none").generate(TEXTS, batch_size=1)


def test_finished_rows_take_new_sources_while_the_rest_run(t5_folder, solo):
    model = SpecDec.from_pretrained(t5_folder, "none")
    assert model.generate(TEXTS, batch_size=8) == solo
    in_fixed_batches = sum(max(r.steps for r in solo[n : n + 8]) for n in range(0, len(solo), 8))
    passes = model._generator._engine.steps_by_k[0]
    assert sum(result.steps for result in solo) / 8 <= passes < in_fixed_batches


def test_any_series_of_block_sizes_gives_greedys_output(t5_folder, trained, solo, monkeypatch):
    series = itertools.cycle([4, 0, 1, 0, 0, 4, 4])
    monkeypatch.setattr(Chooser, "pick", lambda *_: next(series))
    model = SpecDec.from_pretrained(t5_folder, trained)
    results = model.generate(TEXTS[:90], batch_size=4)
    assert [r.ids for r in results] == [r.ids for r in solo[:90]]
    # Each k ran on the device, and the drafts passed although the drafter had rested in between.
    steps = [step for result in results for step in trace_of(result).steps()]
    assert {len(step.accepted) + len(step.rejected) for step in steps} >= {0, 1, 4}
    assert sum(r.steps for r in results) < 0.85 * sum(r.steps for r in solo[:90])


def test_a_refilled_row_drafts_as_it_would_alone(t5_folder, trained):
    model = SpecDec.from_pretrained(t5_folder, trained)
    alone, together = (model.generate(TEXTS[:40], batch_size=n, block_size=4) for n in (1, 4))
    assert together == alone


def test_one_batchs_cache_is_let_go_before_the_next_is_made(t5_folder, monkeypatch):
    real, held = Scheduler._admit, []

    def admit(scheduler, *args):
        if scheduler._state is None:
            held.append(sum(array.ndim == 5 for array in jax.live_arrays()))
        real(scheduler, *args)

    monkeypatch.setattr(Scheduler, "_admit", admit)
    SpecDec.from_pretrained(t5_folder, "none").generate(TEXTS, batch_size=4)
    assert len(held) > 1
    assert max(held) == held[0]


def test_a_bucket_with_few_sources_shares_a_group():
    sources = [[3] * length for length in (100, 40, 50, 5, 6, 7, 8, 9)]
    assert list(groups(sources, 1)) == [([0], 128), ([2, 1], 64), ([7, 6, 5, 4, 3], 32)]
    assert list(groups(sources, 4)) == [([0, 2, 1, 7], 128), ([6, 5, 4, 3], 32)]
    assert [width for _, width in groups(sources, 5)] == [128]


def test_endless_input_is_read_a_window_at_a_time():
    for text in ("", "w3", "w3 " * 5000):
        assert 32 <= len(next(windows(itertools.repeat(text), 8))) <= 512
    assert next(windows(itertools.repeat("w3"), 1)) == ["w3"]
    assert next(windows(["w3", "w4", None, "w5"], 8)) == ["w3", "w4"]


def test_each_buckets_steps_are_timed_apart(t5_folder, monkeypatch):
    real, choosers = Chooser.observe, set()
    monkeypatch.setattr(
        Chooser, "observe", lambda chooser, *args: choosers.add(chooser) or real(chooser, *args)
    )
    SpecDec.from_pretrained(t5_folder, "none").generate(["w3", "w3 " * 40, "w4"], batch_size=1)
    assert len(choosers) == 2
