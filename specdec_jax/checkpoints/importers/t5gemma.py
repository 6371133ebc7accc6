"""Imports T5Gemma, and the text model of T5Gemma 2."""

import dataclasses
import functools
from typing import Any

import numpy as np

from specdec_jax.checkpoints.checkpoint import Checkpoint
from specdec_jax.checkpoints.importers.family import Family
from specdec_jax.errors import require
from specdec_jax.models.builder import Fetch, Fill, Shape
from specdec_jax.models.config import (
    GroupedQueries,
    LayerConfig,
    ModelConfig,
    Pattern,
    RotaryPositions,
    StackConfig,
)
from specdec_jax.text.tokenizer_files import TokenizerKind

# transformers leaves a setting out of a saved config if it has its default value.
_DEFAULTS: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_DEFAULTS_BY_VERSION: dict[int, dict[str, Any]] = {
    1: {
        "vocab_size": 256_000,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "sliding_window_pattern": 2,
        "rope_theta": 1e4,
    },
    2: {
        "vocab_size": 262_208,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
}
_SUBLAYERS = {"attention": "self_attn", "cross": "cross_attn", "mlp": "feedforward"}
_HEAD = "lm_head.out_proj.weight"


def convert(version: int, checkpoint: Checkpoint) -> tuple[ModelConfig, Fetch]:
    """Returns a checkpoint's config, and a function that fetches each weight by our name."""
    hf, defaults = checkpoint.config, _DEFAULTS | _DEFAULTS_BY_VERSION[version]
    encoder = defaults | hf["encoder"].get("text_config", hf["encoder"])
    decoder = defaults | hf["decoder"]
    root = "model." if any(name.startswith("model.") for name in checkpoint.tensors) else ""
    roots = {"encoder": f"{root}encoder", "decoder": f"{root}decoder"}
    if f"{root}encoder.text_model.norm.weight" in checkpoint.tensors:
        roots["encoder"] += ".text_model"
    checkpoint.leave_unread(f"{root}encoder.vision_tower.", f"{root}encoder.multi_modal_projector.")

    source_table = f"{roots['encoder']}.embed_tokens.weight"
    table = f"{roots['decoder']}.embed_tokens.weight"
    # Tied tables are stored under any one of their names. Version 1 does not tie the encoder's.
    table = checkpoint.first(table, _HEAD if version == 1 else source_table)
    tables = {"source_embedding": source_table, "embedding": table}
    tables["head"] = checkpoint.first(_HEAD, table)
    image_end = f"{roots['encoder']}.embed_tokens.eoi_embedding"
    checkpoint.tie(f"{roots['decoder']}.embed_tokens.eoi_embedding", image_end)
    config = ModelConfig(
        vocab_size=decoder["vocab_size"],
        encoder=_stack(checkpoint.name, encoder, version),
        decoder=_stack(checkpoint.name, decoder, version, encoder["hidden_size"]),
        positions=RotaryPositions(),
        tied_head=not checkpoint.differ(tables["head"], table),
        tied_embeddings=version == 2 and not checkpoint.differ(source_table, table),
        logit_cap=decoder["final_logit_softcapping"],
        embedding_scale=decoder["hidden_size"] ** 0.5 if version == 2 else 1.0,
        dropout_rate=hf.get("dropout_rate", 0.0),
        image_end_token=hf["encoder"].get("eoi_token_index", 256_000) if version == 2 else None,
    )

    def in_layer(base: str, path: list[str]) -> str:
        match path:
            case ["norms", name, _]:
                place, sublayer = name.split("_")
                order = "pre" if place == "before" else "post"
                return f"{base}.{order}_{_SUBLAYERS[sublayer]}_layernorm.weight"
            case ["mlp", part, kind]:
                return f"{base}.mlp.{part}_proj.{kind}"
        sublayer, part, kind = path
        module = part if part.endswith("_norm") else f"{part[0]}_proj"
        return f"{base}.{_SUBLAYERS[sublayer]}.{module}.{kind}"

    def fetch(name: str, shape: Shape, fill: Fill) -> np.ndarray:
        match name.split("."):
            case [stack, "layers", index, *path]:
                return checkpoint.tensor(in_layer(f"{roots[stack]}.layers.{index}", path))
            case [stack, "norm", _]:
                return checkpoint.tensor(f"{roots[stack]}.norm.weight")
            case ["image_end"]:
                return checkpoint.tensor(image_end)
        return checkpoint.tensor(tables[name.removesuffix(".weight")])

    return config, fetch


def _stack(
    model: str, hf: dict[str, Any], version: int, source_width: int | None = None
) -> StackConfig:
    """Returns the encoder's config or, given the width of the encoder's output, the decoder's."""
    is_decoder = source_width is not None
    require(
        not hf.get("use_bidirectional_attention"),
        f"{model} sets use_bidirectional_attention, which is not supported",
    )
    heads, kv_heads = hf["num_attention_heads"], hf["num_key_value_heads"]
    require(
        heads % kv_heads == 0,
        f"{model} has {heads} attention heads, which {kv_heads} key and value heads do not divide",
    )
    grouped = GroupedQueries(
        kv_heads=kv_heads,
        query_scale=hf["query_pre_attn_scalar"] ** -0.5,
        score_cap=hf["attn_logit_softcapping"] if version == 1 else None,
        biases=hf["attention_bias"],
        head_norms=version == 2,
        source_width=source_width,
        merged=is_decoder and version == 2,
    )
    layer = LayerConfig(
        width=hf["hidden_size"],
        heads=heads,
        head_dim=hf["head_dim"],
        mlp_dim=hf["intermediate_size"],
        activation=hf["hidden_activation"],
        gated=True,
        epsilon=hf["rms_norm_eps"],
        grouped=grouped,
        output_norms=True,
        zero_centered_norms=True,
    )
    depth, period = hf["num_hidden_layers"], hf["sliding_window_pattern"]
    usual = ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(depth)]
    patterns = []
    for layer_type in (hf.get("layer_types") or usual)[:depth]:
        pattern = _rotary(model, hf, layer_type, version)
        if layer_type == "sliding_attention":
            window = _window(hf["sliding_window"], version, is_decoder)
            pattern = dataclasses.replace(pattern, window=window)
        patterns.append(pattern)
    require(len(patterns) == depth, f"{model} has {depth} layers, and fewer layer_types")
    # Version 1 scales a stack's input, and version 2 the rows of its embedding table.
    return StackConfig(depth, layer, tuple(patterns), layer.width**0.5 if version == 1 else 1.0)


