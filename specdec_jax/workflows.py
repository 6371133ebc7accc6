"""The Python forms of the commands `train` and `eval`."""

from collections.abc import Iterable
from typing import Any

from specdec_jax.api import UNCHANGED, SpecDec
from specdec_jax.errors import require
from specdec_jax.evaluation.study.options import StudyOptions
from specdec_jax.files.python_inputs import examples_of
from specdec_jax.job.loading import DrafterChoice
from specdec_jax.options.checks import option_types, require_known, takes_options
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.training.keywords import TRAIN_OPTIONS, train_from_keywords

_STUDY_OPTIONS = option_types(StudyOptions)


@takes_options(TRAIN_OPTIONS)
def train(**flags: Any) -> Any:
    """Does what `specdec train` does, and returns the output folder's path.

    `input` may also be a list of texts, and so may a verifier's `target`.
    """
    return train_from_keywords(flags)


@takes_options(_STUDY_OPTIONS)
def evaluate(
    model: SpecDec,
    sources: Iterable[str],
    references: Iterable[str] | None = None,
    *more_references: Iterable[str],
    drafter: DrafterChoice | list[DrafterChoice] = UNCHANGED,
    **flags: Any,
) -> list[dict[str, Any]]:
    """Does what `specdec eval` does, and returns the rows of its table.

    Args:
        model: The model, with the drafter and any acceptance rule to measure.
        sources: The texts to decode.
        references: The right output for each source. Without any, quality is not measured.
        *more_references: Further lists, each with another right output for each source.
        drafter: One or several drafters to measure in the place of the model's own.
        **flags: The flags of `specdec eval`.
    """
    from specdec_jax.evaluation.study.keywords import study_from_keywords

    require(
        isinstance(model, SpecDec),
        "evaluate takes a model from SpecDec.from_pretrained or from_parts",
    )
    require_known(flags, _STUDY_OPTIONS)
    models = [model]
    if drafter is not UNCHANGED:
        choices = drafter if isinstance(drafter, list) else [drafter]
        require(choices, "--drafter needs at least one drafter")
        models = [model.replace(drafter=choice) for choice in choices]
    contenders = [each.contender() for each in models]
    examples = examples_of(sources, "sources", model._model.special_tokens(DecodeOptions()))
    given = [each for each in (references, *more_references) if each is not None]
    is_replaced = model._loading.verifier is not None
    return study_from_keywords(
        model._model, is_replaced, model._acceptance, contenders, examples, given, flags
    )
