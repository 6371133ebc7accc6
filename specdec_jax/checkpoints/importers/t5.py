"""Imports T5, T5 v1.1, Flan-T5, mT5 and umT5."""

import dataclasses
import functools

import numpy as np
import tokenizers

from specdec_jax.checkpoints.checkpoint import Checkpoint
from specdec_jax.checkpoints.importers.family import Family
from specdec_jax.models.builder import Fetch, Fill, Shape
from specdec_jax.models.config import LayerConfig, ModelConfig, RelativePositions, StackConfig
from specdec_jax.text.kinds import T5_SPECIAL, T5Kind
from specdec_jax.text.tokenizer_files import TokenizerFiles


@dataclasses.dataclass(frozen=True)
class Style:
    """How a family differs from the others in ways that its config does not say."""

    projection: str  # This is the default of `feed_forward_proj`.
    may_scale_output: bool = True
    bias_in_each_layer: bool = False


def convert(style: Style, checkpoint: Checkpoint) -> tuple[ModelConfig, Fetch]:
    """Returns a checkpoint's config, and a function that fetches each weight by our name."""
    hf = checkpoint.config
    projection = hf.get("feed_forward_proj", style.projection)
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    layer = LayerConfig(
        width=hf["d_model"],
        heads=hf["num_heads"],
        head_dim=hf["d_kv"],
        mlp_dim=hf["d_ff"],
        activation=hf.get("dense_act_fn", activation),
        gated=hf.get("is_gated_act", projection.startswith("gated-")),
        epsilon=hf.get("layer_norm_epsilon", 1e-6),
        scale_queries=False,
    )
    tables = checkpoint.tables()
    # transformers 4 scales the output of tied models. Version 5 calls every T5 tied and records
    # the scaling apart, so only the weights tell whether there is a head.
    scaled = hf.get("scale_decoder_outputs", hf.get("tie_word_embeddings", True))
    config = ModelConfig(
        vocab_size=hf["vocab_size"],
        dropout_rate=hf.get("dropout_rate", 0.1),
        encoder=StackConfig(hf["num_layers"], layer),
        decoder=StackConfig(hf.get("num_decoder_layers") or hf["num_layers"], layer),
        positions=RelativePositions(
            hf.get("relative_attention_num_buckets", 32),
            hf.get("relative_attention_max_distance", 128),
            style.bias_in_each_layer,
        ),
        tied_head=not checkpoint.differ(tables["head"], tables["embedding"]),
        tied_embeddings=not checkpoint.differ(tables["source_embedding"], tables["embedding"]),
        output_scale=layer.width**-0.5 if scaled and style.may_scale_output else 1.0,
    )
    mlp = {"gate": "wi_0", "up": "wi_1" if layer.gated else "wi", "down": "wo"}

    def in_layer(stack: str, index: str, sublayer: str, part: str) -> np.ndarray:
        order = ["attention", "cross", "mlp"] if stack == "decoder" else ["attention", "mlp"]
        base = f"{stack}.block.{index}.layer.{order.index(sublayer.removesuffix('_norm'))}"
        if sublayer.endswith("_norm"):
            return checkpoint.tensor(f"{base}.layer_norm.weight")
        if sublayer == "mlp":
            return checkpoint.tensor(f"{base}.DenseReluDense.{mlp[part]}.weight")
        base += ".SelfAttention" if sublayer == "attention" else ".EncDecAttention"
        if part == "out":
            return checkpoint.tensor(f"{base}.o.weight")
        return checkpoint.by_head([f"{base}.{letter}.weight" for letter in part], layer.heads)

    def fetch(name: str, shape: Shape, fill: Fill) -> np.ndarray:
        match name.split("."):
            case [stack, "layers", index, sublayer, part, *_]:
                return in_layer(stack, index, sublayer, part)
            case [stack, "norm", _]:
                return checkpoint.tensor(f"{stack}.final_layer_norm.weight")
            case [stack, "positions"]:
                count = getattr(config, stack).depth if style.bias_in_each_layer else 1
                bias = "layer.0.SelfAttention.relative_attention_bias.weight"
                names = [f"{stack}.block.{index}.{bias}" for index in range(count)]
                return np.concatenate([checkpoint.tensor(name) for name in names])
        return checkpoint.tensor(tables[name.removesuffix(".weight")])

    return config, fetch


class _UmT5Kind(T5Kind):
    def adjust(self, backend: tokenizers.Tokenizer, files: TokenizerFiles) -> None:
        """umT5 names T5's class, but transformers takes its `tokenizer.json` just as it is."""


T5 = Family(functools.partial(convert, Style("relu")), tokenizer="T5")
MT5 = Family(
    functools.partial(convert, Style("gated-gelu", may_scale_output=False)), tokenizer="T5"
)
UMT5 = Family(
    functools.partial(convert, Style("gated-gelu", bias_in_each_layer=True)),
    tokenizer="T5",
    tokenizer_kinds={"T5": _UmT5Kind("T5", special=T5_SPECIAL, file="spiece.model")},
)
