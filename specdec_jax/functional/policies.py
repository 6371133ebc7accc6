"""How to decode. Its numbers are traced, so changing them compiles nothing."""

from typing import NamedTuple

import flax.struct

from specdec_jax.functional.acceptance import Rule
from specdec_jax.functional.beam import Beam
from specdec_jax.functional.rules import Rules
from specdec_jax.functional.sampling import Sampling


class Drafts(NamedTuple):
    """What the drafter is asked for in each step."""

    size: int = 0  # k for a chain, or the size of a tree
    tree: bool = False
    least_chance: float = 0.0  # a chain may stop where it becomes less likely than this to pass
    depth: int | None = None  # the most drafts on one path of a tree, if the user limits that

    def __str__(self) -> str:
        return f"a tree of {self.size}" if self.tree else f"k={self.size}"


@flax.struct.dataclass
class Policy:
    rules: Rules
    acceptance: Rule | None = None  # None is exact mode
    drafts: Drafts = flax.struct.field(pytree_node=False, default=Drafts())
    sampling: Sampling | None = None
    beam: Beam | None = None  # if set, beam search runs in the place of the loop
    logprobs: bool = flax.struct.field(pytree_node=False, default=False)  # whether they are kept
    scoring: bool = flax.struct.field(pytree_node=False, default=False)  # of given outputs alone
