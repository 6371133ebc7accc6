import jax
import jax.numpy as jnp
import pytest

from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.protocol import NO_GUESS, Progress
from specdec_jax.engine.batching import pad_sources


def draft_after(source, output, k=3, method="draft", *more):
    """Accepts the output a token at a time, and drafts."""
    drafter = CopyDrafter()
    state = drafter.start(None, pad_sources([source], 1), None, 0)
    tokens = jnp.array([[0, *output, 9, 9]])
    for cursor in range(len(output) + 1):
        progress = Progress(tokens, jnp.array([cursor]), jnp.array([False]))
        state = drafter.observe(state, None, progress, progress)
    drafts = getattr(drafter, method)(None, state, progress, k, *more)
    return jax.tree.map(lambda part: part[0].tolist(), drafts)


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ([3, 4, 5, 6, 7, 8], [4], [5, 6, 7]),
        ([3, 4, 5, 3, 4, 6, 7, 8], [5, 3, 4], [6, 7, 8]),  # the longer match
        ([3, 4, 5, 6, 3, 7, 8, 9], [5, 2, 3], [7, 8, 9]),  # the next of two equal ones
        ([3, 4, 5, 6], [6, 3], [4, 5, 6]),  # back, when nothing lies ahead
        ([3, 4, 5], [4], [5, NO_GUESS, NO_GUESS]),  # never the padding
        ([3, 4, 5], [4, 8], [NO_GUESS] * 3),
        ([0, 4, 5], [], [NO_GUESS] * 3),  # the start token is not output
        ([3, 4, 5], [0], [NO_GUESS] * 3),  # nor is padding source
    ],
)
def test_drafts_what_follows_the_best_match(source, output, expected):
    assert draft_after(source, output) == expected


def test_a_tree_has_a_branch_for_each_match_and_one_that_skips_an_edit():
    tree = draft_after([3, 4, 5, 6, 7, 4, 8, 9], [3, 4], 6, "draft_tree")
    assert (tree.tokens[:5], tree.parents) == ([5, 6, 7, 8, 9], [0, 1, 2, 0, 4, 0])
    assert draft_after([3, 4, 5, 6, 7], [3, 4, 2], 2, "draft_tree").tokens == [6, 7]


def test_it_drafts_from_one_matching_token_only_in_an_output_that_copies():
    source = [*range(10, 30), 3, 4, 5]
    assert draft_after(source, [*range(10, 22), 3], 2, "draft_likely", 0.3) == [4, 5]
    assert draft_after(source, [*range(40, 52), 3], 2, "draft_likely", 0.3) == [NO_GUESS] * 2
