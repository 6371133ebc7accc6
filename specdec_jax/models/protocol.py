"""What the decoding loop needs from a verifier.

Shapes: B sequences in the batch, S source positions, T positions in a block, V tokens. `live[B]` is
the number of positions to compute at the start of each sequence; the others are padding.
"""

from typing import Any, Protocol, runtime_checkable

import flax.struct
from jax import Array

from specdec_jax.kernels.limits import Limits
from specdec_jax.kernels.protocol import Kernels, Normalization, Span


@flax.struct.dataclass
class Source:
    """A batch of token ids, padded on the right. The same type is used for given outputs.

    The loop itself reads only `lengths`, so a verifier may put other inputs, such as audio features
    `[B, S, F]`, in `ids`. The `copy` drafter needs tokens.
    """

    ids: Array  # [B, S]
    lengths: Array  # [B]. A source of length 0 only pads the batch, and is not decoded.


@flax.struct.dataclass
class DecoderOutput:
    """The result of one decoder pass. The compiler leaves out any part that nothing reads."""

    logits: Array  # [B, T, V]
    hidden_states: Array  # [B, T, 2 * width]: the middle and last layers' output, for drafters
    head_input: Array | None = None  # [B, T, width]: what the output head reads


class Verifier(Protocol):
    """An encoder-decoder, as a pytree with three pure methods.

    The first axis of every array in its memory and its KV cache must be the batch. These members
    are optional:

    `keep_path(cache, start, path)` turns on trees. `decode` must then place each node at its
    `span.depths`, and let it attend only to the ancestors that `span.sees` marks. After a pass over
    a tree, `keep_path` moves the cache's slot `start + path[:, i]` to slot `start + i`, where
    `start` is `[B]` and `path` is `[B, depth + 1]`. Without it, a chain replaces any tree.

    `as_output(ids)` maps source tokens to the output's vocabulary, for a model that has two.

    `max_positions` and `source_vocab_size` let the loop notice a sequence that is too long for the
    model, or a source token that it lacks.

    `drops_overflow = True` promises that `decode` ignores the positions of a block that lie past
    the end of the cache. Without it, the cache is made long enough for every block.
    """

    @property
    def vocab_size(self) -> int: ...

    def encode(self, source: Source) -> Any:
        """Runs the encoder, and returns its output (the memory) as any pytree."""

    def new_cache(self, memory: Any, source_lengths: Array, slots: int) -> Any:
        """Returns an empty KV cache for `slots` positions, with all that `decode` needs."""

    def decode(self, cache: Any, tokens: Array, span: Span) -> tuple[Array | DecoderOutput, Any]:
        """Runs the decoder over `tokens[B, T]`, which stand at positions `span.start[B]` onward.

        Each sequence has its own start. A token must attend to no later position, because the
        cache may hold rejected drafts there.

        Returns:
            The logits `[B, T, V]` of the token after each one, or a `DecoderOutput` that holds
            them, and the cache with this block written in.
        """


@runtime_checkable
class OptimizedVerifier(Verifier, Protocol):
    """A verifier with faster forms of what the loop would otherwise do in a general way."""

    kernels: Kernels

    @property
    def slot_bytes(self) -> int:
        """The bytes that one position of one sequence takes in the KV cache."""

    def new_cache(
        self, memory: Array, source_lengths: Array, slots: int, source_slots: int = 0
    ) -> Any:
        """Returns an empty KV cache that also has room for `source_slots` source positions.

        If `slots` is 0, nothing is kept, and a block attends only to itself and the source.
        """

    def empty_cache(self, batch: int, slots: int, source_slots: int) -> Any:
        """Returns a cache of this size that holds no source either."""

    def copy_sequences(
        self, cache: Any, other: Any, rows: Array, places: Array, filled: Array
    ) -> Any:
        """Copies the sequences at the batch indices `rows` of `other` to the indices `places`.

        `other` may have fewer slots. Only the first `filled` slots of each sequence are needed.
        """

    def logits(self, head_input: Array, live: Array) -> Array:
        """Applies the output head."""

    def top_tokens(
        self, head_input: Array, limits: Limits, live: Array, count: int, normalize: Normalization
    ) -> tuple[Array, Array]:
        """Does what `Kernels.top_tokens` does, with this model's output head."""

    def log_probabilities(self, head_input: Array, tokens: Array, live: Array) -> Array:
        """Does what `Kernels.log_probabilities` does, with this model's output head."""
