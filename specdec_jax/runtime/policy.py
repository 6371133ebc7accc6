"""Turns a generation config and the user's options into the policy that the loop follows."""

from dataclasses import replace

import numpy as np

from specdec_jax.errors import require
from specdec_jax.functional.acceptance import Relaxation
from specdec_jax.functional.beam import Beam
from specdec_jax.functional.policies import Policy
from specdec_jax.functional.rules import Rules
from specdec_jax.functional.sampling import Sampling
from specdec_jax.models.importers.generation_config import GenerationConfig
from specdec_jax.options.decoding import MAX_NEW_TOKENS, DecodeOptions
from specdec_jax.runtime.batches import Batches
from specdec_jax.runtime.engine import Engine
from specdec_jax.runtime.scheduler import Scheduler
from specdec_jax.runtime.search import Search

# Where no cap is named, it grows with the source from the first of these to the second.
_SHORTEST_CAP, _LONGEST_CAP = 256, 8192
_EARLY_STOPPING: dict[bool | str, str] = {True: "full", False: "likely"}


def search_for(engine: Engine, policy: Policy, shrink: bool = False) -> Search:
    return (Batches if policy.beam or policy.scoring else Scheduler)(engine, policy, shrink)


def policy_of(config: GenerationConfig, options: DecodeOptions, positions: int | None) -> Policy:
    """`positions` are the model's, if it has a table of them. The scheduler sets k."""
    config, most = config.overridden(vars(options)), positions or MAX_NEW_TOKENS
    require(
        (options.max_new_tokens or 0) <= most,
        f"--max-new-tokens is {options.max_new_tokens}, but this model has only {most} positions",
    )
    rules = Rules(
        max_new_tokens=min(config.max_new_tokens or _SHORTEST_CAP, most),
        longest_output=0 if config.max_new_tokens else min(_LONGEST_CAP, most),
        min_new_tokens=config.min_new_tokens,
        start_token=config.decoder_start_token_id,
        end_tokens=config.eos_token_id,
        forced_first=config.forced_bos_token_id,
        forced_last=config.forced_eos_token_id,
        suppressed=config.suppress_tokens,
        suppressed_first=config.begin_suppress_tokens,
        bad_words=config.bad_words_ids,
        no_repeat_ngram_size=config.no_repeat_ngram_size,
        repetition_penalty=config.repetition_penalty,
    )
    require(
        (options.min_new_tokens or 0) <= rules.max_new_tokens,
        f"--min-new-tokens is {rules.min_new_tokens}, above the cap of {rules.max_new_tokens}; "
        "raise --max-new-tokens",
    )
    policy = Policy(rules, logprobs=options.logprobs)
    if options.num_beams > 1:
        stopping = _EARLY_STOPPING.get(config.early_stopping, str(config.early_stopping))
        ranking = config.length_penalty, stopping, config.renormalize_logits
        return replace(policy, beam=Beam(options.num_beams, *ranking, options.num_return_sequences))
    if options.samples:
        temperature = max(config.temperature or 1.0, 1e-20)
        top_p = max(config.top_p, 1e-6) if config.top_p < 1 else None
        sampling = Sampling(np.uint32(options.seed), temperature, config.top_k or None, top_p)
        return replace(policy, sampling=sampling)
    relaxed = Relaxation(options.beta, options.tolerance) if options.beta > 1 else None
    return replace(policy, acceptance=relaxed)
