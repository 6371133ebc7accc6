"""A checkpoint's generation config, with the user's options applied to it."""

import dataclasses
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from specdec_jax.errors import explained, require, shown
from specdec_jax.models.importers.checkpoint import Checkpoint
from specdec_jax.models.importers.unsupported_settings import UNSUPPORTED, unsupported_in
from specdec_jax.options.decoding import MAX_COUNT, MAX_NEW_TOKENS, MAX_NGRAM_SIZE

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

# These change no token that a job writes, so they only get a warning. Each has its neutral value.
_NOT_APPLIED = {"max_time": None, "num_return_sequences": 1, "remove_invalid_values": False}
# Settings that we apply, or that leave the output alone. A warning names any other.
_UNDERSTOOD = re.compile(
    r"(max|min)_(length|new_tokens)|.*_token_id|(begin_)?suppress_tokens|no_repeat_ngram_size"
    r"|force_bos_token_to_be_generated|bad_words_ids"
    r"|repetition_penalty|_.*|transformers_version|.*cache.*|output_.*|return_.*|.*compile.*"
    r"|.*assistant.*|target_lookbehind|low_memory|renormalize_logits|early_stopping|length_penalty"
    r"|num_beams|do_sample|temperature|top_[kp]"
)


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """The settings that we read, under transformers' names, which our options have too."""

    decoder_start_token_id: int
    eos_token_id: tuple[int, ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    pad_token_id: int | None = None
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    num_beams: int = 1
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    unsupported: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that we cannot apply. A job whose output they would change is refused."""
    tasks: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    """The `task_specific_params` of the model's config.json."""

    @property
    def task_prefixes(self) -> list[str]:
        prefixes = (task.get("prefix") for task in self.tasks.values())
        return [prefix for prefix in prefixes if isinstance(prefix, str)]

    def overridden(self, values: Mapping[str, Any]) -> "GenerationConfig":
        """With those of `values` that are settings and are not None."""
        given = {name: values[name] for name in vars(self) if values.get(name) is not None}
        return dataclasses.replace(self, **given)

    def changes_from(self, other: "GenerationConfig | None") -> dict[str, Any]:
        """Returns the settings that differ from `other`'s or from the defaults, as JSON values."""
        before = vars(other or GenerationConfig(decoder_start_token_id=-1))
        return {
            name: value[0] if name.endswith("_id") and np.shape(value) == (1,) else value
            for name, value in vars(self).items()
            if value != before[name]
        }


def stored_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns generation_config.json or, like transformers, the same settings of config.json."""
    settings = checkpoint.generation_config()
    stored = settings or checkpoint.config
    if not settings:
        names = {field.name for field in dataclasses.fields(GenerationConfig)}
        names |= {*_NUMBERS, *UNSUPPORTED, *_NOT_APPLIED, "bos_token_id"}
        settings = {key: stored[key] for key in stored if key in names and stored[key] is not None}
    # Early BART checkpoints have this spelling, which transformers no longer reads.
    if stored.get("force_bos_token_to_be_generated") and stored.get("forced_bos_token_id") is None:
        return settings | {"forced_bos_token_id": stored.get("bos_token_id")}
    return settings


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    config = {key: value for key, value in stored_settings(checkpoint).items() if value is not None}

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
        words = [ids("bad_words_ids", word) for word in config.pop("bad_words_ids", [])]
    ignored = [
        f"{key}={value}"
        for key, value in sorted(config.items())
        if not (_UNDERSTOOD.fullmatch(key) or key in UNSUPPORTED) and value != _NOT_APPLIED.get(key)
    ]
    if ignored:
        warnings.warn(
            f"these settings of {checkpoint.name} are not applied: {', '.join(ignored)}",
            stacklevel=2,
        )

    start = ids("decoder_start_token_id") or ids("bos_token_id")
    require(start, f"{checkpoint.name} names no decoder_start_token_id")
    named = config.get("max_new_tokens", config.get("max_length", 1) - 1)
    lists = [field.name for field in dataclasses.fields(GenerationConfig) if field.default == ()]
    config |= {name: ids(name) for name in lists}
    config["bad_words_ids"] = tuple(word for word in words if word)
    config["unsupported"], config["tasks"] = unsupported_in(config), _tasks_of(checkpoint)
    config["max_new_tokens"] = min(named, MAX_NEW_TOKENS) or None
    config.setdefault("min_new_tokens", max(config.get("min_length", 0) - 1, 0))
    return GenerationConfig(0).overridden(config | {"decoder_start_token_id": start[0]})


def _tasks_of(checkpoint: Checkpoint) -> dict[str, Mapping[str, Any]]:
    tasks = checkpoint.config.get("task_specific_params")
    if not isinstance(tasks, dict):
        return {}
    return {name: task for name, task in tasks.items() if isinstance(task, dict)}
