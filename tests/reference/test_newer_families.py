"""Pegasus, umT5, T5Gemma and T5Gemma 2, from text to text, against transformers.

The models are small and random, and transformers saves them. Some files are then rewritten as the
published checkpoints have them.
"""

import io
import json

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import tokenizers
from test_families import ENGLISH, FRENCH, SHAPE, TEXTS, saved

from specdec_jax import SpecDec, train

pytestmark = pytest.mark.reference

ODD = ["  the house\nruns \t home ", "ﬁne <mask_1> 漢字 <n> <extra_id_0>dog"]
GEMMA = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3, "head_dim": 8}
GEMMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "query_pre_attn_scalar": 3}
GEMMA |= {"sliding_window": 4}


def write_sentencepiece(folder, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((ENGLISH + FRENCH) * 9), model_writer=model, hard_vocab_limit=False,
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1, minloglevel=2, num_threads=1, **settings,
    )  # fmt: skip
    (folder / "spiece.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def assert_same(folder, texts=TEXTS + ODD, **loading):
    """Loads the folder in both libraries, and decodes greedily, by chains, trees and beams."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # transformers' default attention leaves out Gemma's soft cap.
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager")
    ours = SpecDec.from_pretrained(folder, **loading)
    inputs = [tokenizer(text, return_tensors="pt") for text in texts]
    assert [ours.tokenizer.encode(text) for text in texts] == [
        row.input_ids[0].tolist() for row in inputs
    ]
    greedy = [theirs.generate(**row, num_beams=1)[:, 1:] for row in inputs]
    for options in ({"block_size": 0}, {"tree_size": 7}):
        results = ours.generate(texts, logprobs=True, **options)
        assert [result.ids for result in results] == [row[0].tolist() for row in greedy]
    assert len({result.score for result in results}) > 1
    for result, row, ids in zip(results, inputs, greedy, strict=True):
        logits = theirs(**row, labels=ids).logits.detach().log_softmax(-1)
        expected = logits.gather(2, ids[..., None]).ravel()
        np.testing.assert_allclose(result.logprobs, expected, atol=2e-4)
        if tokenizer.unk_token_id not in result.ids and "\ufffd" not in result.text:
            assert result.text == tokenizer.decode(ids[0], skip_special_tokens=True)
    beams = [theirs.generate(**row, num_beams=3)[0, 1:].tolist() for row in inputs]
    assert [result.ids for result in ours.generate(texts, num_beams=3)] == beams


def test_pegasus(tmp_path):
    import transformers

    write_sentencepiece(tmp_path, vocab_size=60, user_defined_symbols=["<n>"])
    tokenizer = transformers.PegasusTokenizer.from_pretrained(tmp_path)
    saved(tmp_path, "pegasus", tokenizer, **SHAPE, decoder_start_token_id=0)
    folder = tmp_path / "model"
    assert_same(folder)

    # google/pegasus-cnn_dailymail has only the SentencePiece model, and names no class.
    expected = [tokenizer(text).input_ids for text in TEXTS[:3]]
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text("{}")
    (tmp_path / "spiece.model").rename(folder / "spiece.model")
    ours = SpecDec.from_pretrained(folder).tokenizer
    assert [ours.encode(text) for text in TEXTS[:3]] == expected
    assert ours.decode([2, 3, 50, *expected[0]]) == TEXTS[0]


@pytest.mark.parametrize("tied", [False, True])
def test_umt5(tmp_path, tied):
    import transformers

    model = write_sentencepiece(tmp_path, vocab_size=330, byte_fallback=True)
    vocab = [(model.id_to_piece(n), model.get_score(n)) for n in range(len(model))]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(vocab, 2, byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace()]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", None, [("</s>", 1)]
    )
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, **special)
    sizes = {"d_model": 24, "d_kv": 8, "num_heads": 2, "d_ff": 40, "num_layers": 3}
    saved(tmp_path, "umt5", tokenizer, **sizes, num_decoder_layers=2, decoder_start_token_id=0)
    folder = tmp_path / "model"
    edit(folder / "tokenizer_config.json", lambda c: c.update(tokenizer_class="T5Tokenizer"))
    if not tied:  # The published checkpoints have an output head, and do not scale its input.
        edit(folder / "config.json", lambda c: c.update(tie_word_embeddings=False))
        edit(folder / "config.json", lambda c: c.pop("scale_decoder_outputs", None))
        weights = safetensors.numpy.load_file(folder / "model.safetensors")
        head = np.random.default_rng(0).standard_normal((len(vocab), 24), np.float32)
        weights["lm_head.weight"] = head
        safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert_same(folder)


def gemma_tokenizer(**settings):
    import transformers

    letters = sorted({*"".join(ENGLISH + FRENCH).replace(" ", "▁")})
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("o", "u"), ("▁", "r"), ("▁", "▁")]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{n:02X}>" for n in range(256))]
    pieces += [*letters, *map("".join, merges)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.GemmaTokenizer(vocab=vocab, merges=merges, **settings)


def write_gemma(tmp_path, family, tokenizer, encoder, decoder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, encoder=encoder, decoder=decoder, vocab_size=len(tokenizer)
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).requires_grad_(False)
    for tensor in model.parameters():
        tensor += 0.3 * torch.randn_like(tensor)
    model.generation_config.update(max_length=14, no_repeat_ngram_size=2, suppress_tokens=[0])
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("encoder_width", "kernels"), [(24, "xla"), (32, None)])
def test_t5gemma(tmp_path, encoder_width, kernels):
    tokenizer = gemma_tokenizer(add_bos_token=kernels is None)
    stack = GEMMA | {"vocab_size": len(tokenizer), "attn_logit_softcapping": 2.0}
    encoder = stack | {"hidden_size": encoder_width}
    write_gemma(tmp_path, "t5gemma", tokenizer, encoder, stack | {"final_logit_softcapping": 9.0})

    def as_published(config):
        for side in ("encoder", "decoder"):
            del config[side]["rope_parameters"], config[side]["layer_types"]
            config[side]["rope_theta"] = 50.0

    if kernels is None:
        edit(tmp_path / "config.json", as_published)
    assert_same(tmp_path, kernels=kernels)
    model = SpecDec.from_pretrained(tmp_path, kernels=kernels)
    (scored,) = model.score("a dog", "the house")
    assert scored.ids == [*tokenizer("the house", add_special_tokens=False).input_ids, 1]


def test_t5gemma_2(tmp_path):
    tokenizer = gemma_tokenizer(add_bos_token=True)
    rotary = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 90.0}}
    rotary["sliding_attention"] = {"rope_type": "default", "rope_theta": 20.0}
    types = ["sliding_attention", "full_attention", "sliding_attention"]
    stack = GEMMA | {"vocab_size": len(tokenizer), "rope_parameters": rotary, "layer_types": types}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 4}
    vision |= {"num_attention_heads": 1, "patch_size": 2}
    encoder = {"text_config": stack, "vision_config": vision, "mm_tokens_per_image": 4}
    encoder["eoi_token_index"] = tokenizer.convert_tokens_to_ids("o")
    assert_same(write_gemma(tmp_path, "t5gemma2", tokenizer, encoder, stack))


def test_transformers_loads_a_fine_tuned_t5gemma(tmp_path):
    tokenizer = gemma_tokenizer()
    stack = GEMMA | {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
    base = write_gemma(tmp_path / "base", "t5gemma", tokenizer, stack, stack)
    texts = [f"{'a dog ' * (n % 2)}{n}" for n in range(40)]
    settings = {"steps": 10, "learning_rate": 0.01, "batch_size": 8}
    tuned = train(
        kind="verifier", model=base, input=texts, target=texts, output=tmp_path / "out", **settings
    )
    before, after = (SpecDec.from_pretrained(each).score("3", "3")[0] for each in (base, tuned))
    assert after.score > before.score
    assert_same(tuned, TEXTS[:3])
