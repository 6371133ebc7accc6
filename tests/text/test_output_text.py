"""The text of an output: typed characters, byte fallback, and banned words."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from tokenizers import Tokenizer, models

from specdec_jax import SpecDec, SpecDecError
from specdec_jax.text.bad_words import BannedWords

LINES = ["a dog runs", "the cat sits"]
PIECES = ["<pad>", "</s>", "<unk>", "▁", "▁(", ")", "-", "▁a", "▁bob", "▁cat", "cat", "c", "at"]
PIECES += ["a", "▁猫", "猫"]


def unigram(folder, pieces, byte_fallback=False):
    model = models.Unigram([(piece, -1.0) for piece in pieces], 2, byte_fallback)
    Tokenizer(model).save(str(folder / "tokenizer.json"))
    return tiny.tokenizer_in(folder, "T5")


def streamed(tokenizer, ids, first=0, **options):
    return list(tokenizer.pieces_of((ids[:n] for n in range(first, len(ids) + 1)), **options))


@pytest.mark.parametrize("kind", ["T5", "MBart", "Marian", "M2M100", "tokenizer.json"])
def test_byte_fallback_is_decoded_as_sentencepiece_decodes_it(tmp_path, kind):
    model = tiny.write_pieces(tmp_path / "spiece.model", LINES, byte_fallback=True)
    pieces = ["<pad>", "</s>", "<unk>", "<s>", *map(model.id_to_piece, range(3, len(model)))]
    (tmp_path / "vocab.json").write_text(json.dumps({p: i for i, p in enumerate(pieces)}))
    for name in ("sentencepiece.bpe.model", "source.spm", "target.spm"):
        (tmp_path / name).write_bytes(model.serialized_model_proto())
    if kind == "tokenizer.json":
        tokenizer = unigram(tmp_path, pieces, byte_fallback=True)
    else:
        tokenizer = tiny.tokenizer_in(tmp_path, kind)
    ids = tokenizer.encode_target("a dog 🐕Ä runs", 99, ([], [])).ids
    assert tokenizer.decode(ids) == "".join(streamed(tokenizer, ids)) == "a dog 🐕Ä runs"
    for missing in range(len(ids)):
        broken = ids[:missing] + ids[missing + 1 :]
        expected = model.decode_pieces(list(map(tokenizer.piece, broken))).strip()
        assert tokenizer.decode(broken).strip() == expected
        assert "".join(streamed(tokenizer, broken)) == tokenizer.decode(broken)


@pytest.mark.parametrize("typed", ["the Ärzte", "Ä", "a  dog\nruns", "the ca", "\ufb01 {x} a ."])
def test_the_typed_start_is_kept_where_the_vocabulary_would_change_it(tmp_path, typed):
    tiny.write_pieces(tmp_path / "spiece.model", LINES)
    (tmp_path / "tokenizer_config.json").write_text('{"clean_up_tokenization_spaces": true}')
    tokenizer = tiny.tokenizer_in(tmp_path, "T5")
    start, rest = (tokenizer.encode_target(text, 99, ([], [])).ids for text in (typed, "runs"))
    pieces = streamed(tokenizer, start + rest, len(start), typed=typed)
    assert tokenizer.decode(start + rest, typed=typed) == "".join(pieces) == f"{typed} runs"


def test_every_way_to_decode_keeps_the_typed_characters(t5_folder):
    model, typed = SpecDec.from_pretrained(t5_folder, "none"), "w5 Ärzte  w6"
    (greedy,) = model.generate("w3 w4", target_prefix=typed)
    (beams,) = model.generate("w3 w4", target_prefix=typed, num_beams=2, num_return_sequences=2)
    assert all(result.text.startswith(typed) for result in [greedy, *beams.alternatives])
    assert "".join(model.stream("w3 w4", target_prefix=typed)) == greedy.text
    assert model.score("w3 w4", typed)[0].text == typed


def test_a_word_is_banned_after_punctuation_but_not_inside_another_word(tmp_path):
    banned = unigram(tmp_path, PIECES).banned(["cat"])

    def spelt(sequences):
        return {" ".join(PIECES[token] for token in ids) for ids in sequences}

    assert spelt(banned.anywhere) == {"▁cat", "▁ cat", "▁ c at"}
    assert spelt(banned.after_boundary) == {"cat", "c at"}
    boundaries = {PIECES[token] for token in banned.boundaries}
    assert boundaries >= {"▁(", ")", "-", "猫"} and not boundaries & {"▁bob", "▁a", "c"}


def test_no_part_of_a_phrase_is_banned_by_itself(t5_folder):
    assert tiny.tokenizer_in(t5_folder).banned(["w5 w6"]) == BannedWords(((5, 6),))


def test_a_word_of_a_script_without_spaces_is_banned_anywhere(tmp_path):
    assert (PIECES.index("猫"),) in unigram(tmp_path, PIECES).banned(["猫"]).anywhere


@pytest.mark.parametrize(
    ("source", "bad_word", "expected"),
    [
        ("a {cat} bob <", "{cat}", "a ⁇cat⁇ bob <"),
        ("a {cat} bob <", " bob  <", "a {cat} bob ⁇"),
        ("a {cat} bob <", "{a}", "a {cat} bob <"),
        ("a Äcat", "Äcat", "a ⁇cat"),
        ("a bobÄcat", "Äcat", "a bobÄcat"),
    ],
)
def test_a_banned_word_is_not_put_back_from_the_source(tmp_path, source, bad_word, expected):
    tokenizer, options = unigram(tmp_path, PIECES), {"source": source, "bad_words": [bad_word]}
    assert tokenizer.banned([bad_word]) == BannedWords()
    ids = tokenizer.encode(source)
    assert tokenizer.decode(ids, source) == source
    assert tokenizer.decode(ids, **options) == expected
    assert "".join(streamed(tokenizer, ids, **options)) == expected


@pytest.mark.parametrize("container", [list, np.array, jnp.array])
def test_the_padding_of_labels_is_left_out(t5_folder, container):
    tokenizer, ids = tiny.tokenizer_in(t5_folder), container([5, -100, 6, tiny.END, -100])
    assert tokenizer.decode(ids) == tokenizer.decode(ids, typed="w5") == "w5 w6"
    assert "".join(streamed(tokenizer, ids)) == tokenizer.decode_source(ids) == "w5 w6"


@pytest.mark.parametrize("kind", ["T5", "ByT5"])
@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([5, -1], "-1 is not a token id"),
        ([2**32], "4294967296 is not a token id"),
        ([[5, 6]], "one sequence of whole numbers"),
        ([5.5], "one sequence of whole numbers"),
    ],
)
def test_what_is_no_token_id_is_refused(t5_folder, kind, ids, message):
    with pytest.raises(SpecDecError, match=message):
        tiny.tokenizer_in(t5_folder, kind).decode(ids)
