"""Uses a plain Flax encoder-decoder as the verifier, first with no KV cache and then with one.

The model learns for a few seconds to copy its source, so the `copy` drafter saves many steps.
"""

from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax import Array

from specdec_jax import functional as F

START, END, VOCAB, POSITIONS, WIDTH, HEADS = 0, 1, 40, 32, 32, 2


class Model(nn.Module):
    """It has one encoder layer and one decoder layer, each of attention alone."""

    def setup(self) -> None:
        self.embed, self.place = nn.Embed(VOCAB, WIDTH), nn.Embed(POSITIONS, WIDTH)
        self.encoder, self.own, self.cross = (nn.MultiHeadAttention(HEADS) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(), nn.Dense(VOCAB)

    def inputs(self, tokens: Array, positions: Array) -> Array:
        # Drafts may lie past the cap on new tokens, and so past the table of positions.
        return self.embed(tokens) + self.place(positions.clip(max=POSITIONS - 1))

    def encode(self, source: F.Source) -> tuple[Array, Array]:
        positions = jnp.arange(source.ids.shape[1])
        x, mask = (
            self.inputs(source.ids, positions),
            positions < source.lengths[:, None, None, None],
        )
        return x + self.encoder(x, mask=mask), mask

    def decode(self, x: Array, positions: Array, seen: Array, memory: tuple[Array, Array]) -> Array:
        """Returns logits for `x[B, T]` at `positions[B, T]`. `seen` has every position's input."""
        x += self.own(x, seen, mask=jnp.arange(seen.shape[1]) <= positions[:, None, :, None])
        x += self.cross(x, memory[0], mask=memory[1])
        return self.head(self.norm(x))

    def __call__(self, source: F.Source, tokens: Array) -> Array:
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        x = self.inputs(tokens, positions)
        return self.decode(x, positions, x, self.encode(source))


@flax.struct.dataclass
class CachedVerifier:
    """The three methods of `F.Verifier`. Its cache keeps the inputs of earlier positions."""

    params: Any
    vocab_size = VOCAB

    def encode(self, source: F.Source) -> Any:
        return Model().apply(self.params, source, method="encode")

    def new_cache(self, memory: Any, source_lengths: Array, slots: int) -> Any:
        return memory, jnp.zeros((len(source_lengths), slots, WIDTH))

    def decode(self, cache: Any, tokens: Array, span: F.Span) -> tuple[Any, Any]:
        (memory, seen), positions = cache, span.positions(tokens.shape[1])
        x = Model().apply(self.params, tokens, positions, method="inputs")
        seen = seen.at[jnp.arange(len(seen))[:, None], positions].set(x)
        return Model().apply(self.params, x, positions, seen, memory, method="decode"), (
            memory,
            seen,
        )


def random_source(key: Array, batch: int) -> F.Source:
    ids = jax.random.randint(key, (batch, 12), 2, VOCAB).at[:, -1].set(END)
    return F.Source(ids, jnp.full(batch, 12))


policy = F.policy(start_token=START, end_tokens=END, max_new_tokens=16, block_size=5)
optimizer = optax.adam(1e-2)


@jax.jit
def train_step(verifier: F.Verifier, moments: optax.OptState, key: Array) -> tuple[Any, Any]:
    text = random_source(key, 32)
    gradients = jax.grad(lambda verifier: -F.score(verifier, text, text, policy).mean())(verifier)
    updates, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(verifier, updates), moments


source = random_source(jax.random.key(0), 8)
uncached = F.from_logits(Model().apply, Model().init(jax.random.key(1), source, source.ids), VOCAB)
moments = optimizer.init(uncached)
for key in jax.random.split(jax.random.key(2), 200):
    uncached, moments = train_step(uncached, moments, key)

greedy = F.generate(uncached, None, source, policy)
for name, verifier in {"no cache": uncached, "cached": CachedVerifier(uncached.params)}.items():
    output = F.generate(verifier, F.CopyDrafter(), source, policy)
    same, gain = (output.ids == greedy.ids).all(), output.lengths.sum() / output.steps.sum()
    print(f"{name}: same as greedy: {same}, {gain:.2f} tokens per step")
