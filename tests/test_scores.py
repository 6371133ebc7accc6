"""Log-probabilities, alternatives, and the constraints on an output."""

import json

import oracle
import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError
from specdec_jax.options.decoding import DecodeOptions

TEXTS = tiny.sentences(6)


@pytest.fixture(scope="module")
def model(t5_folder, trained):
    return SpecDec.from_pretrained(t5_folder, trained)


def plainly(model, function, text, *args, **named):
    loaded = model._model
    return function(loaded.verifier, loaded.tokenizer.encode_source(text, 99).ids, *args, **named)


def assert_scored(model, text, result):
    assert result.logprobs == pytest.approx(
        plainly(model, oracle.logprobs, text, result.ids), abs=1e-4
    )
    assert result.score == sum(result.logprobs)


def test_logprobs_are_the_models_own_before_any_rule_and_whatever_is_drafted(model):
    options = {"logprobs": True, "no_repeat_ngram_size": 2, "target_prefix": "w4"}
    greedy, tree = (model.generate(TEXTS, tree_size=size, **options) for size in (0, 9))
    assert [r.logprobs for r in tree] == [r.logprobs for r in greedy]
    assert sum(r.steps for r in tree) < sum(r.steps for r in greedy)
    for text, result in zip(TEXTS, tree, strict=True):
        assert_scored(model, text, result)
    assert model.generate(TEXTS[0])[0].logprobs is None


def test_given_targets_are_scored_from_python_and_from_files(
    cli, refused, model, t5_folder, tmp_path
):
    sources, targets = [*TEXTS[:3], ""], ["w5 w6", "", "w7 " * 40, "w3"]
    results = model.score(sources, targets)
    assert [r.ids for r in results] == [[5, 6, 1], [1], [7] * 40 + [1], [3, 1]]
    for text, result in zip(sources, results, strict=True):
        assert_scored(model, text, result)
    (tmp_path / "in").write_text("\n".join(sources) + "\n")
    (tmp_path / "targets").write_text("\n".join(targets))
    flags = [
        "score",
        "--model",
        t5_folder,
        "--input",
        tmp_path / "in",
        "--target",
        tmp_path / "targets",
    ]
    assert [json.loads(row)["score"] for row in cli(*flags)[1].splitlines()] == [
        r.score for r in results
    ]
    assert "also the input" in refused(*flags, "--output", tmp_path / "targets", "--overwrite")
    with pytest.raises(SpecDecError, match="4 sources, and targets has 1"):
        model.score(sources, "w3")


def test_the_best_beams_come_in_order_and_start_with_their_own_prefixes(model):
    prefixes, options = (
        ["w9 w9 w9", None, "w5"],
        {"num_beams": 4, "length_penalty": 0, "logprobs": True},
    )
    results = model.generate(TEXTS[:3], num_return_sequences=3, target_prefix=prefixes, **options)
    for text, prefix, result in zip(TEXTS, prefixes, results, strict=False):
        others = result.alternatives
        assert len({tuple(other.ids) for other in others}) == 3 and others[0].ids == result.ids
        assert [o.score for o in others] == sorted((o.score for o in others), reverse=True)
        assert all(other.text.startswith(prefix or "") for other in others)
        assert_scored(model, text, others[2])


def test_samples_differ_and_the_first_is_the_one_that_a_single_draw_gives(model):
    options = {"temperature": 2.0, "block_size": 0, "batch_size": 4}
    *several, blank = model.generate([*TEXTS, ""], num_return_sequences=4, **options)
    assert [r.ids for r in several] == [r.ids for r in model.generate(TEXTS, **options)]
    assert all(len({tuple(other.ids) for other in r.alternatives}) > 2 for r in several)
    assert [other.text for other in blank.alternatives] == [""] * 4
    with pytest.raises(SpecDecError, match="needs as many `num_beams`"):
        model.generate(TEXTS, num_return_sequences=2)


@pytest.mark.parametrize("k", [0, 4])
def test_a_target_prefix_takes_one_pass_and_the_output_goes_on_from_it(model, k):
    prefixes = ["w7 w8 w9 w10 w11 w12", "", "w3", None, "w4 w4", "w20"]
    results = model.generate(TEXTS, target_prefix=prefixes, block_size=k, batch_size=2)
    rules = model._model.policy(DecodeOptions()).rules
    for text, prefix, result in zip(TEXTS, prefixes, results, strict=True):
        start = [int(word[1:]) for word in (prefix or "").split()]
        assert result.ids == plainly(model, oracle.greedy, text, rules, start)
        assert result.text.startswith(prefix or "")
    assert results[0].steps <= len(results[0].ids) - 5
    with pytest.raises(SpecDecError, match="raise `max_new_tokens`"):
        model.generate("w3", target_prefix="w4 w5", max_new_tokens=2)


def test_the_users_bad_words_and_the_checkpoints_never_appear(model, tmp_path):
    words = next(
        r.text for r in model.generate(TEXTS) if len(set(r.ids[:3])) == 3 and min(r.ids[:3]) > 2
    ).split()
    phrase, ids = " ".join(words[:3]), [int(word[1:]) for word in words[:3]]
    banned = model.generate(TEXTS, bad_words=[phrase, "unknown"], tree_size=9)
    assert not any(phrase in result.text for result in banned)
    assert any(result.ids[:2] == ids[:2] for result in banned)
    own = SpecDec.from_pretrained(
        tiny.write_t5(tmp_path, generation={"bad_words_ids": [ids]}), "none"
    )
    assert [r.ids for r in own.generate(TEXTS)] == [r.ids for r in banned]


def test_special_tokens_stay_in_the_text_if_asked(model):
    plain, kept = (
        model.generate(
            TEXTS, target_prefix="w3 <pad> w4", keep_special_tokens=keep, block_size=0, batch_size=2
        )
        for keep in (False, True)
    )
    assert plain[0].text.startswith("w3 w4") and kept[0].text.startswith("w3 <pad> w4")
    assert not any("</s>" in result.text for result in kept)
