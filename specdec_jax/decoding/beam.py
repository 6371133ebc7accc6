"""Beam search, which ranks and stops as transformers does."""

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.decoding.rules import Prefixes, Rules, among, apply_rules
from specdec_jax.kernels.protocol import Span
from specdec_jax.models.transformer import Cache, EncoderDecoder


@flax.struct.dataclass
class Beam:
    """A finished output ranks by its log-probability over `length ** length_penalty`."""

    size: int = flax.struct.field(pytree_node=False)
    length_penalty: float = 1.0
    # "full", "likely" or "never", for transformers' True, False and "never".
    early_stopping: str = flax.struct.field(pytree_node=False, default="likely")
    renormalize: bool = flax.struct.field(pytree_node=False, default=False)  # after the rules


@flax.struct.dataclass
class Hypotheses:
    tokens: Array  # [B, n, 1 + slots]: the start token, then the output
    lengths: Array  # [B, n]
    scores: Array  # [B, n]; -inf marks an empty place

    def pick(self, indices: Array) -> "Hypotheses":
        return jax.tree.map(lambda part: part[jnp.arange(len(part))[:, None], indices], self)


@flax.struct.dataclass
class _Search:
    running: Hypotheses
    finished: Hypotheses
    done: Array  # [B]
    steps: Array  # [B]
    cache: Cache  # of B * n rows


def beam_search(
    verifier: EncoderDecoder, memory: Array, lengths: Array, rules: Rules, beam: Beam, slots: int
) -> tuple[Array, Array, Array]:
    """Each source's best tokens `[B, 1 + slots]`, their count, and the steps that it took.

    `slots` must be at least the cap on new tokens.
    """
    shape = (len(lengths), beam.size)
    empty = Hypotheses(
        jnp.full((*shape, 1 + slots), rules.start_token, jnp.int32),
        jnp.zeros(shape, jnp.int32),
        jnp.full(shape, -jnp.inf, jnp.float32),
    )
    cache = verifier.new_cache(memory, lengths, slots)
    start = _Search(
        running=Hypotheses(empty.tokens, empty.lengths, empty.scores.at[:, 0].set(0)),
        finished=empty,
        done=lengths == 0,
        steps=jnp.zeros_like(lengths),
        cache=jax.tree.map(lambda part: part.repeat(beam.size, axis=0), cache),
    )
    with jax.named_scope("steps"):
        end = jax.lax.while_loop(
            lambda search: ~search.done.all(),
            lambda search: _step(verifier, search, rules, beam),
            start,
        )
    return end.finished.tokens[:, 0], end.finished.lengths[:, 0], end.steps


def _step(verifier: EncoderDecoder, search: _Search, rules: Rules, beam: Beam) -> _Search:
    running, size = search.running, beam.size
    caps = rules.caps(search.cache.source.lengths)  # for each hypothesis
    batch, _, slots = running.tokens.shape
    tokens, cursor = running.tokens.reshape(-1, slots), running.lengths.ravel()
    span = Span(cursor, (~search.done).repeat(size).astype(jnp.int32))
    scored, cache = verifier.score(search.cache, tokens[:, cursor[0], None], span)
    prefixes = Prefixes(tokens[:, None], cursor[:, None, None], caps)
    scores = apply_rules(rules, jax.nn.log_softmax(scored.logits), prefixes)
    if beam.renormalize:
        scores = jax.nn.log_softmax(scores)
    scores = running.scores[:, :, None] + scores.reshape(batch, size, -1)

    # Take enough candidates that `size` of them go on, however many others end.
    count = min(max(2, 1 + len(rules.end_tokens)) * size, scores[0].size)
    scores, choices = jax.lax.top_k(scores.reshape(batch, -1), count)
    parents, token = jnp.divmod(choices, verifier.vocab_size)
    length, before = cursor[0] + 1, running.pick(parents)
    candidates = Hypotheses(before.tokens.at[:, :, length].set(token), before.lengths + 1, scores)
    ended = among(token, rules.end_tokens) | (length == caps[::size, None])

    scores_on, going_on = jax.lax.top_k(jnp.where(ended, -jnp.inf, scores), size)
    kept = candidates.pick(going_on)
    rows = jnp.arange(batch)[:, None] * size + jnp.take_along_axis(parents, going_on, axis=1)
    own = tuple(verifier.kernels.reorder(kv, rows.ravel(), cursor + 1) for kv in cache.own)

    penalty = length.astype(jnp.float32) ** beam.length_penalty
    entering = ended & (jnp.arange(count) < size) & ~search.done[:, None]
    entrants = Hypotheses(
        candidates.tokens, candidates.lengths, jnp.where(entering, scores / penalty, -jnp.inf)
    )
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), search.finished, entrants)
    finished = pool.pick(jax.lax.top_k(pool.scores, size)[1])
    if beam.early_stopping == "never":
        penalty = jnp.maximum(penalty, caps[::size].astype(jnp.float32) ** beam.length_penalty)
    worst = finished.scores[:, -1]
    full = jnp.isfinite(worst) & (beam.early_stopping == "full")
    return _Search(
        running=Hypotheses(kept.tokens, kept.lengths, scores_on),
        finished=finished,
        done=search.done | full | ~(scores_on[:, 0] / penalty > worst),
        steps=search.steps + ~search.done,
        cache=Cache(own, cache.source),
    )
