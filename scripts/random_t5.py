"""Writes a checkpoint of t5-small's shape with random weights: random_t5.py FOLDER.

It lets `specdec tune` time real steps on a machine that cannot download a model. The times are
costs. The tokens per step, and so the expected speed-ups, mean nothing.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VOCAB, WIDTH, MLP, HEADS, LAYERS, BUCKETS = 32128, 512, 2048, 8, 6, 32
SPECIAL_TOKENS = ["<pad>", "</s>", "<unk>"]


def weight_shapes() -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"shared.weight": (VOCAB, WIDTH)}
    for stack, attentions in {"encoder": ["Self"], "decoder": ["Self", "EncDec"]}.items():
        shapes[f"{stack}.final_layer_norm.weight"] = (WIDTH,)
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        shapes[bias] = (BUCKETS, HEADS)
        for layer in range(LAYERS):
            block, mlp = f"{stack}.block.{layer}.layer", len(attentions)
            for index, kind in enumerate(attentions):
                for matrix in "qkvo":
                    shapes[f"{block}.{index}.{kind}Attention.{matrix}.weight"] = (WIDTH, WIDTH)
            for index in range(mlp + 1):
                shapes[f"{block}.{index}.layer_norm.weight"] = (WIDTH,)
            shapes[f"{block}.{mlp}.DenseReluDense.wi.weight"] = (MLP, WIDTH)
            shapes[f"{block}.{mlp}.DenseReluDense.wo.weight"] = (WIDTH, MLP)
    return shapes


def write_checkpoint(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    weights = {
        name: random.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        for name, shape in weight_shapes().items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    config = {"model_type": "t5", "vocab_size": VOCAB, "num_layers": LAYERS, "num_heads": HEADS}
    config |= {"d_model": WIDTH, "d_kv": WIDTH // HEADS, "d_ff": MLP}
    config |= {"decoder_start_token_id": 0, "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config))

    # Every real word is the unknown token, which gives a source of the right length.
    pieces = SPECIAL_TOKENS + [f"w{number}" for number in range(len(SPECIAL_TOKENS), VOCAB)]
    tokenizer = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]))
