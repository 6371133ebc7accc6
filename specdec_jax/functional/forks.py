"""Lets relaxed mode look ahead where the verifier was in doubt about its own token.

A step ends with the verifier's best token, mostly at a place that was hard to draft. Beam search
gains most at such places, by trying the second best too. So if that one would pass as a draft, the
next block forks: it has a second root, which holds the runner-up and a chain of its own. The path
that scores best is kept, and with it either token.

        Das ─── Haus ─── ist ─── klein          the last token, and its drafts
        Die ─── Wohnung ─── ist                 the runner-up, and its drafts
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from specdec_jax.drafters.protocol import NO_GUESS, Progress
from specdec_jax.functional.acceptance import Judgement, Relaxation
from specdec_jax.functional.block import Block, along, written
from specdec_jax.functional.policies import FORK_LENGTH, RELAXED_MIN_PROBABILITY
from specdec_jax.functional.rules import among
from specdec_jax.functional.state import RunnerUp, State
from specdec_jax.models.protocol import Verifier


def with_fork(block: Block, verifier: Verifier, drafter: Any, state: State) -> Block:
    """Adds a branch for each sequence's runner-up. It is not offered where there is none."""
    assert state.runner_up is not None
    progress, token = state.progress, state.runner_up.token[:, None]
    length = min(FORK_LENGTH, drafter.block_size)
    instead = Progress(
        tokens=written(progress.tokens, token.clip(0), progress.cursor),
        cursor=progress.cursor,
        done=token[:, 0] == NO_GUESS,
    )

    def drafted() -> Array:
        return drafter.draft_likely(
            verifier, state.drafter, instead, length, RELAXED_MIN_PROBABILITY
        )

    nothing = jnp.full((len(token), length), NO_GUESS, jnp.int32)
    drafts = jax.lax.cond(instead.done.all(), lambda: nothing, drafted)
    return block.beside(Block.chain(token, drafts, verifier.vocab_size))


def with_chosen_root(state: State, block: Block, root: Array) -> State:
    """Makes each output's last token that of node `root[B]`, from which the kept path grows."""
    assert state.runner_up is not None
    progress, logprobs, root = state.progress, state.logprobs, root[:, None]
    tokens = written(progress.tokens, along(block.tokens, root), progress.cursor)
    if logprobs is not None and state.runner_up.logprob is not None:
        replaced = written(logprobs, state.runner_up.logprob[:, None], progress.cursor - 1)
        logprobs = jnp.where(root > 0, replaced, logprobs)
    progress = dataclasses.replace(progress, tokens=tokens)
    return dataclasses.replace(state, progress=progress, logprobs=logprobs)


def runner_up_at(
    node: Array, judgement: Judgement, rule: Relaxation, done: Array, end_tokens: tuple[int, ...]
) -> RunnerUp:
    """Returns the verifier's second choice after `node[B]`, where it wrote its own token."""

    def at_node(values: Array) -> Array:
        return along(values, node[:, None])[:, 0]

    token = at_node(judgement.second_token)
    margin = at_node(judgement.second_logprob - judgement.best_logprob)
    # An end token has nothing after it to look ahead at.
    passes = jnp.isfinite(margin) & (-margin <= rule.tau) & ~among(token, end_tokens) & ~done
    return RunnerUp(jnp.where(passes, token, NO_GUESS), jnp.where(passes, margin, 0), logprob=None)
