"""The options of decoding, shared by the command line and the Python API. Imports no JAX."""

import dataclasses
import math
import numbers

from specdec_jax.errors import require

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
        f"--{name.replace('_', '-')} must be {kind} {bounds}, not {value!r}",
    )


def check_dtype(dtype: str) -> None:
    require(dtype != "float16", "models such as T5 overflow in float16; use bfloat16")
    require(dtype in ("float32", "bfloat16"), f"--dtype must be float32 or bfloat16, not {dtype!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeOptions:
    prefix: str = ""
    """Text to put before each source, such as "translate English to German: "."""
    batch_size: int = 8
    """Sources decoded together. 1 gives the lowest latency."""
    block_size: int | None = None
    """k, the tokens drafted in each step. By default the drafter's own, or fewer in a CPU batch."""
    beta: int = 1
    """Accept a draft among the model's best beta tokens. Above 1, the output is not greedy's."""
    tau: float = 1.0
    """With beta above 1: how far a draft's log-probability may be below the best."""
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

    def __post_init__(self) -> None:
        require(isinstance(self.prefix, str), f"--prefix must be text, not {self.prefix!r}")
        check_range(self, "batch_size", 1)
        check_range(self, "block_size", 0, MAX_BLOCK_SIZE)
        check_range(self, "beta", 1, 1_000_000)
        check_range(self, "tau", 0, whole=False)
        check_range(self, "max_new_tokens", 1, 1_000_000)
        check_range(self, "min_new_tokens", 0)
        check_range(self, "no_repeat_ngram_size", 0)
        check_range(self, "repetition_penalty", 0.001, 1000, whole=False)
        check_range(self, "max_source_tokens", 3)
