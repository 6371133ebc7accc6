"""A smaller model as the drafter."""

import json

import pytest
import tiny

from specdec_jax import SpecDec, SpecDecError

TEXTS = tiny.sentences(16)


@pytest.mark.parametrize(("path", "k"), [("", 3), ("xla", 3)])
def test_a_model_that_drafts_for_itself_is_exact_and_seldom_wrong(t5_folder, monkeypatch, path, k):
    """It drafts in a narrower type, so a few drafts fail, and its cache must forget those."""
    monkeypatch.setenv("SPECDEC_KERNELS", path)
    options = {"batch_size": 2, "target_prefix": ["w3 w4 w5 w6 w7", *[None] * 15]}
    greedy = SpecDec.from_pretrained(t5_folder, "none").generate(TEXTS, **options)
    drafted = SpecDec.from_pretrained(t5_folder, t5_folder).generate(TEXTS, block_size=k, **options)
    assert [result.ids for result in drafted] == [result.ids for result in greedy]
    assert sum(r.steps for r in greedy) / sum(r.steps for r in drafted) > 2.8


def test_any_model_with_the_vocabulary_is_exact_and_another_is_refused(t5_folder, tmp_path):
    other, options = tiny.write_t5(tmp_path, seed=1), {"batch_size": 1}
    greedy = SpecDec.from_pretrained(t5_folder, "none").generate(TEXTS, batch_size=2)
    drafted = SpecDec.from_pretrained(t5_folder, other).generate(TEXTS, **options)
    assert [result.ids for result in drafted] == [result.ids for result in greedy]
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"w3": 4, "w4": 3}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SpecDecError, match=f"{other} cannot draft for {t5_folder}.*vocabularies"):
        SpecDec.from_pretrained(t5_folder, other)
