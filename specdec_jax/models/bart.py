"""Imports BART."""

import numpy as np

from specdec_jax.models.builder import Fetch, Fill, Shape
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.models.config import LayerConfig, LearnedPositions, ModelConfig, StackConfig

_POSITION_OFFSET = 2  # rows of the position table that BART never uses
_SUBLAYERS = {
    "attention": "self_attn",
    "attention_norm": "self_attn_layer_norm",
    "cross": "encoder_attn",
    "cross_norm": "encoder_attn_layer_norm",
    "mlp_norm": "final_layer_norm",
}


def convert(checkpoint: Checkpoint) -> tuple[ModelConfig, Fetch]:
    hf = checkpoint.config
    width = hf["d_model"]

    def stack_config(stack: str) -> StackConfig:
        heads = hf[f"{stack}_attention_heads"]
        layer = LayerConfig(
            width=width,
            heads=heads,
            head_dim=width // heads,
            mlp_dim=hf[f"{stack}_ffn_dim"],
            activation=hf.get("activation_function", "gelu"),
            biases=True,
            norm_first=False,
            rms_norm=False,
            epsilon=1e-5,
        )
        return StackConfig(hf[f"{stack}_layers"], layer)

    encoder, decoder = stack_config("encoder"), stack_config("decoder")
    root = "model." if any(name.startswith("model.") for name in checkpoint.tensor_files) else ""
    target, source = f"{root}decoder.embed_tokens.weight", f"{root}encoder.embed_tokens.weight"
    shared = checkpoint.first(target, f"{root}shared.weight", source, "lm_head.weight")
    tables = {
        "embedding.weight": shared,
        "source_embedding.weight": checkpoint.first(source, shared),
        "head.weight": checkpoint.first("lm_head.weight", shared),
    }
    config = ModelConfig(
        vocab_size=hf["vocab_size"],
        encoder=encoder,
        decoder=decoder,
        positions=LearnedPositions(hf["max_position_embeddings"]),
        tied_head=not checkpoint.differ(tables["head.weight"], shared),
        tied_embeddings=not checkpoint.differ(tables["source_embedding.weight"], shared),
        head_bias="final_logits_bias" in checkpoint.tensor_files,
        embedding_scale=width**0.5 if hf.get("scale_embedding") else 1.0,
    )

    def in_layer(base: str, path: list[str], heads: int) -> np.ndarray:
        match path:
            case [norm, kind]:
                return checkpoint.tensor(f"{base}.{_SUBLAYERS[norm]}.{kind}")
            case ["mlp", part, kind]:
                return checkpoint.tensor(f"{base}.{'fc1' if part == 'up' else 'fc2'}.{kind}")
        sublayer, part, kind = path
        base = f"{base}.{_SUBLAYERS[sublayer]}"
        if part == "out":
            return checkpoint.tensor(f"{base}.out_proj.{kind}")
        return checkpoint.by_head([f"{base}.{letter}_proj.{kind}" for letter in part], heads)

    def fetch(name: str, shape: Shape, fill: Fill) -> np.ndarray:
        match name.split("."):
            case [stack, "layers", index, *path]:
                heads = hf[f"{stack}_attention_heads"]
                return in_layer(f"{root}{stack}.layers.{index}", path, heads)
            case [stack, "norm", kind]:
                return checkpoint.tensor(f"{root}{stack}.layernorm_embedding.{kind}")
            case [stack, "positions"]:
                table = checkpoint.tensor(f"{root}{stack}.embed_positions.weight")
                return table[_POSITION_OFFSET:]
            case ["head_bias"]:
                return checkpoint.tensor("final_logits_bias")[0]
        return checkpoint.tensor(tables[name])

    return config, fetch
