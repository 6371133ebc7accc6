"""The `prefix` of a checkpoint's config.json goes before each source unless another is given."""

import json

import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError

TASKS = {"other": {"prefix": "w4 "}, "bare": {"prefix": ""}, "short": {"max_length": 9}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = {"prefix": "w20 ", "task_specific_params": TASKS}
    return tiny.write_t5(tmp_path_factory.mktemp("t5"), config=config)


@pytest.fixture(scope="module")
def model(folder):
    return SpecDec.from_pretrained(folder, "none")


def read_ids(model, source, **options):
    batch = model.tokenize([source], **options)
    return batch.ids[0, : int(batch.lengths[0]) - 1].tolist()


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("w5", {}, [20, 5]),
        ("w5", {"task": "short"}, [20, 5]),
        ("w5", {"prefix": "w6 "}, [6, 5]),
        ("w5", {"prefix": ""}, [5]),
        ("w5", {"prefix": [""]}, [5]),
        ("w5", {"task": "other"}, [4, 5]),
        ("w5", {"task": "bare"}, [5]),
        ("w5", {"generation_config": {"prefix": "w7 "}}, [7, 5]),
        ("w20 w5", {}, [20, 5]),
        ("w20 w5", {"prefix": "w20 "}, [20, 20, 5]),
        ("w200 w5", {}, [20, 2, 5]),
        ([5, tiny.END], {}, [5]),
    ],
)
def test_a_source_gets_one_prefix(model, source, options, expected):
    assert read_ids(model, source, **options) == expected


def test_decoding_and_scoring_use_it(cli, model, folder, tmp_path):
    texts, typed = ["w5 w6", "w9 w8 w7"], ["w20 w5 w6", "w20 w9 w8 w7"]
    expected, bare = model.generate(typed, prefix=""), model.generate(texts, prefix="")
    assert model.generate(texts) == expected != bare
    assert model.score(texts, texts) == model.score(typed, texts, prefix="")
    (tmp_path / "in").write_text("\n".join(texts))
    command = ["decode", "--model", folder, "--drafter", "none", "--input", tmp_path / "in"]
    assert cli(*command)[1].splitlines() == [result.text for result in expected]
    assert cli(*command, "--prefix", "")[1].splitlines() == [result.text for result in bare]


def test_white_space_is_no_prefix_and_a_number_is_refused(tmp_path):
    tiny.write_t5(tmp_path, config={"prefix": " "})
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    assert read_ids(SpecDec.from_pretrained(tmp_path, "none"), "\x01") == [4]
    with pytest.raises(SpecDecError, match="prefix=3 in its config, which must be text"):
        SpecDec.from_pretrained(tiny.write_t5(tmp_path, config={"prefix": 3}))


def test_distilled_data_records_it_and_keeps_the_one_that_it_began_with(cli, folder, tmp_path):
    def distilled(model, output, text):
        (tmp_path / "in").write_text(text)
        flags = ["--model", model, "--input", tmp_path / "in", "--output", tmp_path / output]
        assert cli("distill", *flags)[0] == 0
        manifest = json.loads((tmp_path / output / "distilled.json").read_text())
        return manifest["prefix"], manifest["input"]

    plain = tiny.write_t5(tmp_path / "plain")
    _, digest = distilled(plain, "old", "w20 w5\nw20 w6")
    assert distilled(folder, "old", "w20 w5\nw20 w6") == ("", digest)
    for _ in range(2):  # The second time, it resumes.
        assert distilled(folder, "new", "w20 w5\nw6") == ("w20 ", digest)
