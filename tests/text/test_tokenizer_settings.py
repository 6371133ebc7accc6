"""Settings in a tokenizer's files. tests/reference compares more of them with transformers."""

import json

import pytest
import tiny

PIECES = ["<pad>", "<s>", "</s>", "<unk>", "<extra_id_0>", "a", "Ġ"]


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "a Ġ <extra_id_0> Ġ a"),
        ({"lstrip": True}, "a <extra_id_0> Ġ a"),
        ({"rstrip": True}, "a Ġ <extra_id_0> a"),
    ],
)
def test_a_special_token_stored_as_an_object_keeps_its_settings(tmp_path, file, settings, expected):
    (tmp_path / "vocab.json").write_text(json.dumps({p: i for i, p in enumerate(PIECES)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    token = {"content": "<extra_id_0>", **settings}
    (tmp_path / file).write_text(json.dumps({"additional_special_tokens": [token]}))
    ids = tiny.tokenizer_in(tmp_path, "Roberta").encode("a <extra_id_0> a")
    assert [PIECES[token] for token in ids] == ["<s>", *expected.split(), "</s>"]


def test_split_special_tokens_reads_a_typed_end_token_as_text(tmp_path):
    assert len(tiny.tokenizer_in(tmp_path, "ByT5").encode("</s>a")) == 3
    (tmp_path / "tokenizer_config.json").write_text('{"split_special_tokens": true}')
    assert len(tiny.tokenizer_in(tmp_path, "ByT5").encode("</s>a")) == 6
