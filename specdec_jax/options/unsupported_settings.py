"""The generation settings that change transformers' output, and that we cannot apply."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from specdec_jax.errors import flag, option, require, shown
from specdec_jax.options.decoding import NO_TARGET_LANGUAGE, DecodeOptions


class _Setting(NamedTuple):
    methods: tuple[str, ...] = ("greedy", "sampling", "beams")
    """The decoding methods whose output it changes."""
    neutral: float | None = None
    """The value that has no effect. Zero and empty values never have one."""


UNSUPPORTED = {
    "constraints": _Setting(),
    "diversity_penalty": _Setting(("beams",)),
    "dola_layers": _Setting(("greedy", "sampling")),
    "encoder_no_repeat_ngram_size": _Setting(),
    "encoder_repetition_penalty": _Setting(neutral=1),
    "epsilon_cutoff": _Setting(("sampling",)),
    "eta_cutoff": _Setting(("sampling",)),
    "exponential_decay_length_penalty": _Setting(),
    "force_words_ids": _Setting(),
    "forced_decoder_ids": _Setting(),
    "guidance_scale": _Setting(neutral=1),
    "min_p": _Setting(("sampling",)),
    "num_beam_groups": _Setting(("beams",), neutral=1),
    "penalty_alpha": _Setting(("greedy",)),
    "sequence_bias": _Setting(),
    "stop_strings": _Setting(),
    "token_healing": _Setting(),
    "top_h": _Setting(("sampling",)),
    "typical_p": _Setting(("sampling",), neutral=1),
    "watermarking_config": _Setting(),
}


def unsupported_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the unsupported settings that a generation config turns on."""
    found = {
        name: config[name]
        for name, setting in UNSUPPORTED.items()
        if config.get(name) and config[name] != setting.neutral
    }
    # transformers reads these two only for group beam search and for contrastive search.
    if "num_beam_groups" not in found:
        found.pop("diversity_penalty", None)
    if config.get("top_k") in (0, 1):
        found.pop("penalty_alpha", None)
    return found


def require_supported(model: str, settings: Mapping[str, Any], options: DecodeOptions) -> None:
    """Refuses a job whose output one of these settings would change, unless it is ignored."""
    for name in options.ignore_settings:
        require(
            name in UNSUPPORTED or name == NO_TARGET_LANGUAGE,
            f"{flag('ignore_settings')} does not take {name!r}; it takes {', '.join(UNSUPPORTED)}",
        )
    method = "greedy"
    if options.num_beams > 1:
        method = "beams"
    elif options.samples:
        method = "sampling"
    relevant = [name for name in settings if method in UNSUPPORTED[name].methods]
    refused = [name for name in relevant if name not in options.ignore_settings]
    values = ", ".join(f"{name}={shown(settings[name])}" for name in refused)
    require(
        not refused,
        f"the generation config of {model} has {values}, which would change this output and "
        f"cannot be applied here; to decode anyway, give {option('ignore_settings', relevant)}",
    )
