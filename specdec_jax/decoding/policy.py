"""How to decode. Its numbers are traced, so changing them compiles nothing."""

import flax.struct

from specdec_jax.decoding.beam import Beam
from specdec_jax.decoding.rules import Rules
from specdec_jax.decoding.sampling import Sampling
from specdec_jax.decoding.spec_verification import Relaxation


@flax.struct.dataclass
class Policy:
    rules: Rules
    relaxation: Relaxation | None = None  # None is exact mode
    k: int = flax.struct.field(pytree_node=False, default=0)  # drafts in each step
    sampling: Sampling | None = None
    beam: Beam | None = None  # if set, beam search runs in the place of the loop
