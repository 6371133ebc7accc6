"""The forms in which a model's weights come. tests/reference holds them to torch's own files."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch_files
from tiny import write_adapter

from specdec_jax import SpecDec, SpecDecError
from specdec_jax.checkpoints.checkpoint import Checkpoint
from specdec_jax.checkpoints.importers.families import family_of

TEXTS = tiny.sentences(8)
QUERY = tiny.ADAPTED


def outputs(folder):
    return [result.ids for result in SpecDec.from_pretrained(folder, "none").generate(TEXTS)]


@pytest.fixture
def weights(tmp_path):
    """Of the model in `tmp_path`, which has lost its file of them."""
    path = tiny.write_t5(tmp_path) / "model.safetensors"
    weights = safetensors.numpy.load_file(path)
    path.unlink()
    return weights


def saved(folder, weights):
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("zipped", [True, False])
def test_torchs_files_load_without_torch(t5_folder, tmp_path, weights, zipped):
    path = tmp_path / "pytorch_model.bin"
    torch_files.save(path, weights, zipped)
    assert outputs(tmp_path) == outputs(t5_folder)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(SpecDecError, match=r"pytorch_model\.bin"):
        outputs(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_that_names_any_other_callable_is_refused(tmp_path, weights, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch_files.save(tmp_path / "pytorch_model.bin", weights, zipped, extra=MakesAFolder())
    with pytest.raises(SpecDecError, match=r"is refused: it names \w+\.mkdir"):
        outputs(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_a_number_is_named(tmp_path, weights, value):
    weights[f"{QUERY}.weight"][3, 5] = value
    with pytest.raises(SpecDecError, match=f"{QUERY}.weight holds NaN or infinity"):
        outputs(saved(tmp_path, weights))


def test_a_tensor_that_is_not_used_is_named(tmp_path, weights):
    with pytest.warns(UserWarning, match="1 tensors .* are not used: my_head.weight"):
        outputs(saved(tmp_path, weights | {"my_head.weight": np.ones(3, np.float32)}))


@pytest.mark.parametrize(
    "extra",
    [
        "decoder.block.1.layer.0.SelfAttention.q.weight",
        "encoder.block.0.layer.1.DenseReluDense.wi_0.weight",
        "encoder.layernorm_embedding.weight",
    ],
)
def test_a_config_that_leaves_out_part_of_the_model_is_refused(tmp_path, weights, extra):
    with pytest.raises(SpecDecError, match=f"{extra}. If the weights are.*If the config is"):
        outputs(saved(tmp_path, weights | {extra: np.ones(3, np.float32)}))


def test_a_missing_layer_is_refused_wherever_weights_are_loaded(
    refused, t5_folder, source_file, tmp_path
):
    folder = tiny.write_t5gemma(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["decoder"]["num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    tuning = ["--kind", "verifier", "--target", source_file, "--output", tmp_path / "tuned"]
    for command in (
        ["decode", "--model", folder],
        ["decode", "--model", t5_folder, "--drafter", folder],
        ["train", "--model", folder, *tuning],
    ):
        assert "model.decoder.layers.1." in refused(*command, "--input", source_file)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("UMT5ForConditionalGeneration", "umt5"),
        ("MT5Model", "mt5"),
        ("T5WithLMHeadModel", "t5"),
        ("MarianMTModel", "marian"),
        ("M2M100ForConditionalGeneration", "m2m_100"),
        ("T5Gemma2ForConditionalGeneration", "t5gemma2"),
    ],
)
def test_a_config_with_no_model_type_is_of_the_family_of_its_class(tmp_path, name, family):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [name]}))
    assert family_of(Checkpoint(str(tmp_path))) == family


def test_such_a_config_loads_or_its_class_is_named(t5_folder, tmp_path):
    config = {"model_type": None, "feed_forward_proj": "relu"}
    tiny.write_t5(tmp_path, config=config | {"architectures": ["UMT5ForConditionalGeneration"]})
    assert outputs(tmp_path) == outputs(t5_folder)  # With one layer, umT5 is T5.
    tiny.write_t5(tmp_path, config=config | {"architectures": ["BertModel"]})
    with pytest.raises(SpecDecError, match="family 'BertModel'"):
        outputs(tmp_path)


def test_the_encoders_own_table_is_used(t5_folder, tmp_path, weights):
    order = [0, 1, 2, *range(tiny.VOCAB - 1, 2, -1)]
    saved(tmp_path, weights | {"encoder.embed_tokens.weight": weights["shared.weight"][order]})
    mirrored = [" ".join(f"w{order[int(word[1:])]}" for word in text.split()) for text in TEXTS]
    results = SpecDec.from_pretrained(tmp_path, "none").generate(mirrored)
    assert [result.ids for result in results] == outputs(t5_folder)


def test_an_adapter_is_merged(t5_folder, tmp_path, weights):
    weights[f"{QUERY}.weight"] += write_adapter(tmp_path / "adapter", t5_folder)
    assert outputs(tmp_path / "adapter") == outputs(saved(tmp_path, weights)) != outputs(t5_folder)


def test_an_adapter_beside_full_weights_is_refused_until_a_reading_is_chosen(
    t5_folder, tmp_path, weights
):
    folder = tiny.write_t5(tmp_path / "both")
    write_adapter(folder, "elsewhere")
    with pytest.raises(SpecDecError, match=r"move adapter_config\.json.*set base_model_name.*both"):
        outputs(folder)
    weights[f"{QUERY}.weight"] += write_adapter(folder, folder)
    assert outputs(folder) == outputs(saved(tmp_path, weights))
    (folder / "adapter_config.json").unlink()
    assert outputs(folder) == outputs(t5_folder)


def test_an_adapted_models_data_is_not_its_bases(refused, t5_folder, trained, tmp_path):
    write_adapter(tmp_path, t5_folder)
    flags = ["--distilled", trained / "distilled", "--output", tmp_path / "run"]
    assert "was distilled from" in refused("train", "--model", tmp_path, *flags)


@pytest.mark.parametrize(
    "settings", [{"peft_type": "IA3"}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str
)
def test_another_kind_of_adapter_is_refused_by_name(t5_folder, tmp_path, settings):
    write_adapter(tmp_path, t5_folder, **settings)
    with pytest.raises(SpecDecError, match="{}={!r}".format(*settings.popitem())):
        outputs(tmp_path)


def test_a_model_saved_without_its_tokenizer_is_told_to_take_its_bases(tmp_path):
    (tiny.write_t5(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(SpecDecError, match=r"saved without its tokenizer.*\(BASE_MODEL\)"):
        outputs(tmp_path)


def test_a_model_with_only_berts_vocabulary_is_told_how_to_convert_it(tmp_path):
    (tiny.write_t5(tmp_path) / "tokenizer.json").rename(tmp_path / "vocab.txt")
    with pytest.raises(SpecDecError, match=r"vocab\.txt.*BertTokenizerFast.*save_pretrained"):
        outputs(tmp_path)


def test_a_trainers_folder_is_told_its_latest_checkpoint(tmp_path):
    for name in ("checkpoint-2", "checkpoint-10", "checkpoint-best"):
        (tmp_path / name).mkdir()
    with pytest.raises(SpecDecError, match=r"Trainer's checkpoints.*checkpoint-10$"):
        outputs(tmp_path)


def test_is_gated_act_decides_whether_the_mlp_has_a_gate(tmp_path, weights):
    for name in [name for name in weights if name.endswith(".wi.weight")]:
        value = weights.pop(name)
        weights |= {name.replace(".wi.", ".wi_0."): value, name.replace(".wi.", ".wi_1."): -value}
    flan = {"feed_forward_proj": "gelu", "is_gated_act": True, "dense_act_fn": "gelu_new"}
    usual = tiny.write_t5(tmp_path / "usual", config={"feed_forward_proj": "gated-gelu"})
    tiny.write_t5(tmp_path, config=flan)
    assert outputs(saved(tmp_path, weights)) == outputs(saved(usual, weights))


def test_a_quantized_checkpoint_is_refused(tmp_path):
    tiny.write_t5(tmp_path, config={"quantization_config": {"load_in_8bit": True}})
    with pytest.raises(SpecDecError, match="quantized checkpoints are not supported"):
        outputs(tmp_path)


def test_a_marian_checkpoint_gives_transformers_text(tmp_path):
    model = SpecDec.from_pretrained(tiny.write_marian(tmp_path))
    results = model.generate(list(tiny.MARIAN_OUTPUTS))
    assert [result.text for result in results] == list(tiny.MARIAN_OUTPUTS.values())
