"""Tests a verifier against the contract in `models/protocol.py`."""

import jax.numpy as jnp

from specdec_jax.errors import require
from specdec_jax.functional.checks import check_batch
from specdec_jax.functional.policies import Policy
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Source, Verifier
from specdec_jax.models.verifiers import run_decoder


def check_verifier(verifier: Verifier, source: Source, policy: Policy) -> None:
    """Raises a `SpecDecError` if rejected drafts change the verifier's logits."""
    source = check_batch(source, "source")
    cache = verifier.new_cache(verifier.encode(source), source.lengths, 8)
    tokens = jnp.full((len(source.lengths), 4), policy.rules.start_token)
    span = Span.leading(jnp.full(len(tokens), 4))
    expected = run_decoder(verifier, cache, tokens, span)[0].logits
    cache = run_decoder(verifier, cache, (tokens + 1) % verifier.vocab_size, span)[1]
    logits = run_decoder(verifier, cache, tokens, span)[0].logits
    require(
        jnp.allclose(logits, expected),
        "rejected drafts change the verifier's logits; write each block at span.positions",
    )
