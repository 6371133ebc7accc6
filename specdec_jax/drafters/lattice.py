"""Picks trees of drafts, with no loop over their depth.

A lattice has C candidates for each of D places, and the chance of each one after each candidate of
the place before. The best tree holds the likeliest paths through it. There are too many to list, so
this scores only those that seldom stray from the likeliest successor, and all of them at once.

Here a tree is `paths[B, N, D]`: the tokens on the way to each node, padded with NO_GUESS. A path
comes after its parent, and a node that is not in use has no tokens.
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
_PATHS_FOR_A_DRAFT = 8  # that are scored
_NEARLY_SURE = -1e-3  # the highest log-chance, so that rounding never puts a node above its parent
_FEW = 2048  # values that an accelerator ranks by comparing all pairs, which needs no sort


def highest(values: Array, count: int) -> Array:
    """The places of the `count` highest along the last axis, best first; the earlier in a tie."""

    def by_sorting(values: Array) -> Array:
        return jax.lax.top_k(values, count)[1]

    if values.shape[-1] > _FEW:
        return by_sorting(values)
    by_pairs = functools.partial(highest_by_pairs, count=count)
    return jax.lax.platform_dependent(values, cpu=by_sorting, default=by_pairs)


def highest_by_pairs(values: Array, count: int) -> Array:
    places = jnp.arange(values.shape[-1], dtype=jnp.int32)
    own, other = values[..., None], values[..., None, :]
    ranks = ((other > own) | ((other == own) & (places < places[:, None]))).sum(-1, dtype=jnp.int32)
    return jnp.where(ranks[..., None, :] == jnp.arange(count)[:, None], places, 0).max(axis=-1)


def likeliest_paths(tokens: Array, log_chances: Array, size: int) -> Array:
    """`tokens[B, D, C]` are the candidates, and `log_chances[B, D, C, C]` go from one to the next.

    At the first place, only row 0 of the chances counts: it follows the last settled token.
    """
    rows, depth, count = tokens.shape
    choices = jnp.asarray(_usual_choices(depth, count, _PATHS_FOR_A_DRAFT * (size + 1)))
    chances, successors = jax.lax.top_k(log_chances.clip(max=0), count)

    def at(table: Array, place: int, index: Array) -> Array:
        return jnp.take_along_axis(table[:, place].reshape(rows, -1), index, axis=1, mode="clip")

    def followed(choices: Array) -> tuple[Array, Array]:
        """Each path is followed by itself, so a compiler makes one kernel of these look-ups."""
        candidate = jnp.zeros((rows, choices.shape[1]), jnp.int32)
        path, total = [], jnp.zeros(candidate.shape, jnp.float32)
        for place, choice in enumerate(jnp.moveaxis(choices, 2, 0)):
            link = candidate * count + choice.clip(0)
            total += jnp.where(choice >= 0, at(chances, place, link), 0)
            candidate = at(successors, place, link)
            path.append(jnp.where(choice >= 0, at(tokens, place, candidate), NO_GUESS))
        return jnp.stack(path, axis=2), total

    # A path is no likelier than its parent and comes after it, so the best paths form a tree.
    chosen = highest(followed(choices[None])[1], min(size, len(choices)))
    paths, totals = followed(choices[chosen])
    paths = jnp.where(totals[..., None] > -jnp.inf, paths, NO_GUESS)
    return jnp.pad(paths, ((0, 0), (0, size - paths.shape[1]), (0, 0)), constant_values=NO_GUESS)


def extended(paths: Array, successors: Array, log_chances: Array, size: int) -> Tree:
    """The tree of the likeliest paths that are one of these with a successor after it.

    `paths[B, N, D]` start with the root's empty one, and none is D long. Each has
    `successors[B, N, R]`, with their `log_chances`.
    """
    rows, _, count = successors.shape
    depths, sees, places = depths_of(paths), ancestry(paths), jnp.arange(paths.shape[2])
    log_chances = log_chances.clip(max=_NEARLY_SURE)

    def of(values: Array, nodes: Array) -> Array:
        return jax.vmap(lambda own, nodes: own.take(nodes, axis=0, mode="clip"))(values, nodes)

    at_depth = sees[:, :, None] & (depths[:, None, None] == places[:, None])
    ancestors = jnp.where(at_depth, jnp.arange(paths.shape[1], dtype=jnp.int32), 0).max(axis=3)
    taken = of(successors, ancestors) == paths[..., None]
    own = jnp.where(taken, of(log_chances, ancestors), -jnp.inf).max(axis=3)
    reaching = jnp.where(sees[:, :, 0], jnp.where(paths >= 0, own, 0).sum(axis=2), -jnp.inf)
    totals = (reaching[..., None] + log_chances).reshape(rows, -1)

    chosen = highest(totals, min(size, totals.shape[1]))
    stems, last = chosen // count, of(successors.reshape(rows, -1), chosen)
    last = jnp.where(of(totals, chosen) > -jnp.inf, last, NO_GUESS)
    # A draft's parent is the draft that spells its stem: the stem's own stem, and its last token.
    end = stems * len(places) + (of(depths, stems) - 1).clip(0)
    before, token = (of(part.reshape(rows, -1), end)[:, :, None] for part in (ancestors, paths))
    is_parent = (before == stems[:, None]) & (token == last[:, None]) & (token >= 0)
    return _tree(last, is_parent, len(places), size)


def depths_of(paths: Array) -> Array:
    return functools.reduce(jnp.add, jnp.moveaxis(paths >= 0, 2, 0).astype(jnp.int32))


def ancestry(paths: Array) -> Array:
    """`[B, N, N]`: each node's ancestors, and itself. Node 0 is the root."""
    nodes, in_use = jnp.arange(paths.shape[1]), paths[:, :, 0] >= 0
    in_use |= nodes == 0
    related = _prefixes(paths) & in_use[:, None] & in_use[:, :, None]
    return related | (nodes[:, None] == nodes)


