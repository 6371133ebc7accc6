"""transformers loads what `save_pretrained` writes after training, and gives the same ids."""

import jax
import numpy as np
import pytest
from test_families import SHAPE, TEXTS, marian, of_json, saved
from test_newer_families import GEMMA, gemma_tokenizer, write_gemma, write_sentencepiece

from specdec_jax import SpecDec

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore:.*(sacremoses|at the cap)")]

T5 = {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_heads": 3, "num_layers": 2}
FAMILIES = ["t5", "mt5", "umt5", "t5gemma", "t5gemma2", "bart", "marian", "mbart", "m2m_100"]
FAMILIES += ["pegasus", "two vocabularies"]


def write(family, folder):
    import transformers

    if "gemma" in family:
        tokenizer = gemma_tokenizer()
        encoder = stack = GEMMA | {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
        if family == "t5gemma2":
            vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
            vision |= {"num_attention_heads": 1, "patch_size": 2, "image_size": 4}
            encoder = {"text_config": stack, "vision_config": vision, "mm_tokens_per_image": 4}
            encoder["eoi_token_index"] = tokenizer.convert_tokens_to_ids("o")
        write_gemma(folder / "model", family, tokenizer, encoder, stack)
    elif "t5" in family:
        saved(folder, family, of_json("T5", folder, extra_ids=0), **T5)
    elif family == "pegasus":
        write_sentencepiece(folder, vocab_size=60)
        saved(folder, family, transformers.PegasusTokenizer.from_pretrained(folder), **SHAPE)
    elif family == "two vocabularies":
        tokenizer = marian(folder, separate=True)
        sizes = {"decoder_vocab_size": len(tokenizer.target_encoder)}
        saved(folder, "marian", tokenizer, **SHAPE, **sizes, share_encoder_decoder_embeddings=False)
    else:  # A tokenizer with no languages to choose keeps the test the same for all.
        saved(folder, family, marian(folder), **SHAPE)
    return folder / "model"


def trained(model, keep="nothing"):
    random = np.random.default_rng(0)

    def changed(path, array):
        noise = 0 if keep in jax.tree_util.keystr(path) else random.normal(0, 0.1, array.shape)
        return (np.asarray(array) + noise).astype(np.float32)

    return model.replace(verifier=jax.tree.map_with_path(changed, model.verifier))


def assert_transformers_agrees(model, folder, **options):
    import transformers

    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    results = model.generate(TEXTS[:3], logprobs=True, **options)
    for text, result in zip(TEXTS[:3], results, strict=True):
        row = tokenizer(text, return_tensors="pt")
        ids = theirs.generate(**row, **options)
        assert result.ids == ids[0, 1:].tolist()
        logits = theirs(**row, decoder_input_ids=ids[:, :-1]).logits.detach().log_softmax(-1)
        expected = logits.gather(2, ids[:, 1:, None]).ravel()
        np.testing.assert_allclose(result.logprobs, expected, atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_array_has_changed(tmp_path, family):
    model = SpecDec.from_pretrained(write(family, tmp_path), "none", kernels="xla")
    keep = "positions" if family == "m2m_100" else "nothing"
    assert_transformers_agrees(trained(model, keep), tmp_path / "out")


@pytest.mark.parametrize("family", ["bart", "t5gemma2"])
def test_over_a_torch_file_in_16_bits_with_every_copy_of_the_tied_tensors(tmp_path, family):
    import torch
    import transformers

    folder = write(family, tmp_path)
    half = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.bfloat16)
    half.config.save_pretrained(folder)
    torch.save(half.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    model = SpecDec.from_pretrained(folder, "none", kernels="xla")
    assert_transformers_agrees(trained(model), folder)


def test_a_merged_adapter_from_the_cpu_kernels(tmp_path):
    import peft
    import transformers

    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(write("marian", tmp_path))
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    model = SpecDec.from_pretrained(tmp_path / "adapter", "none")
    assert_transformers_agrees(model, tmp_path / "out")


def test_t5_small_from_the_hub(tmp_path):
    model = SpecDec.from_pretrained("google-t5/t5-small", "none")
    assert_transformers_agrees(model, tmp_path, max_new_tokens=12)
