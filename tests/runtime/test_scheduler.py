import dataclasses
import itertools
import json
import threading

import jax
import pytest
import tiny

from specdec_jax import SpecDec
from specdec_jax.functional.policies import Drafts
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.result import trace_of
from specdec_jax.runtime import device, engine
from specdec_jax.runtime.batching import Request, by_bucket, windows
from specdec_jax.runtime.chooser import RunningChooser
from specdec_jax.runtime.engine import Engine

TEXTS = [*tiny.sentences(90), *tiny.sentences(30, longest=70)]
LONG = "w3 w4 w5 " * 50  # too long to share a batch with sentences


@pytest.fixture(scope="module")
def solo(t5_folder):
    return SpecDec.from_pretrained(t5_folder, "none").generate(TEXTS, batch_size=1)


@pytest.fixture
def as_an_accelerator(monkeypatch):
    monkeypatch.setattr(engine, "device_of", lambda *_: device.ACCELERATOR)


@pytest.fixture
def calls(monkeypatch):
    """Each program that runs: its name, whether the main thread called it, and the compile time."""
    real, seen = Engine.call, []

    def call(engine, function, rows, *args, **named):
        result = real(engine, function, rows, *args, **named)
        if not isinstance(jax.tree.leaves(rows)[0], jax.ShapeDtypeStruct):
            main = threading.current_thread() is threading.main_thread()
            seen.append((function.__name__, main, engine.compiling))
        return result

    monkeypatch.setattr(Engine, "call", call)
    return seen


@pytest.mark.parametrize("batch_size", [8, 35])
def test_finished_rows_take_new_sources_across_buckets_and_windows(t5_folder, solo, batch_size):
    model = SpecDec.from_pretrained(t5_folder, "none")
    assert model.generate(TEXTS * 20, batch_size=batch_size) == solo * 20
    live = 20 * sum(result.steps for result in solo) / model._generator._engine.row_steps
    assert 0.95 < live <= 1


def test_an_accelerator_is_compiled_for_ahead_and_then_only_fed(
    t5_folder, solo, as_an_accelerator, calls
):
    model = SpecDec.from_pretrained(t5_folder, "none")
    assert model.generate([*TEXTS * 2, LONG])[:-1] == solo * 2
    names, on_main_thread, compiling = zip(*calls, strict=True)
    assert names.count("run") == names.count("admit") < 10
    assert not any(on_main_thread)
    assert len(set(compiling)) == 1


def test_long_sources_get_the_rows_that_fit(t5_folder, solo, as_an_accelerator):
    model = SpecDec.from_pretrained(t5_folder, "none")
    own = model._generator._engine
    own.chip_bytes = 800_000  # a row's cache takes 128 bytes a slot
    assert (own.rows_that_fit(128 + 32), own.rows_that_fit(256 + 32)) == (8, 4)
    assert model.generate(TEXTS) == solo
    assert own.row_steps == 8 * own.steps.total()


def test_any_series_of_block_sizes_gives_greedys_output(t5_folder, trained, solo, monkeypatch):
    series = itertools.cycle([Drafts(4), Drafts(), Drafts(), Drafts(7, tree=True), Drafts(4)])
    monkeypatch.setattr(RunningChooser, "pick", lambda *_: next(series))
    texts = [part for text in TEXTS[:90] for part in (text, *[None] * (len(text) < 9))]
    generator = SpecDec.from_pretrained(t5_folder, trained)._generator
    results = list(generator.job(DecodeOptions(batch_size=2), TEXTS).results(texts))
    assert [r.ids for r in results] == [r.ids for r in solo[:90]]
    steps = [step for result in results for step in trace_of(result).steps()]
    assert {len(step.accepted) + len(step.rejected) for step in steps} >= {0, 4}


def test_a_refilled_row_drafts_as_it_would_alone(t5_folder, trained):
    model = SpecDec.from_pretrained(t5_folder, trained)
    alone, together = (model.generate(TEXTS[:40], batch_size=n, block_size=4) for n in (1, 4))
    assert together == alone


