"""Small random models: as objects, and as a checkpoint folder that needs no download."""

import dataclasses
import json
import zlib

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from specdec_jax.data.tokenizer import Tokenizer as OurTokenizer
from specdec_jax.kernels import choose_kernels
from specdec_jax.models.builder import Builder, random_weights
from specdec_jax.models.config import (
    LayerConfig,
    ModelConfig,
    PositionTable,
    RelativePositions,
    StackConfig,
)
from specdec_jax.models.transformer import EncoderDecoder

END = 1
VOCAB = 23
POSITIONS = 40
WORDS = [f"w{index}" for index in range(3, VOCAB)]
ATTACHED = ["--width", "32", "--heads", "2", "--mlp-dim", "64", "--block-size", "4"]
ATTACHED += ["--learning-rate", "0.01", "--batch-tokens", "512", "--evaluations", "3"]
ATTACHED += ["--max-new-tokens", "16"]  # one length bucket, since each takes long to compile


def model(family, kernels=None, dtype="float32"):
    if family == "t5":
        layer = LayerConfig(24, 3, 8, 40, "gelu_new", gated=True, scale_queries=False)
        positions = RelativePositions(8, 12)
    else:
        layer = LayerConfig(24, 2, 12, 40, "gelu", biases=True, norm_first=False, rms_norm=False)
        positions = PositionTable(POSITIONS)
    stack = StackConfig(2, layer)
    config = ModelConfig(VOCAB, stack, stack, positions, tied_head=False, embedding_scale=4.0)
    config = dataclasses.replace(config, embedding_norm=family == "bart")
    return EncoderDecoder(Builder(random_weights(1), kernels or choose_kernels(), dtype), config)


def sentences(count, seed=0, longest=12):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(2, longest))) for _ in range(count)]


def write_t5(folder, seed=0, config=None, generation=None, heads=2):
    """The weights depend on the seed alone, in every NumPy version: stored drafters rely on it."""
    folder.mkdir(exist_ok=True)
    width, mlp = 16, 24
    shapes = {"shared.weight": (VOCAB, width), "lm_head.weight": (VOCAB, width)}
    for stack, kinds in {"encoder": ["Self"], "decoder": ["Self", "EncDec"]}.items():
        shapes[f"{stack}.final_layer_norm.weight"] = (width,)
        base = f"{stack}.block.0.layer"
        shapes[f"{base}.0.SelfAttention.relative_attention_bias.weight"] = (32, heads)
        for index, kind in enumerate(kinds):
            shapes |= {f"{base}.{index}.{kind}Attention.{x}.weight": (width, width) for x in "qkvo"}
        shapes |= {f"{base}.{i}.layer_norm.weight": (width,) for i in range(len(kinds) + 1)}
        shapes[f"{base}.{len(kinds)}.DenseReluDense.wi.weight"] = (mlp, width)
        shapes[f"{base}.{len(kinds)}.DenseReluDense.wo.weight"] = (width, mlp)

    def fill(name, shape):
        random = np.random.RandomState(zlib.crc32(f"{seed} {name}".encode()))
        scale = 1 if name == "shared.weight" else shape[-1] ** -0.5
        return (random.randn(*shape) * scale + (len(shape) == 1)).astype(np.float32)

    weights = {name: fill(name, shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")

    sizes = {"d_model": width, "d_kv": width // heads, "d_ff": mlp, "num_heads": heads}
    stored = {"model_type": "t5", "vocab_size": VOCAB, "num_layers": 1, **sizes}
    stored |= {"tie_word_embeddings": False, **(config or {})}
    (folder / "config.json").write_text(json.dumps(stored))
    rules = {"decoder_start_token_id": 0, "eos_token_id": END, "max_length": 21}
    (folder / "generation_config.json").write_text(json.dumps(rules | (generation or {})))

    pieces = ["<pad>", "</s>", "<unk>", *WORDS]
    tokenizer = Tokenizer(models.WordLevel({p: i for i, p in enumerate(pieces)}, "<unk>"))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", END)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def byte_tokenizer(folder):
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return OurTokenizer("", lambda name: None, lambda name: folder / name)
