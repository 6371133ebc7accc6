"""One file of distilled sentences."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from specdec_jax.data.stored import check_version, write_whole
from specdec_jax.errors import explained

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Sentence:
    """The width is 0 in data that was distilled for an independent drafter."""

    source: np.ndarray  # [S] ids
    memory: np.ndarray  # [S, width]: the encoder's output
    output: np.ndarray  # [N] ids, without the start token
    states: np.ndarray  # [N, 2 * width]: the decoder's, as it chose each id


def write_shard(path: Path, sentences: Sequence[Sentence]) -> None:
    tensors = {
        field.name: np.concatenate([getattr(sentence, field.name) for sentence in sentences])
        for field in dataclasses.fields(Sentence)
    }
    tensors["lengths"] = np.array([(len(s.source), len(s.output)) for s in sentences], np.int32)
    write_whole(path, safetensors.numpy.save(tensors, {"format_version": str(FORMAT_VERSION)}))


class Shard:
    """Maps the file, and reads states only as they are asked for.

    Pages that were read count as the process's memory until the shard is dropped.
    """

    def __init__(self, path: Path):
        with explained(f"{path} is damaged; delete it to distil it again"):
            self._file = safetensors.safe_open(path, framework="numpy")
            check_version(int(self._file.metadata()["format_version"]), FORMAT_VERSION, path)
            self.lengths: np.ndarray = self._file.get_tensor("lengths")  # [sentences, 2]
        self._ends = self.lengths.cumsum(axis=0)

    def __getitem__(self, row: int) -> Sentence:
        ends = self._ends[row]
        source, output = map(slice, (ends - self.lengths[row]).tolist(), ends.tolist())
        spans = {"source": source, "memory": source, "output": output, "states": output}
        return Sentence(**{name: self._file.get_slice(name)[span] for name, span in spans.items()})

    def sources(self) -> list[np.ndarray]:
        return np.split(self._file.get_tensor("source"), self._ends[:-1, 0])

    def outputs(self) -> list[np.ndarray]:
        return np.split(self._file.get_tensor("output"), self._ends[:-1, 1])
