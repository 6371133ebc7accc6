"""The files of a Hugging Face checkpoint, from the hub or a folder."""

import contextlib
import functools
import shlex
from collections.abc import Iterator
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

from specdec_jax.data.paths import Path, local_copy
from specdec_jax.data.text import read_json
from specdec_jax.errors import SpecDecError, explained, require

_CONVERT = (
    "import sys, transformers as t; [kind.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
    " for kind in (t.AutoModelForSeq2SeqLM, t.AutoTokenizer)]"
)


class Checkpoint:
    """Downloads each file when it is first needed, so a bad config fails before the weights."""

    def __init__(self, name: str):
        self.name = name
        self._folder = Path(name) if Path(name).is_dir() else None
        self._found: dict[str, Path | None] = {}
        self._revision: str | None = None
        config = self.file("config.json")
        self.config = read_json(config)
        # The hub's cache names the folder by its commit. Asking for that commit keeps the files of
        # one model together, and needs no request for those that are cached.
        self._revision = config.parent.name

    def find(self, filename: str) -> Path | None:
        if self._folder:
            path = self._folder / filename
            return path if path.exists() else None
        if filename not in self._found:
            with explained(f"{self.name} is not a folder, and the hub did not give its {filename}"):
                self._found[filename] = _download(self.name, filename, self._revision)
        return self._found[filename]

    def file(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self._lacks(filename)
        return path

    def _lacks(self, filename: str) -> SpecDecError:
        problem = f"{self.name} has no {filename}"
        if filename in ("model.safetensors", "tokenizer.json"):
            command = shlex.join(["python", "-c", _CONVERT, self.name, "converted"])
            problem += (
                "; if it is in an older format, such as pytorch_model.bin, install the peers "
                f"extra, run this, and use --model converted: {command}"
            )
        return SpecDecError(problem)

    def generation_config(self) -> dict[str, Any] | None:
        path = self.find("generation_config.json")
        return read_json(path) if path else None

    @functools.cached_property
    def tensor_files(self) -> dict[str, Path]:
        """The local file that holds each tensor."""
        if single := self.find("model.safetensors"):
            paths = [single]
        elif index := self.find("model.safetensors.index.json"):
            paths = [self.file(name) for name in set(read_json(index)["weight_map"].values())]
        else:
            raise self._lacks("model.safetensors")
        files: dict[str, Path] = {}
        for path in (Path(local_copy(path)) for path in paths):
            with _opened(path) as tensors:
                files |= dict.fromkeys(tensors.keys(), path)
        return files

    def tensor(self, name: str) -> np.ndarray:
        require(name in self.tensor_files, f"{self.name} has no weights named {name}")
        # Closing the file each time lets go of its mapped pages, which count as our memory.
        with _opened(self.tensor_files[name]) as tensors:
            return tensors.get_tensor(name)

    def first(self, *names: str) -> str:
        """The first of these tensors that is stored: tied weights are saved under any one name."""
        return next((name for name in names if name in self.tensor_files), names[0])

    def differ(self, name: str, other: str) -> bool:
        return name != other and not np.array_equal(self.tensor(name), self.tensor(other))

    def by_head(self, names: list[str], heads: int) -> np.ndarray:
        """Fuses projections, or their biases, in the order `[heads, parts, head_dim]`."""
        parts = [self.tensor(name) for name in names]
        fused = np.stack([part.reshape(heads, -1) for part in parts], axis=1)
        return fused.reshape(-1, *parts[0].shape[1:])


def _download(repository: str, filename: str, revision: str | None) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
    except LocalEntryNotFoundError as error:
        # Unreachable is not absent: going on without a generation config changes the output.
        # A mirror's plain 404 arrives as this error too.
        cause = error.__cause__
        answered = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
        known = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
        if answered or known is not None or huggingface_hub.is_offline_mode():
            return None
        raise
    except EntryNotFoundError:
        return None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with explained(f"cannot read {path}"), safetensors.safe_open(path, "numpy") as tensors:
        yield tensors
