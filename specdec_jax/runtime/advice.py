"""Warnings about options that do not suit the model or the drafter."""

from specdec_jax.errors import option
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.runtime.pairing import Pairing
from specdec_jax.runtime.pretrained import Pretrained


def warnings_about(
    options: DecodeOptions, model: Pretrained, pairing: Pairing, is_chosen: bool, first_source: str
) -> list[str]:
    """Returns the warnings for a job.

    Args:
        options: The job's options.
        model: The loaded checkpoint.
        pairing: The drafter that the job uses.
        is_chosen: Whether the user named the drafter, and did not leave it to "auto".
        first_source: The first text that the model reads, with its prefix.
    """
    has_drafter, trained_with = pairing.engine.drafter is not None, pairing.prefix
    warnings = options.unused(drafting=has_drafter)
    is_in_the_source = trained_with and not options.prefix and first_source.startswith(trained_with)
    if options.num_beams > 1 and has_drafter and is_chosen:
        warnings.append("beam search uses no drafter")
    elif trained_with not in (None, options.prefix) and not is_in_the_source:
        warnings.append(
            f"the drafter was trained with the prefix {trained_with!r}, "
            f"and may guess badly with {options.prefix!r}"
        )
    # A task's beams are used unless the user turns them off, so those need no warning.
    generation = model.generation_for(options)
    is_greedy = options.num_beams == 1 and not options.samples
    if is_greedy and not options.task and (generation.num_beams > 1 or generation.do_sample):
        beams = generation.num_beams
        asked_for = option("num_beams", beams) if beams > 1 else "--temperature"
        warnings.append(f"decoding is greedy, though {model.name} asks for {asked_for}")
    return warnings
