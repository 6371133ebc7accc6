"""Settings that published checkpoints have, compared with transformers or run on a real model."""

import json
import re
import shutil

import pytest
import tiny

from specdec_jax import SpecDec

pytestmark = pytest.mark.reference

GERMAN = "translate English to German: "
STRIPPING = {"lstrip": True, "rstrip": False, "normalized": True, "single_word": False}


@pytest.fixture(scope="module")
def t5():
    return SpecDec.from_pretrained("google-t5/t5-small", "none")


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("rules", "prefix"),
    [
        ({"forced_bos_token_id": 7, "bad_words_ids": [[7], [tiny.END]]}, []),
        ({"begin_suppress_tokens": list(range(20))}, [5, 6]),
        ({"begin_suppress_tokens": list(range(20)), "forced_bos_token_id": 7}, [7, 5]),
        ({"bad_words_ids": [[0, token] for token in range(1, 21)]}, []),
    ],
)
def test_rules_apply_in_transformers_order(tmp_path, rules, prefix, beams):
    import torch
    import transformers

    tiny.write_t5(tmp_path, generation=rules | {"max_length": 9, "pad_token_id": 0})
    ours = SpecDec.from_pretrained(tmp_path, "none")
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    typed = " ".join(f"w{token}" for token in prefix if token != rules.get("forced_bos_token_id"))
    texts, start = tiny.sentences(4), torch.tensor([[0, *prefix]])
    results = ours.generate(texts, num_beams=beams, target_prefix=typed)
    for text, result in zip(texts, results, strict=True):
        source = torch.tensor([tiny.tokenizer_in(tmp_path).encode(text)])
        expected = theirs.generate(source, decoder_input_ids=start, num_beams=beams)
        assert result.ids == expected[0, 1:].tolist()


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("tokenizer_config.json", "additional_special_tokens"),
        ("tokenizer_config.json", "extra_special_tokens"),
        ("special_tokens_map.json", "extra_special_tokens"),
    ],
)
@pytest.mark.parametrize("added", [{}, {"<extra_id_0>": 50265}], ids=str)
def test_special_tokens_that_are_stored_as_objects(tmp_path, file, added, key):
    import transformers
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("facebook/bart-large-cnn", "merges.txt"), tmp_path)
    shutil.copy(hf_hub_download("facebook/bart-large-cnn", "vocab.json"), tmp_path)
    if added:
        (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    else:
        vocab = json.loads((tmp_path / "vocab.json").read_text())
        (tmp_path / "vocab.json").write_text(json.dumps(vocab | {"<extra_id_0>": len(vocab)}))
    fields = STRIPPING | ({"__type": "AddedToken"} if file == "tokenizer_config.json" else {})
    files = {"tokenizer_config.json": {"tokenizer_class": "RobertaTokenizer"}}
    tokens = {"mask_token": {"content": "<mask>", **fields}}
    tokens[key] = [{"content": "<extra_id_0>", **fields}]
    files[file] = files.get(file, {}) | tokens
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    text = "def f(x): return <extra_id_0> + <mask> # done"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert tiny.tokenizer_in(tmp_path).encode(text) == expected


def test_berts_vocabulary_loads_once_it_is_converted(tmp_path):
    import transformers

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "北", "京", "dog", "##s"]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    theirs = transformers.BertTokenizerFast.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path)
    assert tiny.tokenizer_in(tmp_path, "Bart").encode("北京 dogs") == [2, 5, 6, 7, 8, 3]


def test_a_quotation_and_a_typed_task_survive_splitting(t5):
    speech = '"Oh no. Not again. My phone is dead. Can I use yours? I have to call my mother."'
    assert "Mutter" in t5.generate(speech, prefix=GERMAN, split="sentences")[0].text
    task, text = "translate English to French: ", "The train was late again. I missed the meeting."
    typed = t5.generate(task + text, split="sentences")
    assert typed == t5.generate(text, prefix=task, split="sentences")


def test_a_target_prefix_keeps_a_character_that_t5_lacks(t5):
    (result,) = t5.generate("The doctors are tired.", prefix=GERMAN, target_prefix="Die Ärzte")
    assert result.text == "Die Ärzte sind müde."


@pytest.mark.parametrize("beams", [1, 3])
def test_a_banned_word_does_not_return_after_punctuation(t5, beams):
    texts = [
        "The capital (Berlin) is large.",
        'We saw "Berlin" and Paris/Berlin.',
        "Berlin is big.",
    ]
    for result in t5.generate(texts, prefix=GERMAN, bad_words=["Berlin"], num_beams=beams):
        assert not re.search(r"\bBerlin\b", result.text)
