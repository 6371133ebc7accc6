"""Merges a LoRA adapter into its base model's tensors, as peft's `merge_and_unload` does."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from specdec_jax.checkpoints.tensors import Tensors
from specdec_jax.errors import SpecDecError, require, shown

CONFIG = "adapter_config.json"
FILES = ("adapter_model.safetensors", "adapter_model.bin")

# We apply these settings, or they do not change what an adapter adds. Any other must be off.
_UNDERSTOOD = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|bias|modules_to_save"
    r"|(target|exclude)_modules|layers_to_transform|init_lora_weights|(peft|task)_type|peft_version"
    r"|auto_mapping|base_model_name_or_path|revision|inference_mode|megatron_core|qalora_group_size"
    r"|eva_config|runtime_config|merge_weights"
)
# The other ways to start an adapter, such as PiSSA, change the base weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")
_TABLES = ("shared.weight", "embed_tokens.weight")


def check_adapter(name: str, config: dict[str, Any]) -> None:
    """Refuses an adapter whose config asks for more than plain LoRA."""
    unsupported = {key for key, value in config.items() if value and not _UNDERSTOOD.fullmatch(key)}
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unsupported.add("init_lora_weights")
    if config.get("peft_type") != "LORA":
        unsupported = {"peft_type"}
    if unsupported:
        settings = (f"{key}={shown(config.get(key))}" for key in sorted(unsupported))
        raise _unmergeable(name, ", ".join(settings))


def merged(name: str, config: dict[str, Any], base: Tensors, adapter: Tensors) -> Tensors:
    """Returns the base model's tensors with the adapter's changes, each computed when read."""
    stored = {_plain_name(key): read for key, read in adapter.items()}
    # A checkpoint may be saved with or without the `model.` that leads BART's names.
    rooted = any(key.startswith("model.") for key in base)
    tensors, factors = dict(base), {}
    for key, read in stored.items():
        base_name = key if rooted else key.removeprefix("model.")
        if factor := _FACTOR.fullmatch(key):
            factors[factor[1]] = _FACTOR.sub(r"\1.weight", base_name)
        elif "lora_" in key or key.endswith(_TABLES):  # peft unties a table that it trains.
            raise _unmergeable(name, f"the tensor {key}")
        else:  # This is one of the `modules_to_save`, or a trained bias.
            tensors[base_name] = read
    for module, target in factors.items():
        if target not in tensors:  # For a tied head, peft's merged and unmerged models differ.
            raise _unmergeable(name, f"a change to {module}, which has no weights of its own")
        pair = [stored.get(f"{module}.lora_{side}.weight") for side in "AB"]
        require(all(pair), f"the adapter {name} has only one of the two factors of {module}")
        tensors[target] = functools.partial(_merged_weights, config, module, tensors[target], *pair)  # type: ignore[arg-type]
    return tensors


def _plain_name(key: str) -> str:
    return key.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _merged_weights(
    config: dict[str, Any], module: str, *parts: Callable[[], np.ndarray]
) -> np.ndarray:
    """Returns one module's weights plus the scaled product of its two LoRA factors."""
    weights, down, up = (read().astype(np.float32) for read in parts)
    require(
        weights.shape == (len(up), down.shape[1]),
        f"the adapter's {module} does not fit the shape of its base model",
    )
    alphas = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for pattern, alpha in alphas if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha, rank = next(matching, config.get("lora_alpha", 8)), len(down)
    scale = alpha / rank**0.5 if config.get("use_rslora") else alpha / rank
    return weights + (up @ down) * np.float32(scale)


def _unmergeable(name: str, cause: str) -> SpecDecError:
    return SpecDecError(
        f"the adapter {name} cannot be merged here, because it has {cause}; only plain LoRA can. "
        "Save the model from peft's merge_and_unload(), and give that"
    )
