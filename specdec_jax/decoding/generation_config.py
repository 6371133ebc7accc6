"""Reads a checkpoint's generation config, and applies the user's options to it."""

import dataclasses
import math
import re
import warnings
from typing import Any

import numpy as np

from specdec_jax.decoding.beam import Beam
from specdec_jax.decoding.rules import Rules
from specdec_jax.decoding.sampling import Sampling
from specdec_jax.errors import explained, require, shown
from specdec_jax.models.checkpoint import Checkpoint
from specdec_jax.options import MAX_COUNT, MAX_NEW_TOKENS, MAX_NGRAM_SIZE, DecodeOptions

# Where a checkpoint names no cap, it grows with the source from the first of these to the second.
_SHORTEST_CAP, _LONGEST_CAP = 256, 8192
# The numbers that we read, each with its type and its bounds.
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_length": (int, 2, math.inf),  # this and min_length count the decoder's start token
    "max_new_tokens": (int, 1, math.inf),
    "min_length": (int, -1, MAX_NEW_TOKENS),
    "min_new_tokens": (int, 0, MAX_NEW_TOKENS),
    "no_repeat_ngram_size": (int, 0, MAX_NGRAM_SIZE),
    "num_beams": (int, 0, math.inf),
    "top_k": (int, 0, MAX_COUNT),
    "repetition_penalty": (float, 0.001, 1000),
    "length_penalty": (float, -100, 100),
    "temperature": (float, 0, 1000),
    "top_p": (float, 0, 1),
}
_TOKEN = (int, 0, 2**24)

# Settings that change transformers' output and not ours, each with the value that turns it off.
_NOT_APPLIED: dict[str, Any] = {
    "bad_words_ids": [],
    "constraints": [],
    "diversity_penalty": 0.0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1.0,
    "max_time": None,
    "min_p": None,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0.0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "typical_p": 1.0,
    "watermarking_config": None,
}
# Settings that are applied or that leave the output alone. Any other is named too.
_UNDERSTOOD = re.compile(
    r"(max|min)_(length|new_tokens)|.*_token_id|(begin_)?suppress_tokens|no_repeat_ngram_size"
    r"|force_bos_token_to_be_generated"
    r"|repetition_penalty|_.*|transformers_version|.*cache.*|output_.*|return_.*|.*compile.*"
    r"|.*assistant.*|target_lookbehind|low_memory|renormalize_logits|early_stopping|length_penalty"
    r"|num_beams|do_sample|temperature|top_[kp]"
)
_EARLY_STOPPING = {True: "full", False: "likely"}


@dataclasses.dataclass(frozen=True)
class Defaults:
    rules: Rules
    settings: dict[str, Any]  # the whole config, for beam search and sampling

    def beam(self, options: DecodeOptions) -> Beam:
        stopping = self._chosen(options, "early_stopping", False)
        return Beam(
            int(options.num_beams),
            float(self._chosen(options, "length_penalty", 1)),
            _EARLY_STOPPING.get(stopping, stopping),
            self.settings.get("renormalize_logits", False),
        )

    def sampling(self, options: DecodeOptions) -> Sampling | None:
        if not options.samples:
            return None
        top_k, top_p = self._chosen(options, "top_k", 0), self._chosen(options, "top_p", 1)
        return Sampling(
            np.uint32(options.seed),
            max(float(self._chosen(options, "temperature", 1)) or 1.0, 1e-20),
            int(top_k) or None,
            max(float(top_p), 1e-6) if top_p < 1 else None,
        )

    def warn_if_unasked(self, model: str, options: DecodeOptions) -> None:
        beams, samples = self.settings.get("num_beams", 1), self.settings.get("do_sample")
        if (beams > 1 or samples) and options.num_beams == 1 and not options.samples:
            how = f"--num-beams {beams}" if beams > 1 else "--temperature"
            warnings.warn(f"decoding is greedy, though {model} asks for {how}", stacklevel=5)

    def _chosen(self, options: DecodeOptions, name: str, default: Any) -> Any:
        value = getattr(options, name)
        return self.settings.get(name, default) if value is None else value


