"""What someone with a transformers script expects from Python."""

import itertools
import json
import pickle
import sys

import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError
from specdec_jax.job import progress

TEXTS = tiny.sentences(6)
TASK = {"prefix": "w3 ", "num_beams": 3, "max_length": 9, "min_length": 6, "length_penalty": 2.0}
AS_OPTIONS = {"prefix": "w3 ", "max_new_tokens": 8, "min_new_tokens": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tasks = {"task_specific_params": {"summarization": TASK, "odd": {"max_time": 3}}}
    return tiny.write_t5(tmp_path_factory.mktemp("t5"), config=tasks)


@pytest.fixture(scope="module")
def model(folder):
    return SpecDec.from_pretrained(folder)


def ids(results):
    return [result.ids for result in results]


def test_a_task_gives_its_prefix_beams_and_rules(model, folder, cli, tmp_path):
    expected = model.generate(TEXTS, num_beams=3, length_penalty=2, **AS_OPTIONS)
    assert ids(model.generate(TEXTS, task="summarization")) == ids(expected)
    greedy = model.generate(TEXTS, **AS_OPTIONS)
    assert ids(model.generate(TEXTS, task="summarization", num_beams=1)) == ids(greedy)
    assert ids(greedy) != ids(expected)

    (tmp_path / "in").write_text("\n".join(TEXTS))
    command = ["decode", "--model", folder, "--input", tmp_path / "in", "--task", "summarization"]
    assert cli(*command)[1].splitlines() == [result.text for result in expected]
    assert cli(*command, "--num-beams", 1, "--limit", 2)[1].splitlines() == [
        result.text for result in greedy[:2]
    ]


def test_distilling_takes_a_tasks_prefix_and_rules_but_not_its_beams(cli, folder, tmp_path):
    (tmp_path / "in").write_text("\n".join(TEXTS))
    flags = ["--input", tmp_path / "in", "--output", tmp_path / "out", "--task", "summarization"]
    assert cli("distill", "--model", folder, *flags)[0] == 0
    manifest = json.loads((tmp_path / "out/distilled.json").read_text())
    assert [manifest[key] for key in ("task", "prefix", "num_beams")] == ["summarization", "w3 ", 1]


def test_a_generation_config_is_a_dictionary_or_an_object(model):
    class Config:
        def to_dict(self):
            return {"do_sample": True, "top_k": 5, "temperature": 0.5, "min_p": None}

    sampled = model.generate(TEXTS, temperature=0.5, top_k=5)
    assert ids(model.generate(TEXTS, generation_config=Config())) == ids(sampled)
    settings = {"forced_bos_token_id": 7, "max_length": 4, "min_length": 4}
    assert {(r.ids[0], len(r.ids)) for r in model.generate(TEXTS, generation_config=settings)} == {
        (7, 3)
    }
    longer = model.generate(TEXTS, generation_config=settings, max_new_tokens=5, min_new_tokens=5)
    assert {len(result.ids) for result in longer} == {5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generation_config": {"num_beam": 4}}, "cannot be applied: num_beam=4"),
        ({"generation_config": {"sequence_bias": [[[3], 1.0]]}}, r"ignore_settings=\['sequence_b"),
        ({"generation_config": {"max_length": "long"}}, "has max_length='long'"),
        ({"generation_config": "config.json"}, "`generation_config` takes a dictionary"),
        ({"task": "odd"}, "cannot be applied: max_time=3"),
        ({"task": "poems"}, "`task` takes summarization, odd here"),
        ({"prefix": ["w3 "]}, "there are 6 sources, and prefix has 1"),
        ({"prefix": [3] * 6}, r"prefix\[0\] must be text"),
        ({"top_k": 0}, "`top_k` must be a whole number"),
        ({"split": "--beta"}, "not '--beta'"),
    ],
)
def test_mistakes_are_named_by_their_keywords(model, options, message):
    with pytest.raises(SpecDecError, match=message):
        model.generate(TEXTS, **options)


def test_each_text_may_have_its_own_prefix(model):
    prefixes = ["w3 ", "", "w4 w5 ", None]
    results = model.generate([*TEXTS[:2], "", TEXTS[2]], prefix=prefixes)
    assert ids(results) == ids(model.generate([f"w3 {TEXTS[0]}", TEXTS[1], "", TEXTS[2]]))


def test_iterate_reads_an_endless_input_a_little_ahead(model):
    read = itertools.count()
    endless = (TEXTS[next(read) % 6] for _ in itertools.count())
    results = model.iterate(endless, batch_size=2)
    assert ids(itertools.islice(results, 12)) == ids(model.generate(TEXTS)) * 2
    results.close()
    assert next(read) < 500
    assert list(model.iterate(iter([]))) == []


def test_iterate_gives_the_results_before_a_fault(model):
    def failing():
        yield from TEXTS
        raise OSError("the disk is gone")

    seen = []
    with pytest.raises(OSError, match="gone"):
        seen.extend(model.iterate(failing()))
    assert ids(seen) == ids(model.generate(TEXTS))


def test_long_work_shows_a_bar_only_where_it_is_watched(model, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LONG_WORK_SECONDS", 0)

    def shows_a_bar(**options):
        model.generate(TEXTS, **options)
        return "decoding" in capsys.readouterr().err

    assert not shows_a_bar() and shows_a_bar(progress=True)
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert shows_a_bar() and not shows_a_bar(progress=False)


def test_repr_names_the_model_the_device_and_the_drafter(folder):
    text = repr(SpecDec.from_pretrained(folder, dtype="bfloat16"))
    assert f"{folder} in bfloat16, on " in text and "cores" in text
    assert text.endswith("drafter auto (copy)>")


def test_a_pickle_is_small_and_changes_only_with_the_model(tmp_path):
    model = SpecDec.from_pretrained(tiny.write_t5(tmp_path))
    before, results = pickle.dumps(model), model.generate(TEXTS)
    assert before == pickle.dumps(model) and len(before) < 2000
    assert ids(pickle.loads(before).generate(TEXTS)) == ids(results)

    other = SpecDec.from_pretrained(tiny.write_t5(tmp_path, seed=1))
    assert pickle.dumps(other) != before
    with pytest.raises(SpecDecError, match="has changed since"):
        pickle.loads(before)
    replaced = pickle.loads(pickle.dumps(other.replace(verifier=model.verifier)))
    assert ids(replaced.generate(TEXTS)) == ids(results)