def test_one_batchs_cache_is_let_go_before_the_next_is_made(t5_folder, monkeypatch):
    real, held = Engine.call, []

    def call(engine, function, *args, **named):
        if function.__name__ == "empty_state":
            held.append(
                sum(array.shape[3:4] == (32,) for array in jax.live_arrays())
            )  # by its slots
        return real(engine, function, *args, **named)

    monkeypatch.setattr(Engine, "call", call)
    SpecDec.from_pretrained(t5_folder, "none").generate([LONG, *TEXTS], batch_size=4)
    assert len(held) >= 2
    assert max(held) == held[0]


@pytest.mark.parametrize("rests", [False, True])
def test_with_xla_each_row_has_the_same_shapes_and_k_when_resumed(
    cli, t5_folder, trained, tmp_path, monkeypatch, rests
):
    monkeypatch.setenv("SPECDEC_KERNELS", "xla")
    cheap = dataclasses.replace(device.ACCELERATOR, window_batches=1, pass_cost=0, tree_cost=0.6)
    monkeypatch.setattr(engine, "device_of", lambda *_: cheap)
    real, shapes = Engine.call, []

    def call(engine, function, rows, *args, **named):
        if function.__name__ == "admit" and isinstance(rows[0].seeds, jax.Array):
            seeds = rows[0].seeds[rows[0].tickets > 0].tolist()  # they tell the rows apart
            shapes[-1] |= dict.fromkeys(seeds, (rows[0].source.ids.shape, named["shape"]))
        return real(engine, function, rows, *args, **named)

    monkeypatch.setattr(Engine, "call", call)
    (tmp_path / "in").write_text("\n".join([*TEXTS[80:110], "", LONG, *TEXTS[:20]]))
    flags = ["decode", "--model", t5_folder, "--drafter", "copy" if rests else trained]
    flags += ["--input", tmp_path / "in", "--output", tmp_path / "out", "--format", "jsonl"]
    flags += ["--batch-size", 4, "--resume"]
    shapes.append({})
    assert cli(*flags)[0] == 0
    rows = (tmp_path / "out").read_bytes().splitlines(keepends=True)
    assert all(row["steps"] == len(row["ids"]) for row in map(json.loads, rows[32:])) == rests
    for kept in (2, 17, 45):
        shapes.append({})
        (tmp_path / "out").write_bytes(b"".join(rows[:kept]))
        assert cli(*flags)[0] == 0
        assert (tmp_path / "out").read_bytes() == b"".join(rows)
        assert shapes[-1].items() <= shapes[0].items()


def test_a_source_goes_in_its_own_bucket():
    requests = [Request(n, [3] * length) for n, length in enumerate((5, 40, 100, 50, 6))]
    found = {size.source: [r.number for r in own] for size, (own, _) in by_bucket(requests).items()}
    assert list(found.items()) == [(128, [2]), (64, [3, 1]), (32, [4, 0])]


def test_endless_input_is_read_a_window_at_a_time():
    for text in ("", "w3", "w3 " * 5000):
        assert 32 <= len(next(windows(itertools.repeat(text), 8, 16)).texts) <= 512
    assert next(windows(itertools.repeat("w3"), 1, 16)) == (0, ["w3"], False)
    assert list(windows(["a", "b", None, "c", "d"], 8, 16, first=5, ends=[8])) == [
        (5, ["a", "b"], True),
        (7, ["c"], False),
        (8, ["d"], True),
    ]


@pytest.mark.parametrize(("platforms", "remedy"), [("", r"jax\[cuda12\]=="), ("cpu", "unset")])
def test_an_idle_accelerator_is_named(t5_folder, monkeypatch, platforms, remedy):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(device.hardware_utils, "has_visible_nvidia_gpu", lambda: True)
    monkeypatch.setattr(
        type(jax.config), "values", {**jax.config.values, "jax_platforms": platforms}
    )
    with pytest.warns(UserWarning, match=f"has an NVIDIA GPU, but JAX runs on the CPU.*{remedy}"):
        SpecDec.from_pretrained(t5_folder)
