"""A Hugging Face checkpoint: its configs and tensors, with its adapter merged if it has one."""

import functools
import re
import warnings
from typing import Any

import numpy as np

from specdec_jax.errors import require
from specdec_jax.files.encoding import read_json
from specdec_jax.files.paths import Path
from specdec_jax.models.importers import lora
from specdec_jax.models.importers.repository import Repository
from specdec_jax.models.importers.tensors import Tensors, read_tensors

_FILES = ("model.safetensors", "pytorch_model.bin")
# Tensors that no model reads: copies of a tied table, and leftovers from converting checkpoints.
_SPARE = re.compile(
    r"(model\.)?shared\.weight|.*\.(version|embed_positions\.(weights|_float_tensor))"
    r"|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
)
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


class Checkpoint:
    def __init__(self, name: str):
        self.name, self._read = name, set[str]()
        self._own = self.base = Repository(name)
        has_config, adapter = self._own.find("config.json"), self._own.find(lora.CONFIG)
        self.adapter = read_json(adapter) if adapter else None
        if self.adapter is not None:
            lora.check_adapter(name, self.adapter)
            weights = (f"{file}{index}" for file in _FILES for index in ("", ".index.json"))
            if not (has_config and any(map(self._own.find, weights))):
                self.base = Repository(self._base_name(self.adapter))
        self.config = read_json(has_config or self.base.file("config.json"))
        method = self.config.get("quantization_config")
        require(
            not method,
            f"{name} has a quantization_config, and quantized checkpoints are not supported; "
            "give the original, with --quantize int8",
        )

    def _base_name(self, adapter: dict[str, Any]) -> str:
        base, revision = adapter.get("base_model_name_or_path"), adapter.get("revision")
        require(
            base and isinstance(base, str),
            f"the adapter {self.name} names no base_model_name_or_path in its {lora.CONFIG}",
        )
        assert isinstance(base, str)
        return f"{base}@{revision}" if revision and not Path(base).is_dir() else base

    def tokenizer_repository(self) -> Repository:
        """An adapter may bring a tokenizer of its own, with added tokens."""
        own = self._own is self.base or any(map(self._own.find, _TOKENIZER_FILES))
        return self._own if own else self.base

    def generation_config(self) -> dict[str, Any] | None:
        path = self._own.find("generation_config.json") or self.base.find("generation_config.json")
        return read_json(path) if path else None

    @functools.cached_property
    def tensors(self) -> Tensors:
        base = read_tensors(self.base, _FILES)
        if self.adapter is None:
            return base
        return lora.merged(self.name, self.adapter, base, read_tensors(self._own, lora.FILES))

    def tensor(self, name: str) -> np.ndarray:
        require(name in self.tensors, f"{self.name} has no weights named {name}")
        self._read.add(name)
        value = self.tensors[name]()
        require(
            value.dtype.kind not in "iub", f"{name} of {self.name} is quantized to {value.dtype}"
        )
        # An infinite bias is a way to ban a token.
        sound = ~np.isnan(value) if name.endswith("bias") else np.isfinite(value)
        require(sound.all(), f"{self.name} is damaged: {name} holds NaN or infinity")
        return value

    def warn_of_unread(self) -> None:
        """Names the tensors that were not used. transformers ignores them too."""
        unread = sorted(
            name for name in self.tensors.keys() - self._read if not _SPARE.fullmatch(name)
        )
        if unread:
            names = ", ".join(unread[:5]) + ", ..." * (len(unread) > 5)
            warnings.warn(
                f"{len(unread)} tensors of {self.name} are no part of the model that its config "
                f"describes, and are not used: {names}",
                stacklevel=2,
            )

    def first(self, *names: str) -> str:
        """The first of these tensors that is stored: tied weights are saved under any one name."""
        return next((name for name in names if name in self.tensors), names[0])

    def tables(self, root: str = "") -> dict[str, str]:
        """The tensor of each embedding table and of the head: its own, or else the shared one."""
        own = {
            "embedding": f"{root}decoder.embed_tokens.weight",
            "source_embedding": f"{root}encoder.embed_tokens.weight",
            "head": "lm_head.weight",
        }
        shared = self.first(f"{root}shared.weight", *own.values())
        return {table: self.first(name, shared) for table, name in own.items()}

    def differ(self, name: str, other: str) -> bool:
        self._read |= {name, other}
        return name != other and not np.array_equal(self.tensor(name), self.tensor(other))

    def by_head(self, names: list[str], heads: int) -> np.ndarray:
        """Fuses projections, or their biases, in the order `[heads, parts, head_dim]`."""
        parts = [self.tensor(name) for name in names]
        fused = np.stack([part.reshape(heads, -1) for part in parts], axis=1)
        return fused.reshape(-1, *parts[0].shape[1:])
