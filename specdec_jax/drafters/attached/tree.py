"""The attached drafter's tree. It takes three passes, however deep it is.

In two of them the tree's head proposes several times as many paths as are wanted. It knows only one
token before each, so it ranks them badly. In the third the chain's head reads all those paths at
once. Its chances decide which of them stay, and add one more token to them.
"""

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters import lattice
from specdec_jax.drafters.attached.network import RECENT, guesses
from specdec_jax.drafters.attached.scorer import Scorer
from specdec_jax.drafters.protocol import NO_GUESS, Tree
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.network import Network
from specdec_jax.models.sublayers import all_live

_PROPOSALS_FOR_A_DRAFT, _SUCCESSORS = 4, 8
# A GPU finds the 16 best scores in one kernel, and sorts for more. So the scores are dealt into
# groups, and each group gives a place that many candidates.
_GROUPS = 4
# Where the text is easy, the heads can guess places past the block, from its last one's state.
_PAST_THE_BLOCK = 2


def draft_tree(scorer: Scorer, verifier: Network, recent: Array, hidden: Array, size: int) -> Tree:
    """From the `recent[B, 1, RECENT]` tokens, and the block's `hidden[B, 1, k, width]` states."""
    count = _PROPOSALS_FOR_A_DRAFT * (size + 1) - 1
    hidden = jnp.concatenate([hidden, *[hidden[:, :, -1:]] * _PAST_THE_BLOCK], axis=2)
    paths = _proposals(scorer, verifier, recent, hidden[:, :, :-1], count, _group_size(size))
    paths = jnp.pad(paths, ((0, 0), (1, 0), (0, 1)), constant_values=NO_GUESS)
    return lattice.extended(paths, *_successors(scorer, verifier, recent, hidden, paths), size)


def _group_size(tree_size: int) -> int:
    """Returns the candidates that each group gives a place: 2 for a tree of 7, and 16 from 22 on.

    Scoring what follows each candidate is most of a tree's arithmetic, and a small tree uses few.
    """
    return min(max((tree_size + 1) ** 2 // 32, 1), lattice.CANDIDATES)


def _proposals(
    scorer: Scorer,
    verifier: Network,
    recent: Array,
    hidden: Array,
    size: int,
    group_size: int,
) -> Array:
    (network, _, reading), (rows, _, depth, _) = scorer, hidden.shape
    assert network.tree
    places = network.tree.places(hidden, reading.for_tree)
    alone = scorer.scores(places[1][:, 0], guesses(reading, recent, depth))
    tokens = scorer.tokens(_candidates(alone, group_size))
    count = tokens.shape[2]

    before = tokens[:, :-1].reshape(rows, -1).clip(0)
    embedded = network.embed(verifier, before).reshape(rows, 1, depth - 1, count, -1)
    x = network.tree.links(places, embedded, reading.for_tree)
    linked = scorer.scores(x, guesses(reading, before[:, :, None]))
    scores = jnp.concatenate([alone[:, :1].repeat(count, axis=1), linked], axis=1)
    following = scorer.likeliest(scores.reshape(rows, depth, count, -1), lattice.CANDIDATES)
    return lattice.likeliest_paths(tokens, _log_chances(tokens[:, :, None], *following), size)


def _candidates(scores: Array, group_size: int) -> Array:
    """`[B, T, C]`: for each place, nearly the best of `scores[B, T, n]`."""
    spare = -scores.shape[2] % _GROUPS
    scores = jnp.pad(scores, ((0, 0), (0, 0), (0, spare)), constant_values=-jnp.inf)
    groups = scores.reshape(*scores.shape[:2], -1, _GROUPS).swapaxes(2, 3)
    within = jax.lax.top_k(groups, min(group_size, groups.shape[3]))[1]
    return (within * _GROUPS + jnp.arange(_GROUPS)[:, None]).reshape(*scores.shape[:2], -1)


def _successors(
    scorer: Scorer, verifier: Network, recent: Array, hidden: Array, paths: Array
) -> tuple[Array, Array]:
    """The likeliest tokens after each path, and their log-chances."""
    (network, _, reading), depths = scorer, lattice.depths_of(paths)
    text = jnp.concatenate([recent.repeat(paths.shape[1], axis=1), paths], axis=2)
    recent = jnp.take_along_axis(text, depths[..., None] + jnp.arange(RECENT), 2, mode="clip")
    pairs = network.embed(verifier, recent[:, :, -2:].reshape(len(paths), -1))
    own = jnp.take_along_axis(hidden, depths[:, None, :, None], axis=2, mode="clip")
    span = Span(0 * depths[:, 0], all_live(paths), depths, lattice.ancestry(paths))
    x, _ = network.head(reading, own, pairs.reshape(*own.shape[:3], -1), span=span)
    tokens, chances = scorer.likeliest(scorer.scores(x, guesses(reading, recent)), _SUCCESSORS)
    return tokens, _log_chances(tokens, tokens, chances)


def _log_chances(wanted: Array, tokens: Array, chances: Array) -> Array:
    """Of each of `wanted[..., n]`, given those of `tokens[..., m]`.

    A token may be on the shortlist and in the source too. Its first place among the wanted gets all
    of its chance, and its other places none.
    """
    repeated = jnp.tril(wanted[..., None] == wanted[..., None, :], -1).any(-1)
    total = jnp.where(wanted[..., None] == tokens[..., None, :], chances[..., None, :], 0).sum(-1)
    return jnp.where(repeated | (wanted < 0), -jnp.inf, jnp.log(total))
