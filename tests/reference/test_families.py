"""Marian, mBART, M2M100, NLLB and mT5, from text to text, against transformers.

The models are small and random, and the vocabularies are learned here. transformers saves both.
"""

import io
import json
import re
import shlex
import subprocess
import sys

import pytest
import sentencepiece
import tiny

from specdec_jax import SpecDec, SpecDecError
from specdec_jax.options import DecodeOptions

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore:.*sacremoses")]

ENGLISH = ["the small house stands by the river", "a dog runs home", "what time is it now?"]
FRENCH = ["la petite maison près de la rivière", "un chien court", "quelle heure est-il ?"]
TEXTS = [*ENGLISH, "Zoë  has 3 houses </s> now", "the river " * 9]
SHAPE = {"d_model": 24, "encoder_layers": 2, "decoder_layers": 2, "max_position_embeddings": 128}
SHAPE |= {"encoder_attention_heads": 2, "decoder_attention_heads": 3, "scale_embedding": True}
SHAPE |= {"encoder_ffn_dim": 30, "decoder_ffn_dim": 40}


def learned(folder, name, lines):
    """A SentencePiece model's file, and its ordinary pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 9), model_writer=model, vocab_size=60,
        hard_vocab_limit=False, minloglevel=2,
    )  # fmt: skip
    (folder / name).write_bytes(model.getvalue())
    loaded = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return str(folder / name), [loaded.id_to_piece(n) for n in range(3, len(loaded))]


def numbered(folder, name, pieces):
    (folder / name).write_text(json.dumps({p: n for n, p in enumerate(dict.fromkeys(pieces))}))
    return str(folder / name)


def marian(folder, separate=False):
    import transformers

    (source, english), (target, french) = (
        learned(folder, "s", ENGLISH),
        learned(folder, "t", FRENCH),
    )
    start, pieces = ["</s>", "<unk>", "<pad>"], [">>fra<<", ">>ita<<", *english]
    shared = numbered(folder, "v", start + pieces + french * (not separate))
    own = numbered(folder, "w", start + french) if separate else None
    return transformers.MarianTokenizer(source, target, shared, own, separate_vocabs=separate)


def m2m100(folder):
    import transformers

    model, pieces = learned(folder, "s", ENGLISH + FRENCH)
    vocab = numbered(folder, "v", ["<s>", "<pad>", "</s>", "<unk>", *pieces])
    return transformers.M2M100Tokenizer(vocab, model)


def of_json(kind, folder, **settings):
    import transformers

    pieces = ["<s>", "<pad>", "</s>", "<unk>", *learned(folder, "s", ENGLISH + FRENCH)[1]]
    if kind == "T5":
        pieces = pieces[1:]
    vocab = [(piece, -(len(piece) ** 0.5)) for piece in pieces]
    if kind == "Nllb":
        letters = dict.fromkeys([*pieces[:4], *"".join(pieces[4:])])
        vocab, settings["merges"] = {piece: n for n, piece in enumerate(letters)}, []
    return getattr(transformers, f"{kind}Tokenizer")(vocab=vocab, **settings)


def saved(folder, family, tokenizer, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    tokens = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    settings = {"decoder_start_token_id": tokenizer.eos_token_id, **tokens} | settings
    size = max(tokenizer.get_vocab().values()) + 1 + 100 * (family == "m2m_100")  # its languages
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": size} | settings)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if "embed_positions" not in name:
            tensor += 0.2 * torch.randn_like(tensor)
    model.generation_config.update(
        max_length=14, bad_words_ids=[[tokenizer.pad_token_id]], no_repeat_ngram_size=2,
        forced_eos_token_id=None, renormalize_logits=family == "marian",
    )  # fmt: skip
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return model


def assert_same(folder, model, tokenizer, ours, texts=TEXTS, lead="", **theirs):
    loaded = SpecDec.from_pretrained(folder / "model")
    encode = loaded._generator.model.encoder(DecodeOptions(**ours))
    inputs = [tokenizer(lead + text, return_tensors="pt") for text in texts]
    assert [encode(text).ids for text in texts] == [row.input_ids[0].tolist() for row in inputs]
    for beams in (1, 3):
        expected = [model.generate(**row, num_beams=beams, **theirs)[0, 1:] for row in inputs]
        results = loaded.generate(texts, num_beams=beams, block_size=3, **ours)
        assert [result.ids for result in results] == [row.tolist() for row in expected]
        decoded = [tokenizer.decode(row, skip_special_tokens=True) for row in expected]
        # The published M2M100 calls its languages special, and one that is made anew does not.
        decoded = [re.sub(r"__\w+?__", "", text) for text in decoded]
        assert [result.text.split() for result in results] == [text.split() for text in decoded]
    assert len({tuple(result.ids) for result in results}) > 1


def test_marian_with_its_language_in_the_source_or_by_flag(tmp_path):
    tokenizer = marian(tmp_path)
    model = saved(tmp_path, "marian", tokenizer, **SHAPE, activation_function="swish")
    assert_same(tmp_path, model, tokenizer, {}, [f">>fra<< {text}" for text in TEXTS])
    assert_same(tmp_path, model, tokenizer, {"target_lang": "ita"}, lead=">>ita<< ")


def test_marian_with_two_vocabularies(tmp_path):
    tokenizer = marian(tmp_path, separate=True)
    sizes = {"decoder_vocab_size": len(tokenizer.target_encoder)}
    model = saved(
        tmp_path, "marian", tokenizer, **SHAPE, **sizes, share_encoder_decoder_embeddings=False
    )
    assert_same(tmp_path, model, tokenizer, {})


def test_mbart_starts_from_the_target_language(tmp_path):
    tokenizer = of_json("MBart", tmp_path)
    model = saved(tmp_path, "mbart", tokenizer, **SHAPE)
    tokenizer.src_lang, start = "de_DE", tokenizer.convert_tokens_to_ids("ro_RO")
    ours = {"source_lang": "de_DE", "target_lang": "ro_RO"}
    assert_same(tmp_path, model, tokenizer, ours, decoder_start_token_id=start)


@pytest.mark.parametrize(
    ("family", "kind", "settings", "source", "target"),
    [
        ("mbart", "MBart50", {}, "de_DE", "fr_XX"),
        ("m2m_100", "Nllb", {}, "deu_Latn", "fra_Latn"),
        ("m2m_100", "Nllb", {"legacy_behaviour": True}, None, "fra_Latn"),
        ("m2m_100", "M2M100", {}, "de", "fr"),
    ],
)
def test_a_forced_language_token(tmp_path, family, kind, settings, source, target):
    tokenizer = m2m100(tmp_path) if kind == "M2M100" else of_json(kind, tmp_path, **settings)
    model = saved(tmp_path, family, tokenizer, **SHAPE)
    if source:
        tokenizer.src_lang = source
    forced = tokenizer.convert_tokens_to_ids(f"__{target}__" if kind == "M2M100" else target)
    ours = {"source_lang": source, "target_lang": target}
    assert_same(tmp_path, model, tokenizer, ours, forced_bos_token_id=forced)
    loaded = SpecDec.from_pretrained(tmp_path / "model")
    with pytest.raises(SpecDecError, match=f"the nearest is '{target}'"):
        loaded.generate("a", target_lang=f"{target}.")
    with pytest.warns(UserWarning, match="give --target-lang"):
        loaded.generate([])


def test_mt5(tmp_path):
    tokenizer = of_json("T5", tmp_path, extra_ids=0)
    shape = {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_heads": 3, "num_layers": 2}
    model = saved(tmp_path, "mt5", tokenizer, **shape, num_decoder_layers=2)
    assert_same(tmp_path, model, tokenizer, {})


def test_the_command_in_the_error_converts_a_pytorch_checkpoint(tmp_path, monkeypatch):
    import torch

    model, folder = saved(tmp_path, "marian", marian(tmp_path), **SHAPE), tmp_path / "it's old"
    expected = SpecDec.from_pretrained(tmp_path / "model", "none").generate(tiny.sentences(2))
    (tmp_path / "model").rename(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(SpecDecError, match=r"pytorch_model\.bin") as error:
        SpecDec.from_pretrained(folder)
    command = shlex.split(str(error.value).partition("--model converted: ")[2])
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, *command[1:]], check=True)
    assert SpecDec.from_pretrained("converted", "none").generate(tiny.sentences(2)) == expected
