"""Sets up a job: checks its options and its input, and picks its drafter and its policy."""

import dataclasses
from collections.abc import Iterable

from specdec_jax.errors import warn
from specdec_jax.files.examples import Example
from specdec_jax.functional.acceptance import AcceptanceRule
from specdec_jax.functional.policies import Drafts, Policy
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.runtime.advice import warnings_about
from specdec_jax.runtime.job import Job
from specdec_jax.runtime.pairing import Drafters, within_drafters_limit
from specdec_jax.runtime.pretrained import Pretrained, require_no_fork
from specdec_jax.runtime.sources import SourceEncoder
from specdec_jax.runtime.survey import Survey


def set_up_job(
    model: Pretrained,
    drafters: Drafters,
    acceptance: AcceptanceRule | None,
    options: DecodeOptions,
    examples: Iterable[Example] | None,
    first: Example | None,
    scoring: bool,
    resumable: bool,
    drafts: Drafts | None,
) -> Job:
    """Returns a job that is ready to run.

    Args:
        model: The loaded checkpoint.
        drafters: The drafters to pick from.
        acceptance: The user's own acceptance rule, if any.
        options: How to decode.
        examples: The whole input, which is read once here to check it. For input that can be read
            only once, pass None.
        first: The first example of such input.
        scoring: Whether to score each example's target, and decode nothing.
        resumable: Whether a later run must be able to go on with the same batch size.
        drafts: These replace the drafts that the options ask for.
    """
    require_no_fork()
    encoder = SourceEncoder(model, options)
    survey = Survey.of_a_pipe(first, encoder) if examples is None else Survey.of(examples, encoder)
    if scoring:
        policy = Policy(model.rules(options), drafts=Drafts(), logprobs=True)
        engine = drafters.for_sources([]).engine
        return Job(model, engine, options, policy, encoder, survey, scoring, resumable)

    sources = [encoder.text_of(example) for example in survey.sample] or [
        model.generation.prefix_for(options)
    ]
    pairing = drafters.for_sources(sources)
    allowed = within_drafters_limit(options, pairing.engine.drafter, lenient=drafters.automatic)
    policy = model.policy(allowed, acceptance)
    if drafts is not None:
        policy = dataclasses.replace(policy, drafts=drafts)
    for warning in warnings_about(options, model, pairing, not drafters.automatic, sources[0]):
        warn(warning, stacklevel=5)
    return Job(model, pairing.engine, options, policy, encoder, survey, scoring, resumable)