def _window(size: int, version: int, is_decoder: bool) -> tuple[int, int]:
    """Returns how many positions a query sees before itself, and after."""
    if is_decoder:
        return size - 1, 0
    return (size, size) if version == 1 else ((size - 1) // 2, size // 2)


def _rotary(model: str, hf: dict[str, Any], layer_type: str, version: int) -> Pattern:
    """Reads `rope_parameters`, or the separate settings that transformers 4 wrote in its place."""
    if version == 2 and layer_type == "sliding_attention":
        settings = {"rope_theta": hf["rope_local_base_freq"]}
    else:
        settings = {"rope_theta": hf["rope_theta"], **(hf.get("rope_scaling") or {})}
    parameters = hf.get("rope_parameters") or {}
    settings |= parameters if version == 1 else parameters.get(layer_type) or {}
    scaling = settings.get("rope_type", settings.get("type", "default"))
    require(
        scaling in ("default", "linear"),
        f"{model} scales its rotary positions by {scaling!r}, and only linear is supported",
    )
    return Pattern(settings["rope_theta"], settings["factor"] if scaling == "linear" else 1.0)


# The decoder starts from <bos>, so it writes none, even if sources begin with one.
_GEMMA = TokenizerKind(
    "Gemma", special=("<pad>", "<eos>", "<bos>", "<unk>", "<mask>"), opens_outputs=False
)
T5GEMMA = Family(functools.partial(convert, 1), "Gemma", {"Gemma": _GEMMA})
T5GEMMA_2 = Family(functools.partial(convert, 2), "Gemma", {"Gemma": _GEMMA})
