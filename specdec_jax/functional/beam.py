"""Beam search, which ranks and stops as transformers does."""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.functional.rules import Prefixes, Rules, among, apply_rules
from specdec_jax.functional.target import read_target
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.protocol import Source
from specdec_jax.models.transformer import Cache, EncoderDecoder


@flax.struct.dataclass
class Beam:
    """A finished output ranks by its log-probability over `length ** length_penalty`."""

    size: int = flax.struct.field(pytree_node=False)
    length_penalty: float = 1.0
    # "full", "likely" or "never", for transformers' True, False and "never".
    early_stopping: str = flax.struct.field(pytree_node=False, default="likely")
    renormalize: bool = flax.struct.field(pytree_node=False, default=False)  # after the rules
    returned: int = flax.struct.field(
        pytree_node=False, default=1
    )  # the best outputs that it gives


@flax.struct.dataclass
class Hypotheses:
    tokens: Array  # [B, n, 1 + slots]: the start token, then the output
    lengths: Array  # [B, n]
    scores: Array  # [B, n]; -inf marks an empty place
    logprobs: Array | None  # [B, n, slots], if they are asked for

    def pick(self, indices: Array) -> "Hypotheses":
        return jax.tree.map(lambda part: part[jnp.arange(len(part))[:, None], indices], self)


@flax.struct.dataclass
class _Search:
    running: Hypotheses
    finished: Hypotheses
    done: Array  # [B]
    steps: Array  # [B]
    given: Array  # [B]: the tokens of the target, which count for nothing in a score
    cache: Cache  # of B * n rows


def beam_search(
    verifier: EncoderDecoder,
    cache: Cache,
    target: Source,
    rules: Rules,
    beam: Beam,
    slots: int,
    keeps_logprobs: bool = False,
) -> tuple[Hypotheses, Array]:
    """Each source's best outputs, which start with its target, and the steps that they took.

    The cache is empty, with `slots` that are at least the cap on new tokens.
    """
    rows = len(target.lengths)
    tokens = jnp.full((rows, 1 + slots), rules.start_token, jnp.int32)
    logprobs = jnp.zeros((rows, slots), jnp.float32)
    if target.ids.size:
        tokens, logprobs, _, cache = read_target(verifier, cache, target, rules.start_token, slots)
    one = (
        tokens,
        target.lengths,
        jnp.full(rows, -jnp.inf, "float32"),
        logprobs if keeps_logprobs else None,
    )
    empty = Hypotheses(*jax.tree.map(lambda part: part[:, None].repeat(beam.size, axis=1), one))
    start = _Search(
        running=dataclasses.replace(empty, scores=empty.scores.at[:, 0].set(0)),
        finished=empty,
        done=cache.source.lengths == 0,
        steps=(target.lengths > 0).astype(jnp.int32),
        given=target.lengths,
        cache=jax.tree.map(lambda part: part.repeat(beam.size, axis=0), cache),
    )
    with jax.named_scope("steps"):
        end = jax.lax.while_loop(
            lambda search: ~search.done.all(),
            lambda search: _step(verifier, search, rules, beam),
            start,
        )
    return jax.tree.map(lambda part: part[:, : beam.returned], end.finished), end.steps


def _step(verifier: EncoderDecoder, search: _Search, rules: Rules, beam: Beam) -> _Search:
    running, size = search.running, beam.size
    caps = rules.caps(search.cache.source.lengths)  # for each hypothesis
    batch, _, slots = running.tokens.shape
    tokens, cursor = running.tokens.reshape(-1, slots), running.lengths.ravel()
    span = Span(cursor, (~search.done).repeat(size).astype(jnp.int32))
    last = jnp.take_along_axis(tokens, cursor[:, None], axis=1, mode="clip")
    scored, cache = verifier.score(search.cache, last, span)
    own = jax.nn.log_softmax(scored.logits)
    prefixes = Prefixes(tokens[:, None], cursor[:, None, None], caps, search.given.repeat(size))
    scores = apply_rules(rules, own, prefixes)
    if beam.renormalize:
        scores = jax.nn.log_softmax(scores)
    scores = running.scores[:, :, None] + scores.reshape(batch, size, -1)

    # Take enough candidates that `size` of them go on, however many others end.
    count = min(max(2, 1 + len(rules.end_tokens)) * size, scores[0].size)
    scores, choices = jax.lax.top_k(scores.reshape(batch, -1), count)
    parents, token = jnp.divmod(choices, verifier.vocab_size)
    length, before = running.lengths[:, :1] + 1, running.pick(parents)
    here, logprobs = jnp.arange(slots) == length[:, :, None], before.logprobs
    if logprobs is not None:
        chosen = jnp.take_along_axis(own.reshape(batch, -1), choices, axis=1)
        logprobs = jnp.where(here[:, :, 1:], chosen[:, :, None], logprobs)
    tokens = jnp.where(here, token[:, :, None], before.tokens)
    candidates = Hypotheses(tokens, before.lengths + 1, scores, logprobs)
    ended = among(token, rules.end_tokens) | (length == caps[::size, None])

    scores_on, going_on = jax.lax.top_k(jnp.where(ended, -jnp.inf, scores), size)
    kept = candidates.pick(going_on)
    rows = jnp.arange(batch)[:, None] * size + jnp.take_along_axis(parents, going_on, axis=1)
    kvs = tuple(verifier.kernels.reorder(kv, rows.ravel(), cursor + 1) for kv in cache.own)

    penalty = (length - search.given[:, None]).astype(jnp.float32) ** beam.length_penalty
    entering = ended & (jnp.arange(count) < size) & ~search.done[:, None]
    entrants = dataclasses.replace(
        candidates, scores=jnp.where(entering, scores / penalty, -jnp.inf)
    )
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), search.finished, entrants)
    finished = pool.pick(jax.lax.top_k(pool.scores, size)[1])
    if beam.early_stopping == "never":
        longest = (caps[::size] - search.given)[:, None].astype(jnp.float32)
        penalty = jnp.maximum(penalty, longest**beam.length_penalty)
    worst = finished.scores[:, -1]
    full = jnp.isfinite(worst) & (beam.early_stopping == "full")
    return _Search(
        running=dataclasses.replace(kept, scores=scores_on),
        finished=finished,
        done=search.done | full | ~(scores_on[:, 0] / penalty[:, 0] > worst),
        steps=search.steps + ~search.done,
        given=search.given,
        cache=Cache(kvs, cache.source),
    )
