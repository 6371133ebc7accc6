"""A step's block: the last accepted token, and the drafts that grow from it as a tree.

A chain is the tree with one branch. Its shape is known when compiling, so it needs no look-ups.

        tokens    Das  Haus  Gebäude  ist  war        Das ─┬─ Haus ─┬─ ist
        parents    0    0      0       1    1              │        └─ war
        depths     0    1      1       2    2              └─ Gebäude
"""

import flax.struct
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.protocol import NO_GUESS, Progress, Tree
from specdec_jax.kernels.protocol import Span


@flax.struct.dataclass
class Block:
    """The T nodes that the verifier reads in one pass, for each of B sequences."""

    tokens: Array  # [B, T]: node 0 is the last accepted token; NO_GUESS marks a draft not offered
    depth: int = flax.struct.field(pytree_node=False)  # the most drafts on one path
    # The other fields are None for a chain.
    parents: Array | None = None  # [B, T]
    depths: Array | None = None  # [B, T]
    sees: Array | None = None  # [B, T, T]: each node's ancestors, and itself

    @classmethod
    def chain(cls, last: Array, drafts: Array, vocab_size: int) -> "Block":
        """Makes a chain from the `last[B, 1]` accepted token and `drafts[B, k]`.

        A draft that is not in the vocabulary ends the chain: it and the later ones become NO_GUESS.
        """
        positions = jnp.arange(drafts.shape[1])
        is_invalid = (drafts < 0) | (drafts >= vocab_size)
        from_invalid_on = (is_invalid[:, None] & (positions <= positions[:, None])).any(axis=2)
        drafts = jnp.where(from_invalid_on, NO_GUESS, drafts)
        return cls(jnp.concatenate([last, drafts], axis=1, dtype=jnp.int32), drafts.shape[1])

    @classmethod
    def tree(cls, last: Array, drafts: Tree, vocab_size: int) -> "Block":
        """Makes a tree whose root is the `last[B, 1]` accepted token.

        A draft becomes NO_GUESS if it is not in the vocabulary, does not come after its parent, or
        lies deeper than the tree's stated depth.
        """
        tokens = jnp.concatenate([last, drafts.tokens], axis=1, dtype=jnp.int32)
        nodes = jnp.arange(tokens.shape[1])
        given = jnp.pad(drafts.parents, ((0, 0), (1, 0)))
        follows = (given >= 0) & (given < nodes)
        parents = jnp.where(follows, given, 0).astype(jnp.int32)
        depth = min(drafts.depth, drafts.tokens.shape[1])
        # Each node sees itself, and each turn of the loop adds one more of its ancestors.
        sees, ancestor = nodes[:, None] == nodes, parents
        for _ in range(depth):
            sees |= ancestor[:, :, None] == nodes
            ancestor = jnp.take_along_axis(parents, ancestor, axis=1, mode="clip")
        offered = (nodes == 0) | (follows & sees[:, :, 0] & (tokens >= 0) & (tokens < vocab_size))
        depths = sees.sum(axis=2, dtype=jnp.int32) - 1
        return cls(jnp.where(offered, tokens, NO_GUESS), depth, parents, depths, sees)

    def beside(self, other: "Block") -> "Block":
        """Returns one block with the nodes of two chains, and so with two roots.

        The nodes that are offered come first, because the CPU kernels skip only a block's end.
        """
        tokens = jnp.concatenate([self.tokens, other.tokens], axis=1)
        order = jnp.argsort(tokens == NO_GUESS, axis=1, stable=True).astype(jnp.int32)
        is_other = order > self.depth
        depths = jnp.where(is_other, order - self.depth - 1, order)
        in_one_chain = is_other[:, :, None] == is_other[:, None]
        is_parent = in_one_chain & (depths[:, None] == (depths[:, :, None] - 1).clip(0))
        return Block(
            tokens=gather_along(tokens, order),
            depth=max(self.depth, other.depth),
            parents=jnp.argmax(is_parent, axis=2).astype(jnp.int32),
            depths=depths,
            sees=in_one_chain & (depths[:, None] <= depths[:, :, None]),
        )

    def span(self, cursor: Array, tokens_left: Array) -> Span:
        """Returns the block's place in the KV cache, and how many of its nodes must be computed.

        A node is not needed if it is not offered, or if it lies past its output's `tokens_left[B]`.
        """
        nodes = jnp.arange(self.tokens.shape[1], dtype=jnp.int32)
        depths = nodes if self.depths is None else self.depths
        needed = (self.tokens >= 0) & (depths < tokens_left[:, None])
        return Span(cursor, jnp.where(needed, nodes + 1, 0).max(axis=1), self.depths, self.sees)

    def of_parents(self, values: Array) -> Array:
        """Returns `[B, T - 1, ...]`: for each draft, its parent's entry in `values[B, T, ...]`."""
        if self.parents is None:
            return values[:, :-1]
        return gather_along(values, self.parents[:, 1:])

    def paths(self, progress: Progress) -> Array:
        """Returns `[B, T, slots]`: the accepted tokens, and then the drafts up to each node.

        For a chain the shape is `[B, 1, slots]`, because each node's path is a prefix of one list.
        """
        tokens = self.tokens.clip(0)
        if self.sees is None or self.depths is None:
            return write_at(progress.tokens, tokens[:, 1:], progress.cursor + 1)[:, None]
        on_the_way = self.sees[..., None] & (
            self.depths[:, None, :, None] == jnp.arange(self.depth + 1)
        )
        by_depth = jnp.where(on_the_way, tokens[:, None, :, None], 0).sum(axis=2, dtype=jnp.int32)
        depth = (jnp.arange(progress.tokens.shape[1]) - progress.cursor[:, None])[:, None]
        drafted = jnp.take_along_axis(by_depth, depth.clip(0), axis=2, mode="clip")
        return jnp.where(depth >= 0, drafted, progress.tokens[:, None])


def gather_along(values: Array, nodes: Array) -> Array:
    """Returns `[B, n, ...]`: the entries of `values[B, T, ...]` at the indices `nodes[B, n]`."""
    nodes = jnp.expand_dims(nodes, range(2, values.ndim))
    return jnp.take_along_axis(values, nodes, axis=1, mode="clip")


def write_at(buffer: Array, values: Array, start: Array) -> Array:
    """Returns `buffer[B, slots]` with `values[B, n]` from `start[B]` on. Overflow is dropped."""
    # Comparing and summing fuses with the work around it, and a TPU scatters slowly.
    positions = start[:, None] + jnp.arange(values.shape[1])
    hits = positions[:, :, None] == jnp.arange(buffer.shape[1])
    placed = jnp.where(hits, values[:, :, None], 0).sum(1, dtype=buffer.dtype)
    return jnp.where(hits.any(1), placed, buffer)
