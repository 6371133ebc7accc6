"""The options of loading and decoding, shared by the commands and the API. Imports no JAX."""

import dataclasses
import math
import numbers
import re
from typing import Literal

from specdec_jax.errors import flag, require

MAX_BLOCK_SIZE = 256


def check_range(
    options: object, name: str, low: float, high: float = math.inf, *, whole: bool = True
) -> None:
    """Checks that a numeric option is unset or from `low` to `high`."""
    value = getattr(options, name)
    if value is None and getattr(type(options), name) is None:  # and so is its default
        return
    kind = "a whole number" if whole else "a number"
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    require(
        isinstance(value, numbers.Integral if whole else numbers.Real)
        and low <= float(value) <= high,
        f"{flag(name)} must be {kind} {bounds}, not {value!r}",
    )


def check_dtype(dtype: str, name: str = "dtype") -> None:
    require(dtype != "float16", "models such as T5 overflow in float16; use bfloat16")
    require(
        dtype in ("float32", "bfloat16"), f"{flag(name)} must be float32 or bfloat16, not {dtype!r}"
    )


def mesh_sizes(text: str | None) -> dict[str, int]:
    """`data=4,model=2` as a dictionary. Either may be left out."""
    require(isinstance(text, str | None), f"--mesh takes the form data=4,model=2, not {text!r}")
    parts = [re.fullmatch(r"\s*(data|model)=([1-9]\d*)\s*", p) for p in (text or "").split(",")]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    require(
        text is None or len(sizes) == len(parts),
        f"--mesh takes the form data=4,model=2, not {text!r}",
    )
    return sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    dtype: str = "float32"
    """The type of the weights: float32 or bfloat16."""
    quantize: Literal["int8"] | None = None
    """Keep the weights in 8 bits, with a scale for each channel. That is another model's output."""
    mesh: str | None = None
    """As in data=4,model=2: rows go over `data`, the model over `model`. By default all `data`."""

    def __post_init__(self) -> None:
        check_dtype(self.dtype)
        require(self.quantize in (None, "int8"), f"--quantize must be int8, not {self.quantize!r}")
        mesh_sizes(self.mesh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostOptions:
    distributed: bool = False
    """Run as one of many hosts, each given the same command. A TPU pod or Slurm needs no more."""
    coordinator: str | None = None
    """Elsewhere: the first host's ADDRESS:PORT."""
    num_processes: int | None = None
    """With --coordinator: the number of hosts."""
    process_id: int | None = None
    """With --coordinator: this host's number, from 0."""

    def __post_init__(self) -> None:
        check_range(self, "num_processes", 1)
        check_range(self, "process_id", 0, (self.num_processes or math.inf) - 1)
        given = [
            part is not None for part in (self.coordinator, self.num_processes, self.process_id)
        ]
        require(
            not any(given) or (all(given) and self.distributed),
            "--coordinator, --num-processes and --process-id go together, with --distributed",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """What the model is asked to do with each source."""

    prefix: str = ""
    """Text to put before each source, such as "translate English to German: "."""
    source_lang: str | None = None
    """For a multilingual model: the sources' language, in its own code, such as eng_Latn."""
    target_lang: str | None = None
    """For a multilingual model: the language to write."""

    def __post_init__(self) -> None:
        for name in ("prefix", "source_lang", "target_lang"):
            value = getattr(self, name)
            unset = value is None and name != "prefix"
            require(unset or isinstance(value, str), f"{flag(name)} must be text, not {value!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleOptions(TaskOptions):
    """Changes to the checkpoint's generation config."""

    max_new_tokens: int | None = None
    """The cap on output tokens. By default the checkpoint's, or 256."""
    min_new_tokens: int | None = None
    """Output tokens before the end token is allowed. By default the checkpoint's."""
    no_repeat_ngram_size: int | None = None
    """Never repeat a run of this many tokens; 0 allows it. By default the checkpoint's."""
    repetition_penalty: float | None = None
    """Above 1, lowers the scores of tokens already written. By default the checkpoint's."""
    max_source_tokens: int | None = None
    """Cut sources to this many tokens. By default the model's positions, or 1024 for T5."""
    length_penalty: float | None = None
    """Beam search divides a score by the length to this power. By default the checkpoint's."""
    early_stopping: Literal["full", "likely", "never"] | None = None
    """End a search when the beam is full, when no better output is likely, or when none can be."""

    def __post_init__(self) -> None:
        TaskOptions.__post_init__(self)
        check_range(self, "max_new_tokens", 1, 1_000_000)
        check_range(self, "min_new_tokens", 0)
        check_range(self, "no_repeat_ngram_size", 0)
        check_range(self, "repetition_penalty", 0.001, 1000, whole=False)
        check_range(self, "max_source_tokens", 3)
        check_range(self, "length_penalty", -10, 10, whole=False)
        require(
            self.early_stopping in (None, "full", "likely", "never", True, False),
            f"--early-stopping must be full, likely or never, not {self.early_stopping!r}",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeOptions(RuleOptions):
    batch_size: int | None = None
    """Sources decoded together. 1 gives the lowest latency. By default 8 for each data shard."""
    block_size: int | None = None
    """k, the tokens drafted in each step. By default it follows what is measured to be fastest."""
    beta: int = 1
    """Accept a draft among the model's best beta tokens. Above 1, the output is not greedy's."""
    tau: float = 1.0
    """With beta above 1: how far a draft's log-probability may be below the best."""
    num_beams: int = 1
    """Above 1, decode by beam search, which uses no drafter."""
    temperature: float | None = None
    """Sample at this temperature. 0 is greedy."""
    top_k: int | None = None
    """Sample among this many best tokens."""
    top_p: float | None = None
    """Sample among the fewest best tokens that have this much probability."""
    seed: int = 0
    """With the row's number, decides what is sampled."""

    def __post_init__(self) -> None:
        RuleOptions.__post_init__(self)
        check_range(self, "batch_size", 1)
        check_range(self, "block_size", 0, MAX_BLOCK_SIZE)
        check_range(self, "beta", 1, 1_000_000)
        check_range(self, "tau", 0, whole=False)
        check_range(self, "num_beams", 1, 1000)
        check_range(self, "temperature", 0, 1000, whole=False)
        check_range(self, "top_k", 1, 1_000_000)
        check_range(self, "top_p", 1e-6, 1, whole=False)
        check_range(self, "seed", 0, 2**32 - 1)
        modes = {"--beta": self.beta > 1, "--num-beams": self.num_beams > 1}
        asked = [name for name, on in (modes | {"sampling": self.samples}).items() if on]
        require(len(asked) < 2, f"{' and '.join(asked)} do not go together; choose one")

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and any((self.temperature, self.top_k, self.top_p))
