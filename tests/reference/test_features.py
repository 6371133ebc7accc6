"""Scores, alternatives, constraints and a fine-tuned model, against transformers."""

import pytest
import tiny
from test_transformers import BART, FLAN, saved

from specdec_jax import SpecDec

pytestmark = pytest.mark.reference

TEXTS = tiny.sentences(6)


@pytest.fixture(params=[("t5", FLAN), ("bart", BART)], ids=["t5", "bart"])
def both(request, tmp_path):
    """Our model, theirs, and each text's ids."""
    import torch

    family, settings = request.param
    theirs = saved(
        tmp_path / "model", family, settings, own_head=family == "t5", generation={"max_length": 14}
    )
    ours = SpecDec.from_pretrained(tmp_path / "model")
    encode = ours.tokenizer.encode_source
    return ours, theirs, [torch.tensor([encode(text, 64).ids]) for text in TEXTS]


def logprobs_of(theirs, source, ids):
    import torch

    start = theirs.generation_config.decoder_start_token_id
    logits = theirs(source, decoder_input_ids=torch.tensor([[start, *ids[:-1]]])).logits[0]
    return logits.log_softmax(-1)[range(len(ids)), ids].tolist()


def test_logprobs_and_scores(both):
    ours, theirs, sources = both
    results = [*ours.generate(TEXTS, logprobs=True, tree_size=7), *ours.score(TEXTS, TEXTS[::-1])]
    for source, result in zip(sources * 2, results, strict=True):
        assert result.logprobs == pytest.approx(logprobs_of(theirs, source, result.ids), abs=1e-3)


@pytest.mark.parametrize("beams", [1, 4])
def test_a_target_prefix_bad_words_and_the_best_beams(both, beams):
    import torch

    ours, theirs, sources = both
    options = {"num_beams": beams, "num_return_sequences": min(beams, 3)}
    plain = ours.generate(TEXTS, target_prefix="w5 w6", **options)
    words = {
        tuple(r.ids[2:n]) for r in plain for n in (4, 5) if min(r.ids[2:n]) > 2 and len(r.ids) > n
    }
    phrases = [" ".join(f"w{token}" for token in word) for word in words]
    results = ours.generate(TEXTS, target_prefix="w5 w6", bad_words=phrases, **options)
    assert words and results != plain
    start = torch.tensor([[theirs.generation_config.decoder_start_token_id, 5, 6]])
    for source, result in zip(sources, results, strict=True):
        banned = list(map(list, words))
        expected = theirs.generate(source, decoder_input_ids=start, bad_words_ids=banned, **options)
        for own, row in zip(result.alternatives or [result], expected.tolist(), strict=True):
            assert own.ids == row[1 : len(own.ids) + 1]


def test_a_fine_tuned_model_loads_in_transformers_and_gives_the_same_ids(cli, both, tmp_path):
    import transformers

    ours, _, sources = both
    (tmp_path / "text").write_text("\n".join(tiny.sentences(40)))
    flags = ["--input", tmp_path / "text", "--target", tmp_path / "text", "--steps", 20]
    flags += [
        "--model",
        tmp_path / "model",
        "--output",
        tmp_path / "tuned",
        "--learning-rate",
        0.01,
    ]
    assert cli("train", "--kind", "verifier", *flags)[0] == 0
    loader = transformers.AutoModelForSeq2SeqLM
    theirs, notes = loader.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(notes.values())
    results = SpecDec.from_pretrained(tmp_path / "tuned").generate(TEXTS, logprobs=True)
    assert [r.ids for r in results] != [r.ids for r in ours.generate(TEXTS)]
    for source, result in zip(sources, results, strict=True):
        assert result.ids == theirs.generate(source)[0, 1:].tolist()
        assert result.logprobs == pytest.approx(logprobs_of(theirs, source, result.ids), abs=1e-3)
