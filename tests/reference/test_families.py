"""Marian, mBART, M2M100, NLLB and mT5, from text to text, against transformers.

The models are small and random, and the vocabularies are learned here. transformers saves both.
"""

import io
import json
import re

import pytest
import sentencepiece
import tiny

from specdec_jax import SpecDec, SpecDecError, train
from specdec_jax.drafters.copy import source_as_drafts
from specdec_jax.engine.batching import pad_sources

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore:.*sacremoses")]

ENGLISH = ["the small house stands by the river", "a dog runs home", "what time is it now?"]
FRENCH = ["la petite maison près de la rivière", "un chien court", "quelle heure est-il ?"]
TEXTS = [*ENGLISH, "Zoë  has 3 houses </s> now", "the river " * 9]
SHAPE = {"d_model": 24, "encoder_layers": 2, "decoder_layers": 2, "max_position_embeddings": 128}
SHAPE |= {"encoder_attention_heads": 2, "decoder_attention_heads": 3, "scale_embedding": True}
SHAPE |= {"encoder_ffn_dim": 30, "decoder_ffn_dim": 40}
EVEN = {"decoder_attention_heads": 2}  # CTranslate2 has one number of heads for both sides


def learned(folder, name, lines):
    """A SentencePiece model's file, and its ordinary pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 9), model_writer=model, vocab_size=60,
        hard_vocab_limit=False, minloglevel=2, num_threads=1,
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
    source = loaded.tokenize(texts, **ours)
    encoded = [
        ids[:length].tolist() for ids, length in zip(source.ids, source.lengths, strict=True)
    ]
    inputs = [tokenizer(lead + text, return_tensors="pt") for text in texts]
    assert encoded == [row.input_ids[0].tolist() for row in inputs]
    for beams in (1, 3):
        expected = [model.generate(**row, num_beams=beams, **theirs)[0, 1:] for row in inputs]
        results = loaded.generate(texts, num_beams=beams, block_size=3, **ours)
        assert [result.ids for result in results] == [row.tolist() for row in expected]
        decoded = [tokenizer.decode(row, skip_special_tokens=True) for row in expected]
        # The published M2M100 calls its languages special, and one that is made anew does not.
        decoded = [re.sub(r"__\w+?__", "", text) for text in decoded]
        for result, text in zip(results, decoded, strict=True):
            if tokenizer.unk_token_id not in result.ids:  # which transformers drops, and we do not
                assert result.text.split() == text.split()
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
    with pytest.raises(SpecDecError, match="give `target_lang`"):
        loaded.generate("a")


@pytest.mark.parametrize(
    ("kind", "source", "target"), [("Nllb", "deu_Latn", "fra_Latn"), ("M2M100", "de", "fr")]
)
def test_transformers_takes_the_languages_of_fine_tuning(tmp_path, kind, source, target):
    import transformers

    tokenizer = m2m100(tmp_path) if kind == "M2M100" else of_json(kind, tmp_path)
    saved(tmp_path, "m2m_100", tokenizer, **SHAPE)
    tuned, ours = tmp_path / "tuned/model", {"source_lang": source, "target_lang": target}
    ours |= {"input": ENGLISH, "target": FRENCH, "truncate": True, "steps": 1}
    train(kind="verifier", model=tmp_path / "model", output=tuned, **ours)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tuned)
    assert (tokenizer.src_lang, tokenizer.tgt_lang) == (source, target)
    assert target in tokenizer.convert_ids_to_tokens(model.generation_config.forced_bos_token_id)
    assert_same(tuned.parent, model, tokenizer, {})


def test_mt5(tmp_path):
    tokenizer = of_json("T5", tmp_path, extra_ids=0)
    shape = {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_heads": 3, "num_layers": 2}
    model = saved(tmp_path, "mt5", tokenizer, **shape, num_decoder_layers=2)
    assert_same(tmp_path, model, tokenizer, {})


@pytest.mark.parametrize("form", ["zip", "older", "shards", "float16"])
def test_torchs_own_files(tmp_path, form):
    import torch

    tokenizer, folder = marian(tmp_path), tmp_path / "model"
    model = saved(tmp_path, "marian", tokenizer, **SHAPE)
    (folder / "model.safetensors").unlink()
    tensors = (model.half() if form == "float16" else model).state_dict()
    files = dict.fromkeys(tensors, "pytorch_model.bin")
    if form == "shards":
        files = {name: f"pytorch_model-{n % 3}-of-3.bin" for n, name in enumerate(tensors)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        part = {name: tensors[name] for name in tensors if files[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=form != "older")
    assert_same(tmp_path, model.float(), tokenizer, {})


@pytest.mark.parametrize(
    "settings",
    [
        {"r": 2, "lora_alpha": 5},
        {"use_rslora": True, "target_modules": "all-linear", "bias": "all"},
        {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 20}},
        {"modules_to_save": ["fc1"]},
    ],
    ids=str,
)
def test_an_adapter_is_merged_as_peft_merges_it(tmp_path, settings):
    import peft
    import torch

    tokenizer = marian(tmp_path)
    base = saved(tmp_path, "marian", tokenizer, **SHAPE)
    base.name_or_path = str((tmp_path / "model").rename(tmp_path / "base"))
    config = peft.LoraConfig(**{"target_modules": ["q_proj", "v_proj"]} | settings)
    model = peft.get_peft_model(base, config)
    for tensor in filter(lambda tensor: tensor.requires_grad, model.parameters()):
        tensor.data += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(tmp_path / "model")
    assert_same(tmp_path, model.merge_and_unload().eval(), tokenizer, {})


def opus_mt(folder):
    """As in the published models, `<pad>` is the last token and starts the output."""
    import transformers

    source, pieces = learned(folder, "s", ENGLISH + FRENCH)
    vocab = numbered(folder, "v", ["</s>", "<unk>", *pieces, "<pad>"])
    tokenizer = transformers.MarianTokenizer(source, source, vocab)
    start = tokenizer.pad_token_id
    model = saved(folder, "marian", tokenizer, **SHAPE | EVEN, decoder_start_token_id=start)
    model.get_input_embeddings().weight[start] = 0
    model.save_pretrained(folder / "model")
    return []


def mbart_cc25(folder):
    shape = SHAPE | EVEN | {"normalize_before": True, "tokenizer_class": "MBartTokenizer"}
    saved(folder, "mbart", of_json("MBart", folder), **shape)
    return ["--target-lang", "ro_RO"]


@pytest.mark.parametrize("make", [opus_mt, mbart_cc25])
def test_the_peers_run_it(cli, tmp_path, make):
    (tmp_path / "source").write_text("\n".join(ENGLISH))
    flags = [*make(tmp_path), "--input", tmp_path / "source", "--json", tmp_path / "report"]
    status, _, err = cli("bench", "--model", tmp_path / "model", *flags, "--repeats", 1, "--peers")
    assert status == 0, err
    systems = json.loads((tmp_path / "report").read_text())["systems"]
    assert systems["transformers"]["identical"] == 1
    assert systems["ctranslate2"]["tokens"] >= len(ENGLISH)


def test_copy_drafts_the_outputs_ids_where_there_are_two_vocabularies(tmp_path):
    tokenizer = marian(tmp_path, separate=True)
    sizes = {"decoder_vocab_size": len(tokenizer.target_encoder)}
    saved(tmp_path, "marian", tokenizer, **SHAPE, **sizes, share_encoder_decoder_embeddings=False)
    verifier = SpecDec.from_pretrained(tmp_path / "model").verifier
    source = pad_sources([list(tokenizer.encoder.values())[:32]], 1)
    expected = [tokenizer.target_encoder.get(piece, -1) for piece in tokenizer.encoder][:32]
    assert source_as_drafts(verifier, source)[0].tolist()[: len(expected)] == expected


def test_the_plain_tests_record_of_marians_output_is_transformers(tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.write_marian(tmp_path))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    for source, expected in tiny.MARIAN_OUTPUTS.items():
        (ids,) = model.generate(**tokenizer(source, return_tensors="pt"))
        assert tokenizer.decode(ids, skip_special_tokens=True) == expected
