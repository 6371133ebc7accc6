"""Uses a plain Flax encoder-decoder, with a KV cache of its own, and trains a drafter for it.

The model learns a toy translation in a few seconds: each word becomes another word, and every third
word gets an ending. No output token is in the source, so the `copy` drafter saves next to nothing.
A trained drafter does far better. It all takes about a minute on a CPU.
"""

import tempfile
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import specdec_jax
from specdec_jax import functional as F

START, END, WORDS, ENDINGS = 0, 1, 20, 4
VOCAB = 2 + 2 * WORDS + ENDINGS  # The source's words, the target's words, and the endings.
LONGEST_SOURCE, MAX_NEW_TOKENS = 16, 24
WIDTH, HEADS = 32, 2


class Attention(nn.Module):
    """Keys and values are projected apart from the attention itself, so that they can be cached."""

    def setup(self) -> None:
        self.query = nn.DenseGeneral((HEADS, WIDTH // HEADS))
        self.key_value = nn.DenseGeneral((2, HEADS, WIDTH // HEADS))
        self.out = nn.DenseGeneral(WIDTH, axis=(-2, -1))

    def project(self, x: Array) -> Array:
        """Returns the keys and values `[B, T, 2, heads, size]` of `x[B, T, width]`."""
        return self.key_value(x)

    def __call__(self, x: Array, kv: Array, mask: Array) -> Array:
        """Attends from `x[B, T, width]` to the slots of `kv` that `mask[B, T, slots]` marks."""
        keys, values = kv[:, :, 0], kv[:, :, 1]
        return self.out(nn.dot_product_attention(self.query(x), keys, values, mask=mask[:, None]))


@flax.struct.dataclass
class Cache:
    """It has no index of its own, because the loop says where each block stands."""

    own: Array  # [B, slots, 2, heads, size]: the keys and values of the output so far
    cross: Array  # [B, S, 2, heads, size]: those of the source, which are computed once
    source_mask: Array  # [B, 1, S]


def padding_mask(lengths: Array, size: int) -> Array:
    return jnp.arange(size) < lengths[:, None, None]


class Model(nn.Module):
    """It has one encoder layer and one decoder layer, each of attention alone."""

    def setup(self) -> None:
        self.embed, self.place = nn.Embed(VOCAB, WIDTH), nn.Embed(MAX_NEW_TOKENS, WIDTH)
        self.encoder, self.own, self.cross = Attention(), Attention(), Attention()
        self.norm, self.head = nn.LayerNorm(), nn.Dense(VOCAB)

    def inputs(self, tokens: Array, positions: Array) -> Array:
        # Drafts may lie past the cap on new tokens, and so past the table of positions.
        return self.embed(tokens) + self.place(positions.clip(max=MAX_NEW_TOKENS - 1))

    def encode(self, source: F.Source) -> Array:
        size = source.ids.shape[1]
        x = self.inputs(source.ids, jnp.arange(size))
        return x + self.encoder(x, self.encoder.project(x), padding_mask(source.lengths, size))

    def new_cache(self, memory: Array, source_lengths: Array, slots: int) -> Cache:
        cross = self.cross.project(memory)
        own = jnp.zeros((len(memory), slots, *cross.shape[2:]))
        return Cache(own, cross, padding_mask(source_lengths, memory.shape[1]))

    def decode(self, cache: Cache, tokens: Array, positions: Array) -> tuple[Array, Cache]:
        """Returns the logits after `tokens[B, T]`, which stand at `positions[B, T]`."""
        x = self.inputs(tokens, positions)
        # Writing at the positions replaces any rejected drafts, and the mask hides the later ones.
        own = cache.own.at[jnp.arange(len(x))[:, None], positions].set(self.own.project(x))
        x += self.own(x, own, jnp.arange(own.shape[1]) <= positions[:, :, None])
        x += self.cross(x, cache.cross, cache.source_mask)
        return self.head(self.norm(x)), cache.replace(own=own)

    def __call__(self, source: F.Source, tokens: Array) -> Array:
        cache = self.new_cache(self.encode(source), source.lengths, tokens.shape[1])
        return self.decode(cache, tokens, jnp.indices(tokens.shape)[1])[0]


@flax.struct.dataclass
class Verifier:
    """A pytree with `vocab_size` and three methods is all that the loop needs."""

    params: Any
    vocab_size = VOCAB

    def encode(self, source: F.Source) -> Array:
        return Model().apply(self.params, source, method="encode")

    def new_cache(self, memory: Array, source_lengths: Array, slots: int) -> Cache:
        return Model().apply(self.params, memory, source_lengths, slots, method="new_cache")

    def decode(self, cache: Cache, tokens: Array, span: F.Span) -> tuple[Array, Cache]:
        positions = span.positions(tokens.shape[1])
        return Model().apply(self.params, cache, tokens, positions, method="decode")


def random_sentences(random: np.random.Generator, count: int) -> list[list[int]]:
    lengths = random.integers(6, LONGEST_SOURCE, count)
    return [[*random.integers(2, 2 + WORDS, length).tolist(), END] for length in lengths]


def translation(sentence: list[int]) -> list[int]:
    output = []
    for index, word in enumerate(sentence[:-1]):
        output.append(word + WORDS)
        if index % 3 == 2:
            output.append(2 + 2 * WORDS + word % ENDINGS)
    return [*output, END]


def padded(rows: list[list[int]], size: int) -> F.Source:
    ids = np.array([row + [0] * (size - len(row)) for row in rows])
    return F.Source(ids, np.array([len(row) for row in rows]))


def random_pairs(random: np.random.Generator, count: int) -> tuple[F.Source, F.Source]:
    sentences = random_sentences(random, count)
    translations = [translation(sentence) for sentence in sentences]
    return padded(sentences, LONGEST_SOURCE), padded(translations, MAX_NEW_TOKENS)


policy = F.policy(start_token=START, end_tokens=END, max_new_tokens=MAX_NEW_TOKENS, block_size=5)
optimizer = optax.adam(1e-2)


@jax.jit
def train_step(
    verifier: Verifier, moments: optax.OptState, source: F.Source, target: F.Source
) -> tuple[Verifier, optax.OptState]:
    def loss(verifier: Verifier) -> Array:
        return -F.score(verifier, source, target, policy).mean()

    updates, moments = optimizer.update(jax.grad(loss)(verifier), moments)
    return optax.apply_updates(verifier, updates), moments


random = np.random.default_rng(0)
source, target = random_pairs(random, 16)
verifier = Verifier(jax.jit(Model().init)(jax.random.key(0), source, target.ids))
moments = optimizer.init(verifier)
for _ in range(300):
    verifier, moments = train_step(verifier, moments, *random_pairs(random, 32))

# A cache that is wrong gives wrong text and no error, so check a new verifier once.
F.check_verifier(verifier, source, policy)

greedy = F.generate(verifier, None, source, policy)
print(f"greedy: {(greedy.ids == target.ids).all(axis=1).sum()} of 16 translations are right")

# A SpecDec adds batching, files, tuning and training. With no tokenizer, its sources are token ids.
model = specdec_jax.SpecDec.from_parts(
    verifier, start_token=START, end_tokens=END, max_new_tokens=MAX_NEW_TOKENS
)
with tempfile.TemporaryDirectory() as folder:
    small = {"width": 32, "heads": 2, "mlp_dim": 64, "block_size": 5, "tree_depth": 0}
    short = {"steps": 150, "batch_tokens": 512, "learning_rate": 0.02, "evaluations": 1}
    sources = random_sentences(random, 1000)
    specdec_jax.train(model=model, input=sources, output=folder, timing_seconds=0, **small, **short)
    models = {"copy": model, "trained": model.replace(drafter=folder)}

greedy_ids = [ids[:length].tolist() for ids, length in zip(greedy.ids, greedy.lengths, strict=True)]
for name, drafted in models.items():
    results = drafted.generate(source, block_size=5)
    same = [result.ids for result in results] == greedy_ids
    gain = greedy.lengths.sum() / sum(result.steps for result in results)
    print(f"{name}: same as greedy: {same}, {gain:.2f} tokens per step")
