"""Writes a checkpoint with random weights: random_t5.py FOLDER [SHAPE].

SHAPE is a named shape of T5, or a folder with such a config.json. By default it is t5-small.

This lets `specdec tune` time real steps on a machine that cannot download a model. The times are
costs. The tokens per step, and so the expected speed-ups, mean nothing.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from specdec_jax.checkpoints.shapes import ConfigOnly

BUCKETS = 32
SPECIAL_TOKENS = ["<pad>", "</s>", "<unk>"]


def weight_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width, mlp_dim, heads = config["d_model"], config["d_ff"], config["num_heads"]
    inner = heads * config["d_kv"]
    matrices = {"q": (inner, width), "k": (inner, width), "v": (inner, width), "o": (width, inner)}
    shapes: dict[str, tuple[int, ...]] = {"shared.weight": (config["vocab_size"], width)}
    for stack, attentions in {"encoder": ["Self"], "decoder": ["Self", "EncDec"]}.items():
        shapes[f"{stack}.final_layer_norm.weight"] = (width,)
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        shapes[bias] = (BUCKETS, heads)
        for layer in range(config["num_layers"]):
            block, mlp = f"{stack}.block.{layer}.layer", len(attentions)
            for index, kind in enumerate(attentions):
                for matrix, shape in matrices.items():
                    shapes[f"{block}.{index}.{kind}Attention.{matrix}.weight"] = shape
            for index in range(mlp + 1):
                shapes[f"{block}.{index}.layer_norm.weight"] = (width,)
            shapes[f"{block}.{mlp}.DenseReluDense.wi.weight"] = (mlp_dim, width)
            shapes[f"{block}.{mlp}.DenseReluDense.wo.weight"] = (width, mlp_dim)
    return shapes


def write_checkpoint(folder: Path, name: str = "t5-small") -> None:
    config = ConfigOnly(name).config
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    weights = {
        key: random.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        for key, shape in weight_shapes(config).items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))

    # Every real word is the unknown token, which gives a source of the right length.
    numbers = range(len(SPECIAL_TOKENS), config["vocab_size"])
    pieces = SPECIAL_TOKENS + [f"w{number}" for number in numbers]
    tokenizer = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), *sys.argv[2:])
