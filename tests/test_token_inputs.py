"""What Python callers pass in the place of texts, and what must never be taken for one."""

import collections
import itertools
import json

import numpy as np
import oracle
import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError
from specdec_jax.files.examples import Example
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