def tree_of(paths: Array) -> Tree:
    depths = depths_of(paths)
    is_parent = _prefixes(paths) & (depths[:, :, None] == depths[:, None] + 1)
    last = jnp.take_along_axis(paths, (depths - 1).clip(0)[..., None], axis=2, mode="clip")
    return _tree(last[:, :, 0], is_parent & (depths[:, None] > 0), paths.shape[2], paths.shape[1])


def _tree(tokens: Array, is_parent: Array, depth: int, size: int) -> Tree:
    """`is_parent[B, N, N]` marks each draft's parent among the drafts, if that is not the root."""
    nodes, spare = jnp.arange(tokens.shape[1], dtype=jnp.int32) + 1, size - tokens.shape[1]
    parents = jnp.pad(jnp.where(is_parent, nodes, 0).max(axis=2), ((0, 0), (0, spare)))
    return Tree(jnp.pad(tokens, ((0, 0), (0, spare)), constant_values=NO_GUESS), parents, depth)


def _prefixes(paths: Array) -> Array:
    """`[B, N, N]`: the paths that each one starts with. With no reduction it takes no kernel."""
    same = (paths[:, :, None] == paths[:, None]) | (paths[:, None] < 0)
    return functools.reduce(jnp.logical_and, jnp.moveaxis(same, 3, 0))


@functools.cache
def _usual_choices(depth: int, count: int, most: int) -> np.ndarray:
    """The paths that are usually likeliest, as the rank of the successor at each place, or -1.

    By Zipf's law the successor of rank r is about 1 / (r + 1) as likely as the first.
    """
    found: list[tuple[int, ...]] = []
    waiting: list[tuple[float, tuple[int, ...]]] = [(0, ())]
    while waiting and len(found) <= most:
        cost, path = heapq.heappop(waiting)
        found.append(path)
        for rank in range(count if len(path) < depth else 0):
            heapq.heappush(waiting, (cost + 0.15 + math.log(rank + 1), (*path, rank)))
    return np.array([(*path, *[-1] * (depth - len(path))) for path in found[1:]], np.int32)
