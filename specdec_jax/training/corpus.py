"""Distilled sentences on disk, with the verifier's states, and the batches drawn from them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import flax.struct
import numpy as np
import safetensors
import safetensors.numpy

from specdec_jax.data.stored import check_version, write_whole
from specdec_jax.decoding.batching import bucket
from specdec_jax.errors import explained

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Sentence:
    source: np.ndarray  # [S] ids
    memory: np.ndarray  # [S, width]: the encoder's output
    output: np.ndarray  # [N] ids, without the start token
    states: np.ndarray  # [N, 2 * width]: the decoder's, as it chose each id


@flax.struct.dataclass
class Batch:
    """B sentences with A blocks from each."""

    memory: np.ndarray  # [B, S, width]
    lengths: np.ndarray  # [B]
    cursor: np.ndarray  # [B, A]: output tokens before the block
    states: np.ndarray  # [B, A, 2 * width]: from when the last of those was chosen
    tokens: np.ndarray  # [B, A, 2 + k]: the last two of those, then the block; -1 past the end


def write_shard(path: Path, sentences: Sequence[Sentence]) -> None:
    tensors = {
        field.name: np.concatenate([getattr(sentence, field.name) for sentence in sentences])
        for field in dataclasses.fields(Sentence)
    }
    tensors["lengths"] = np.array([(len(s.source), len(s.output)) for s in sentences], np.int32)
    write_whole(path, safetensors.numpy.save(tensors, {"format_version": str(FORMAT_VERSION)}))


def _open_shard(path: Path) -> safetensors.safe_open:
    with explained(f"{path} is damaged; delete it to distil it again"):
        shard = safetensors.safe_open(path, framework="numpy")
        check_version(int(shard.metadata()["format_version"]), FORMAT_VERSION, path)
    return shard


class Corpus:
    """Maps the shards, and reads states only as batches need them."""

    def __init__(self, paths: Sequence[Path], start_token: int):
        self._start_token = start_token
        self._shards = [_open_shard(path) for path in paths]
        lengths = [shard.get_tensor("lengths") for shard in self._shards]
        self._lengths = np.concatenate(lengths)
        self._ends = np.concatenate([part.cumsum(axis=0) for part in lengths])
        self._shard_of = np.repeat(np.arange(len(paths)), [len(part) for part in lengths])
        self._buckets = np.array([bucket(length) for length in self._lengths[:, 0]])

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> Sentence:
        shard, ends = self._shards[self._shard_of[index]], self._ends[index]
        source, output = map(slice, (ends - self._lengths[index]).tolist(), ends.tolist())
        spans = {"source": source, "memory": source, "output": output, "states": output}
        return Sentence(**{name: shard.get_slice(name)[span] for name, span in spans.items()})

    def frequent_tokens(self, most: int) -> np.ndarray:
        outputs = np.concatenate([shard.get_tensor("output") for shard in self._shards])
        ids, counts = np.unique(outputs, return_counts=True)
        return ids[np.argsort(-counts, kind="stable")[:most]]

    def sample(self, random: np.random.Generator, size: int, blocks: int, k: int) -> Batch:
        """Sentences of one source bucket, drawn so that all output tokens are equally likely."""
        weights = self._lengths[:, 1]
        slots = random.choice(self._buckets, p=weights / weights.sum())
        weights = weights * (self._buckets == slots)
        rows = []
        for index in random.choice(len(self), size, p=weights / weights.sum()):
            sentence = self[index]
            cursor = np.resize(random.permutation(len(sentence.output)), blocks)
            tokens = np.concatenate([[self._start_token] * 2, sentence.output, [-1] * k])
            rows.append(
                (
                    np.pad(sentence.memory, ((0, slots - len(sentence.memory)), (0, 0))),
                    len(sentence.memory),
                    cursor,
                    sentence.states[cursor - 1],  # the network ignores it at cursor 0
                    tokens[cursor[:, None] + np.arange(2 + k)],
                )
            )
        return Batch(*(np.stack(column) for column in zip(*rows, strict=True)))
