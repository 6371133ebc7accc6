"""Draws batches from distilled shards. It keeps counts for each shard, and nothing for a line."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specdec_jax.errors import require
from specdec_jax.training.batch import Batch
from specdec_jax.training.config import TrainConfig
from specdec_jax.training.shards import Sentence, Shard

# 16, 24, 32, 48, ...: finer than in decoding, because training pays for padding in full.
_BUCKETS = np.array([size << shift for shift in range(20) for size in (16, 24)])
_SHARDS_IN_A_BATCH = 8
_MOST_HELD_OUT = 256


class Corpus:
    def __init__(self, paths: Sequence[Path], vocab_size: int, start_token: int, seed: int):
        self._paths, self.start_token = paths, start_token
        self.held_out = self._hold_out(np.random.default_rng(seed))
        held = {sentence.source.tobytes() for sentence in self.held_out}
        self._left_out: list[list[int]] = []  # each shard's rows with a held-out source
        self._tokens = np.zeros((len(paths), len(_BUCKETS)))  # of output, by shard and bucket
        self._longest = np.zeros(2, int)  # source and output
        self._written = np.zeros(vocab_size, int)
        self._copied = np.zeros(vocab_size, int)  # the times that a token was in the source too
        self.lines = 0
        for number, shard in enumerate(map(Shard, paths)):
            sources, outputs = shard.sources(), shard.outputs()
            self._left_out.append([i for i, ids in enumerate(sources) if ids.tobytes() in held])
            weights = self._weights(number, shard)
            np.add.at(self._tokens[number], _buckets(shard), weights)
            self._longest = np.maximum(self._longest, shard.lengths.max(axis=0))
            for source, output in itertools.compress(zip(sources, outputs, strict=True), weights):
                np.add.at(self._written, output, 1)
                np.add.at(self._copied, output, (output[:, None] == source).any(axis=1))
                self.lines += 1
        require(self.lines, "training needs more different lines: all of these are held out")

    def _hold_out(self, random: np.random.Generator) -> list[Sentence]:
        sizes = [len(Shard(path).lengths) for path in self._paths]
        count, starts = min(_MOST_HELD_OUT, max(1, sum(sizes) // 20)), np.cumsum([0, *sizes])
        lines = np.sort(random.choice(sum(sizes), count, replace=False))
        numbers = np.searchsorted(starts, lines, side="right") - 1
        rows = lines - starts[numbers]
        return [Shard(self._paths[number])[row] for number, row in zip(numbers, rows, strict=True)]

    def _weights(self, number: int, shard: Shard) -> np.ndarray:
        weights = shard.lengths[:, 1].copy()
        weights[self._left_out[number]] = 0
        return weights

    def first_sentences(self, most: int) -> list[Sentence]:
        shard = Shard(self._paths[0])
        return [shard[row] for row in range(min(most, len(shard.lengths)))]

    def shortlist(self, most: int, copying: bool) -> np.ndarray:
        """The most frequent tokens. For a drafter that can copy, copies count for little."""
        counts = self._written - 0.95 * copying * self._copied
        return np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts))]

    @property
    def shares(self) -> np.ndarray:
        """Each token's share of the output, never quite zero."""
        return ((self._written + 0.5) / self._written.sum()).astype(np.float32)

    def sample(self, random: np.random.Generator, config: TrainConfig) -> Batch:
        """Sentences of one length bucket, drawn so that all output tokens are equally likely."""
        bucket = _draw(random, self._tokens.sum(axis=0), 1)[0]
        source_slots, output_slots = np.minimum(_BUCKETS[bucket], self._longest).tolist()
        rows = config.batch_size or max(1, config.batch_tokens // max(source_slots, output_slots))
        numbers = np.resize(_draw(random, self._tokens[:, bucket], _SHARDS_IN_A_BATCH), rows)
        sentences = []
        for number, count in collections.Counter(numbers).items():
            shard = Shard(self._paths[number])
            weights = self._weights(number, shard) * (_buckets(shard) == bucket)
            sentences += [shard[row] for row in _draw(random, weights, count)]
        blocks = config.blocks or -(-output_slots // config.SLOTS_FOR_A_BLOCK)
        # Evenly spaced from a random start, so that blocks overlap as little as they can.
        spread = (np.arange(blocks) + random.random((rows, 1))) / blocks
        cursor = (spread * [[len(sentence.output)] for sentence in sentences]).astype(int)
        return Batch.of(sentences, cursor, (source_slots, output_slots), self.start_token)


def _buckets(shard: Shard) -> np.ndarray:
    return np.searchsorted(_BUCKETS, shard.lengths.max(axis=1))


def _draw(random: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    return random.choice(len(weights), count, p=weights / weights.sum())