def read_defaults(checkpoint: Checkpoint) -> Defaults:
    """Like transformers, falls back to config.json when there is no generation_config.json."""
    own = checkpoint.generation_config() or {}
    config = {key: value for key, value in (own or checkpoint.config).items() if value is not None}

    def number(key: str, value: Any, kind: type, low: float, high: float) -> Any:
        """Files that were edited by hand have numbers such as "64" and 64.0."""
        problem = f"the generation config of {checkpoint.name} has {key}={shown(value)}"
        with explained(problem):
            found = kind(float(value))
        require(
            found == float(value) and low <= found <= high,
            f"{problem}, which must be a {'whole ' * (kind is int)}number from {low} to {high}",
        )
        return found

    def ids(key: str, value: Any = None) -> tuple[int, ...]:
        value = config.get(key, []) if value is None else value
        listed = value if isinstance(value, list | tuple) else [value]
        return tuple(number(key, token, *_TOKEN) for token in listed)

    config |= {key: number(key, config[key], *_NUMBERS[key]) for key in _NUMBERS if key in config}
    require(
        config.get("early_stopping", False) in (True, False, "never"),
        f"the early_stopping of {checkpoint.name} must be true, false or never",
    )
    with explained(f"the bad_words_ids of {checkpoint.name} are not lists of ids"):
        words = [list(ids("bad_words_ids", word)) for word in config.pop("bad_words_ids", [])]
    config["bad_words_ids"] = [word for word in words if len(word) > 1]
    off_values = {key: None for key in own if not _UNDERSTOOD.fullmatch(key)} | _NOT_APPLIED
    ignored = [
        f"{key}={config[key]}"
        for key, off in sorted(off_values.items())
        if config.get(key, off) != off
    ]
    if ignored:
        warnings.warn(
            f"these settings of {checkpoint.name} are not applied: {', '.join(ignored)}",
            stacklevel=2,
        )

    if config.get("force_bos_token_to_be_generated"):  # the older spelling
        config.setdefault("forced_bos_token_id", ids("bos_token_id"))
    start = ids("decoder_start_token_id") or ids("bos_token_id")
    require(start, f"{checkpoint.name} names no decoder_start_token_id")
    named = config.get("max_new_tokens", config.get("max_length", 1) - 1)
    banned = {word[0] for word in words if len(word) == 1} - set(ids("eos_token_id"))
    rules = Rules(
        max_new_tokens=min(named, MAX_NEW_TOKENS) or _SHORTEST_CAP,
        longest_output=0 if named else _LONGEST_CAP,
        min_new_tokens=config.get("min_new_tokens", max(config.get("min_length", 0) - 1, 0)),
        start_token=start[0],
        end_tokens=ids("eos_token_id"),
        forced_first=ids("forced_bos_token_id"),
        forced_last=ids("forced_eos_token_id"),
        suppressed=(*ids("suppress_tokens"), *sorted(banned)),
        suppressed_first=ids("begin_suppress_tokens"),
        no_repeat_ngram_size=config.get("no_repeat_ngram_size", 0),
        repetition_penalty=config.get("repetition_penalty", 1.0),
    )
    return Defaults(rules, config)


def as_generation_config(defaults: Defaults, rules: Rules) -> dict[str, Any]:
    """What `read_defaults` and transformers both read as these defaults with these rules."""

    def tokens(ids: tuple[int, ...]) -> int | list[int]:
        return ids[0] if len(ids) == 1 else list(ids)

    kept = ("length_penalty", "early_stopping", "renormalize_logits", "pad_token_id")
    config = {name: defaults.settings.get(name) for name in kept} | {
        "max_new_tokens": None if rules.longest_output else rules.max_new_tokens,
        "min_new_tokens": rules.min_new_tokens or None,
        "decoder_start_token_id": rules.start_token,
        "eos_token_id": tokens(rules.end_tokens),
        "forced_bos_token_id": tokens(rules.forced_first),
        "forced_eos_token_id": tokens(rules.forced_last),
        "suppress_tokens": list(rules.suppressed),
        "begin_suppress_tokens": list(rules.suppressed_first),
        "no_repeat_ngram_size": rules.no_repeat_ngram_size,
        "repetition_penalty": rules.repetition_penalty,
    }
    return {name: value for name, value in config.items() if value not in (None, [])}


def with_options(rules: Rules, options: DecodeOptions, max_positions: int | None) -> Rules:
    names = ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "repetition_penalty")
    changes = {name: value for name in names if (value := getattr(options, name)) is not None}
    asked, most = options.max_new_tokens, max_positions or MAX_NEW_TOKENS
    require(
        (asked or 0) <= most,
        f"--max-new-tokens is {asked}, but this model has only {max_positions} positions",
    )
    changes["max_new_tokens"] = asked or min(rules.max_new_tokens, most)
    changes["longest_output"] = 0 if asked else min(rules.longest_output, most)
    rules = dataclasses.replace(rules, **changes)
    require(
        (options.min_new_tokens or 0) <= rules.max_new_tokens,
        f"--min-new-tokens is {rules.min_new_tokens}, above the cap of {rules.max_new_tokens}; "
        "raise --max-new-tokens",
    )
    return rules
