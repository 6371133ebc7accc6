"""Picks a tree from a lattice, with no loop over its depth.

A lattice has C candidates for each of D places, and the chance of each one after each candidate of
the place before. The best tree holds the likeliest paths through it. There are too many to list, so
this scores only those that seldom stray from the likeliest successor, and all of them at once.
"""

import functools
import heapq
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specdec_jax.drafters.protocol import NO_GUESS, Tree

CANDIDATES = 16  # for each place
_PATHS_FOR_A_DRAFT = 16  # that are scored
_FEW = 2048  # values that are ranked by comparing all pairs, which needs no sort


def highest(values: Array, count: int) -> Array:
    """The places of the `count` highest along the last axis, best first; the earlier in a tie."""
    size = values.shape[-1]
    if size > _FEW:
        return jax.lax.top_k(values, count)[1]
    places, own, other = jnp.arange(size, dtype=jnp.int32), values[..., None], values[..., None, :]
    ranks = ((other > own) | ((other == own) & (places < places[:, None]))).sum(-1, dtype=jnp.int32)
    return jnp.where(ranks[..., None, :] == jnp.arange(count)[:, None], places, 0).max(axis=-1)


def best_tree(tokens: Array, log_chances: Array, size: int) -> Tree:
    """`tokens[B, D, C]` are the candidates, and `log_chances[B, D, C, C]` go from one to the next.

    At the first place, only row 0 of the chances counts: it follows the last settled token.
    """
    rows, depth, count = tokens.shape
    choices, parents = _paths(depth, count, _PATHS_FOR_A_DRAFT * (size + 1))
    successors = highest(log_chances, count)
    chances = jnp.take_along_axis(log_chances, successors, axis=3, mode="clip").clip(max=0)

    def at(table: Array, place: int, index: Array) -> Array:
        return jnp.take_along_axis(table[:, place].reshape(rows, -1), index, axis=1, mode="clip")

    # Each path is followed by itself, so a compiler makes one kernel of these few look-ups.
    candidate = last = jnp.zeros((rows, len(parents)), jnp.int32)
    total = jnp.zeros(candidate.shape, jnp.float32)
    for place, choice in enumerate(choices.T):
        link = candidate * count + choice.clip(0)
        total += jnp.where(choice >= 0, at(chances, place, link), 0)
        candidate = at(successors, place, link)
        last = jnp.where(choice >= 0, place * count + candidate, last)

    # A path is no likelier than its parent and comes after it, so the best paths form a tree.
    chosen = highest(total, min(size, len(parents)))
    last, total = (jnp.take_along_axis(part, chosen, axis=1, mode="clip") for part in (last, total))
    drafts = jnp.take_along_axis(tokens.reshape(rows, -1), last, axis=1, mode="clip")
    is_parent = jnp.asarray(parents)[chosen][:, :, None] == chosen[:, None]
    nodes = jnp.where(is_parent, jnp.arange(chosen.shape[1], dtype=jnp.int32) + 1, 0).max(axis=2)
    spare = ((0, 0), (0, size - chosen.shape[1]))
    drafts = jnp.pad(jnp.where(total > -jnp.inf, drafts, NO_GUESS), spare, constant_values=NO_GUESS)
    return Tree(drafts, jnp.pad(nodes, spare), depth)


@functools.cache
def _paths(depth: int, count: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The paths that are usually likeliest, and each one's parent among them, or -1.

    A path is the rank of the successor that it takes at each place, padded with -1. By Zipf's law
    the successor of rank r is about 1 / (r + 1) as likely as the first.
    """
    found: dict[tuple[int, ...], int] = {(): -1}
    waiting: list[tuple[float, tuple[int, ...]]] = [
        (math.log(rank + 1), (rank,)) for rank in range(count)
    ]
    while waiting and len(found) <= most:
        cost, path = heapq.heappop(waiting)
        found[path] = len(found) - 1
        for rank in range(count if len(path) < depth else 0):
            heapq.heappush(waiting, (cost + 0.15 + math.log(rank + 1), (*path, rank)))
    paths = list(found)[1:]
    choices = np.array([(*path, *[-1] * (depth - len(path))) for path in paths], np.int32)
    return choices, np.array([found[path[:-1]] for path in paths], np.int32)
