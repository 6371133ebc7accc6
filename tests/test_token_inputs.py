"""What Python callers pass in the place of texts, and what must never be taken for one."""

import collections
import io
import itertools
import json

import numpy as np
import oracle
import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError, evaluate
from specdec_jax.files.examples import Example
from specdec_jax.files.python_inputs import examples_of
from specdec_jax.files.token_ids import SpecialTokens, read_ids
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.result import trace_of

TEXTS = ["w3 w4 w5", "w9"]
IDS, MASK = [[3, 4, 5, 1], [9, 1, 0, 0]], [[1, 1, 1, 1], [1, 1, 0, 0]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_t5(tmp_path_factory.mktemp("model"), generation={"pad_token_id": 0})
    return SpecDec.from_pretrained(folder)


def test_ids_give_what_their_texts_give(model):
    expected = model.generate(TEXTS)
    assert [model.tokenizer.encode(text) for text in TEXTS] == [IDS[0], [9, 1]]
    assert model.generate(input_ids=np.array(IDS), attention_mask=np.array(MASK)) == expected
    assert model.generate(input_ids=IDS) == expected
    assert model.generate(collections.UserDict(input_ids=IDS, attention_mask=MASK)) == expected
    assert model.generate([IDS[0], "w9"]) == model.generate(model.tokenize(TEXTS)) == expected
    left_padded = {"input_ids": [[7, 7, 9, 1]], "attention_mask": [[0, 0, 1, 1]]}
    assert model.generate(**left_padded)[0].ids == model.generate([9, 1])[0].ids == expected[1].ids


def test_given_ids_are_scored_as_they_are(model):
    (result,) = model.score([3, 4, 1], [2, 0, 7])
    assert result.ids == [2, 0, 7]
    expected = oracle.logprobs(model.verifier, [3, 4, 1], [2, 0, 7])
    assert result.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ({"text": TEXTS}, {}, r"mapping with the keys \['text'\]"),
        ([{"text": "w3"}], {}, r"texts\[0\] is dict"),
        ([[3, -1]], {}, "whole numbers from 0"),
        ([[3, 99]], {}, r"texts\[0\] has a token that the model"),
        ([[3, 1]], {"prefix": "w4 "}, "a prefix cannot be added"),
        ([[3] * 9000], {}, "over the limit"),
        (None, {"input_ids": IDS, "attention_mask": MASK[:1]}, "the shape of input_ids"),
        (None, {}, "either texts or input_ids"),
    ],
)
def test_what_is_not_a_source_is_refused(model, texts, options, message):
    with pytest.raises(SpecDecError, match=message):
        model.generate(texts, **options)


def test_a_loaded_model_is_not_taken_for_a_name(model):
    with pytest.raises(SpecDecError, match="a hub id or a folder, not a SpecDec"):
        SpecDec.from_pretrained(model)


def test_a_blank_source_never_gets_the_best_possible_score(model, cli, t5_folder, tmp_path):
    (scored,) = model.score("", "w5 w6", prefix="w3 ")
    assert scored.logprobs == pytest.approx(
        oracle.logprobs(model.verifier, [3, 1], [5, 6, 1]), 1e-4
    )
    (tmp_path / "in").write_text("\n")
    out = cli("decode", "--model", t5_folder, "--input", tmp_path / "in", "--logprobs")[1]
    assert json.loads(out)["score"] is None


def test_a_target_prefix_does_not_count_as_accepted_drafts(model, cli, t5_folder, tmp_path):
    prefix = "w7 w8 w9 w10 w11 w12"
    (result,) = model.generate("w3 w4", target_prefix=prefix, block_size=0)
    steps = list(trace_of(result).steps())
    assert len(steps) == len(result.ids) - 6 and not any(step.accepted for step in steps)
    assert "1.00 tokens per step" in result._repr_html_()
    (tmp_path / "in").write_text("w3 w4\n")
    flags = ["--input", tmp_path / "in", "--target-prefix", prefix, "--drafter", "none"]
    assert "1.00 tokens per step" in cli("decode", "--model", t5_folder, *flags)[2]


def test_blank_rows_do_not_pile_up_behind_an_output_that_is_still_in_the_batch(model):
    read = 0

    def examples():
        nonlocal read
        for text in itertools.chain(tiny.sentences(20), itertools.repeat("", 20_000)):
            read += 1
            yield Example(text, "here")

    job = model.job(DecodeOptions(), None, resumable=True)
    held = [read - number for number, _ in enumerate(job.run(examples()))]
    assert len(held) == 20_020 and max(held) < 2500


def containers(rows):
    yield from (rows, np.array(rows), list(np.array(rows)), {"input_ids": rows}, iter(rows))


def test_padding_means_the_same_in_every_container_of_sources(model):
    expected = model.generate(TEXTS)
    for padded in (IDS, [IDS[0], [0, 0, 9, 1]], [IDS[0], [9, 1, -100, -100]]):
        assert all(model.generate(each) == expected for each in containers(padded))
        assert all(list(model.iterate(each)) == expected for each in containers(padded))


def test_padding_and_the_start_token_mean_the_same_in_every_container_of_targets(model):
    expected = model.score(TEXTS, TEXTS)
    started = [[0, *row] for row in IDS]
    for padded in (IDS, started, [IDS[0], [9, 1, -100, -100]]):
        assert all(model.score(IDS, each) == expected for each in containers(padded))
    both_sides = {"input_ids": IDS[::-1], "attention_mask": MASK[::-1], "labels": IDS}
    assert model.score(both_sides, both_sides) == model.score(TEXTS[::-1], TEXTS)
    assert model.tokenize_targets(started).lengths.tolist() == [4, 2]

    expected = [result.ids for result in model.generate(TEXTS, target_prefix=TEXTS)]
    for padded in (IDS, started, [[3, 4, 5], [9, 0, 0]]):
        for each in containers(padded):
            assert [result.ids for result in model.generate(TEXTS, target_prefix=each)] == expected


@pytest.mark.parametrize(
    ("special", "given", "role", "expected"),
    [
        (SpecialTokens(1, 2, (2,), 0), [2, 0, 7, 2, 1], "target", (0, 7, 2)),  # BART
        (SpecialTokens(1, 2, (2,), 0), [2], "target", (2,)),
        (SpecialTokens(1, 2, (2,), 0), [2], "target_prefix", ()),
        (SpecialTokens(1, 0, (2,), 0), [0, 7, 2], "target", (0, 7, 2)),  # It starts with <s>.
        (SpecialTokens(1, 0, (2,), 0), [0, 0, 7, 2], "target", (0, 7, 2)),
        (SpecialTokens(1, 9, (2,)), [7, 2, 9, 1], "target", (7, 2)),  # mBART
        (SpecialTokens(2, 0, (2,)), [7, 2, 2, 2], "source", (7, 2)),  # The end token pads.
    ],
)
def test_each_familys_special_tokens_are_understood(special, given, role, expected):
    assert read_ids(given, "here", role, special) == expected


def test_a_text_keeps_its_last_newline_and_a_files_line_does_not():
    assert [each.source for each in examples_of(["model\n"], "texts")] == ["model\n"]
    assert [each.source for each in examples_of(io.StringIO("model\n"), "texts")] == ["model"]


@pytest.mark.parametrize(
    ("references", "message"), [(IDS, "not token ids"), ([TEXTS, TEXTS], "is a list of texts")]
)
def test_references_must_be_one_text_for_each_source(model, references, message):
    with pytest.raises(SpecDecError, match=message):
        evaluate(model, TEXTS, references)
