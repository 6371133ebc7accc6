"""The Python interface: a loaded model with its drafter, training, and evaluation."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from specdec_jax.drafters.protocol import Drafter, Tree
from specdec_jax.errors import require
from specdec_jax.evaluation.study.options import StudyOptions
from specdec_jax.files.examples import Example
from specdec_jax.files.python_inputs import examples_of, with_targets
from specdec_jax.functional.acceptance import AcceptanceRule
from specdec_jax.functional.policies import Drafts, Policy, for_caller
from specdec_jax.models.protocol import Source, Verifier
from specdec_jax.options.checks import option_types, require_known, takes_options
from specdec_jax.options.decoding import DecodeOptions, LoadOptions, ScoreOptions
from specdec_jax.result import Result
from specdec_jax.runtime.batching import pad_sources
from specdec_jax.runtime.chooser import Choice
from specdec_jax.runtime.costs import MeasuredCosts
from specdec_jax.runtime.job import Job, warn_of_capped
from specdec_jax.runtime.pairing import (
    Drafters,
    Pairing,
    find_drafter,
    require_pytree,
    within_drafters_limit,
)
from specdec_jax.runtime.pretrained import Pretrained, require_no_fork
from specdec_jax.runtime.sources import SourceEncoder, whole_target
from specdec_jax.runtime.survey import Survey
from specdec_jax.text.tokenizer import Tokenizer
from specdec_jax.training.keywords import TRAIN_OPTIONS, train_from_keywords

__all__ = ["Result", "SpecDec", "Tree", "evaluate", "train"]

_DECODE_OPTIONS, _SCORE_OPTIONS = option_types(DecodeOptions), option_types(ScoreOptions)
_STUDY_OPTIONS = option_types(StudyOptions)
_UNCHANGED: Any = object()

DrafterChoice = str | os.PathLike[str] | Drafter | None


class SpecDec:
    """An encoder-decoder with a drafter. Make one with `from_pretrained`. Threads may share it."""

    def __init__(
        self, pretrained: Pretrained, drafters: Drafters, acceptance: AcceptanceRule | None
    ):
        self._pretrained, self._drafters, self._acceptance = pretrained, drafters, acceptance
        self._last_choice: Choice | None = None

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        drafter: DrafterChoice = "auto",
        *,
        revision: str | None = None,
        dtype: str = "float32",
        quantize: Literal["int8"] | None = None,
        kernels: str | None = None,
        mesh: str | Mapping[str, int] | Mesh | None = None,
        threads: int | None = None,
        acceptance: AcceptanceRule | None = None,
    ) -> "SpecDec":
        """Loads a checkpoint.

        Args:
            model: A hub id or a folder.
            drafter: "auto", "none", "copy", the folder or hub id of a trained drafter or of a
                smaller model, or your own.
            revision: A branch, tag or commit on the hub.
            dtype: "float32" or "bfloat16".
            quantize: "int8" multiplies in 8 bits.
            kernels: "xla" gives plain arrays and plain JAX on any device, which `jax.grad` needs.
            mesh: "data=4,model=2", the same as a dictionary, or a JAX mesh with those two axes.
            threads: Limits the CPU threads of the whole process.
            acceptance: Your own rule for which drafts pass, in the place of exact mode's.
        """
        require(
            isinstance(model, str | os.PathLike),
            f"from_pretrained takes a hub id or a folder, not a {type(model).__name__}; "
            "save a loaded model and its tokenizer with save_pretrained, and give that folder",
        )
        if acceptance is not None:
            require_pytree(acceptance, ["passes"], "an acceptance rule is")
        own_mesh = None
        if isinstance(mesh, Mesh):
            require(mesh.axis_names == ("data", "model"), "a mesh's axes must be data and model")
            own_mesh, mesh = Mesh(mesh.devices, mesh.axis_names), None
        elif isinstance(mesh, Mapping):
            mesh = ",".join(f"{name}={size}" for name, size in mesh.items())
        options = LoadOptions(
            revision=revision,
            dtype=dtype,
            quantize=quantize,
            kernels=kernels,
            mesh=mesh,
            threads=threads,
        )
        load_drafters = find_drafter(drafter)  # This refuses a wrong name before the model loads.
        pretrained = Pretrained.load(os.fspath(model), options, own_mesh)
        return cls(pretrained, load_drafters(pretrained), acceptance)

    def __repr__(self) -> str:
        described = self._last_choice or f"drafter {self._drafters.name}"
        return f"<SpecDec {self._pretrained.name}, {self._pretrained.kernels_name}; {described}>"

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not callable(getattr(type(self), name, None)):
            raise AttributeError(
                f"cannot set {name}: a SpecDec is read-only. Options are keywords of generate, and "
                "model.replace(verifier=, drafter=) gives a model with other weights"
            )
        super().__setattr__(name, value)

    @property
    def verifier(self) -> Verifier:
        """The model's weights, as a pytree for `specdec_jax.functional`."""
        return self._pretrained.plain_verifier()

    @property
    def drafter(self) -> Drafter | None:
        """The drafter, as a pytree. For "auto" it is this model's bundled one, or else `copy`."""
        return self._drafters.main().engine.drafter

    @property
    def tokenizer(self) -> Tokenizer:
        """It has `encode(text)` and `decode(ids)`."""
        return self._pretrained.tokenizer

    @property
    def last_choice(self) -> Choice | None:
        """Which drafter and drafts the latest `generate` used, and why."""
        return self._last_choice

    def replace(
        self, *, verifier: Verifier | None = None, drafter: DrafterChoice = _UNCHANGED
    ) -> "SpecDec":
        """Returns a model with other weights. Those of the same shapes compile nothing again."""
        pretrained = self._pretrained
        if verifier is not None:
            require_pytree(verifier, ["encode", "new_cache", "decode"], "a verifier is")
            pretrained = pretrained.with_verifier(verifier)
        if drafter is _UNCHANGED:
            drafters = self._drafters.for_model(pretrained)
        else:
            drafters = find_drafter(drafter)(pretrained)
        drafters.reuse_programs(self._drafters)
        return SpecDec(pretrained, drafters, self._acceptance)

    @takes_options(_DECODE_OPTIONS)
    def generate(
        self,
        texts: Any = None,
        *,
        input_ids: Any = None,
        attention_mask: Any = None,
        **options: Any,
    ) -> list[Result]:
        """Returns one result for each source, in order.

        Args:
            texts: One text, or an iterable of them. A list of ints is a source too. The lines of a
                file are read as the command reads them, without the spaces at their ends.
            input_ids: Token ids `[B, S]` in the place of texts, as a tokenizer gives them.
            attention_mask: `[B, S]`, with 0 for padding.
            **options: The flags of `specdec decode`. `target_prefix` may also be a list, with one
                for each source.
        """
        require((texts is None) != (input_ids is None), "give generate either texts or input_ids")
        require(texts is None or attention_mask is None, "attention_mask goes with input_ids")
        if texts is None:
            texts = {"input_ids": input_ids, "attention_mask": attention_mask}
        examples, chosen = self._examples_and_options(texts, options)
        job = self.job(chosen, examples)
        results = [result for _, result in job.run(examples)]
        self._last_choice = job.choice
        capped = sum(result.finish_reason == "length" for result in results)
        warn_of_capped(capped, len(results), chosen)
        return results

    @takes_options(_DECODE_OPTIONS)
    def stream(self, text: str, **options: Any) -> Iterator[str]:
        """Returns one text's output in pieces, as blocks are accepted. They join to its text."""
        require(isinstance(text, str), f"stream takes one text, not {type(text).__name__}")
        (example,), chosen = self._examples_and_options(text, options)
        require(chosen.num_beams == 1, "beam search cannot stream: its best output is known last")
        has_several = chosen.split or chosen.num_return_sequences > 1
        require(not has_several, "stream gives one output of one source; use generate for more")
        example = dataclasses.replace(example, place="the text")
        return self.job(chosen, [example]).stream(example)

    @takes_options(_SCORE_OPTIONS)
    def score(self, sources: Any, targets: Any, **options: Any) -> list[Result]:
        """Returns a result for each target, with the `logprobs` of its ids and their sum, `score`.

        Sources and targets are texts or lists of ints. Given ids are scored exactly as they are.
        """
        require_known(options, _SCORE_OPTIONS)
        examples = with_targets(self._examples(sources, "sources"), targets, "targets")
        job = self.job(DecodeOptions(**options), examples, scoring=True)
        return [result for _, result in job.run(examples)]

    @takes_options(_DECODE_OPTIONS)
    def tune(self, texts: Any, **options: Any) -> MeasuredCosts:
        """Times the ways to draft on this device, and stores the costs for later jobs.

        Give texts and options like those of the jobs to come. The result prints as a table.
        """
        examples, chosen = self._examples_and_options(texts, options)
        return self.job(chosen, examples).tune()

    @takes_options(_DECODE_OPTIONS)
    def tokenize(self, texts: Any, **options: Any) -> Source:
        """Returns the sources as `ids[B, S]` and `lengths[B]`. S is a power of two, at least 32.

        It takes `generate`'s options, and uses those about the source, such as `prefix`.
        """
        examples, chosen = self._examples_and_options(texts, options)
        require(not chosen.split, "tokenize gives one source for each text, so it takes no split")
        sources = SourceEncoder(self._pretrained, chosen).encode_all(examples)
        return _batch_of([source.ids for source in sources])

    @takes_options(_DECODE_OPTIONS)
    def tokenize_targets(self, texts: Any, **options: Any) -> Source:
        """Returns outputs as `functional.score` takes them: with the end token, and padded."""
        examples, chosen = self._examples_and_options(texts, options)
        model, rules = self._pretrained, self._pretrained.rules(chosen)
        return _batch_of([whole_target(model, rules, each.source, each.place) for each in examples])

    @takes_options(_DECODE_OPTIONS)
    def policy(self, **options: Any) -> Policy:
        """Returns the checkpoint's generation rules with `generate`'s options, as a pytree."""
        require_known(options, _DECODE_OPTIONS)
        require(not options.get("split"), "a policy decodes token ids, so it takes no split")
        require(
            not options.get("target_prefix"),
            "a policy holds no target prefix; give its ids to functional.generate as target_prefix",
        )
        policy = self._pretrained.policy(DecodeOptions(**options), self._acceptance)
        return for_caller(policy, options)

    def job(
        self,
        options: DecodeOptions,
        examples: Iterable[Example] | None,
        first: Example | None = None,
        scoring: bool = False,
        resumable: bool = False,
    ) -> Job:
        """Checks the options and the examples, and plans a job. It is not public; commands use it.

        For input that can be read only once, pass no `examples`, and its `first` one.
        """
        require_no_fork()
        model = self._pretrained
        encoder = SourceEncoder(model, options)
        if examples is None:
            survey = Survey.of_a_pipe(first, encoder)
        else:
            survey = Survey.of(examples, encoder)
        if scoring:
            policy = Policy(model.rules(options), drafts=Drafts(), logprobs=True)
            engine = self._drafters.for_sources([]).engine
        else:
            sources = list(map(encoder.text_of, survey.sample)) or [options.prefix]
            pairing = self._drafters.for_sources(sources)
            policy, engine = self._policy_for(pairing, options, sources[0]), pairing.engine
        return Job(model, engine, options, policy, encoder, survey, scoring, resumable)

    def _policy_for(self, pairing: Pairing, options: DecodeOptions, first_source: str) -> Policy:
        """Returns a job's policy, and warns of options that do not suit the model or drafter."""
        model, drafter, automatic = (
            self._pretrained,
            pairing.engine.drafter,
            self._drafters.automatic,
        )
        policy = model.policy(within_drafters_limit(options, drafter, automatic), self._acceptance)
        doubts = options.unused(drafting=drafter is not None)
        trained_with = pairing.prefix
        typed_in = trained_with and not options.prefix and first_source.startswith(trained_with)
        if options.num_beams > 1 and drafter is not None and not automatic:
            doubts.append("beam search uses no drafter")
        elif trained_with not in (None, options.prefix) and not typed_in:
            doubts.append(
                f"the drafter was trained with the prefix {trained_with!r}, "
                f"and may guess badly with {options.prefix!r}"
            )
        beams, samples = model.generation.num_beams, model.generation.do_sample
        if (beams > 1 or samples) and not (options.num_beams > 1 or options.samples):
            wish = f"--num-beams {beams}" if beams > 1 else "--temperature"
            doubts.append(f"decoding is greedy, though {model.name} asks for {wish}")
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=4)
        return policy

    def _examples(self, given: Any, name: str) -> list[Example]:
        return examples_of(given, name, self._pretrained.generation.pad_token_id)

    def _examples_and_options(
        self, texts: Any, options: dict[str, Any]
    ) -> tuple[list[Example], DecodeOptions]:
        """A `target_prefix` for each source moves from the options into the examples."""
        require_known(options, _DECODE_OPTIONS)
        examples, options = self._examples(texts, "texts"), dict(options)
        if isinstance(options.get("target_prefix"), list | tuple):
            prefixes = ["" if each is None else each for each in options.pop("target_prefix")]
            examples = with_targets(examples, prefixes, "target_prefix")
        return examples, DecodeOptions(**options)


def _batch_of(sequences: list[list[int]]) -> Source:
    return jax.tree.map(jnp.asarray, pad_sources(sequences, len(sequences)))


@takes_options(TRAIN_OPTIONS)
def train(**flags: Any) -> Any:
    """Does what `specdec train` does, and returns the output folder's path.

    `input` may also be a list of texts, and so may a verifier's `target`.
    """
    return train_from_keywords(flags)


@takes_options(_STUDY_OPTIONS)
def evaluate(
    model: SpecDec, sources: Iterable[str], references: Iterable[str] | None = None, **flags: Any
) -> list[dict[str, Any]]:
    """Does what `specdec eval` does, with any drafter, and returns the rows of its table.

    Without references it measures speed and acceptance alone.
    """
    from specdec_jax.evaluation.study.table import run_study, save_study, subject_of
    from specdec_jax.files.destinations import check_plots, check_report
    from specdec_jax.training.config_file import typed

    require(isinstance(model, SpecDec), "evaluate takes a model from SpecDec.from_pretrained")
    require_known(flags, _STUDY_OPTIONS)
    given = {name: value for name, value in flags.items() if value is not None}
    sweep, examples = StudyOptions(**typed(StudyOptions, given)), examples_of(sources, "sources")
    sweep.require_libraries(scored=references is not None)
    if references is not None:
        examples = with_targets(examples, references, "references")
    rule, pretrained = model._acceptance, model._pretrained
    described = vars(sweep) | subject_of(pretrained, model._drafters.name, rule, examples)
    check_report(described)
    check_plots(described)
    without_rule = copy.copy(model)
    without_rule._acceptance = None
    study = run_study(without_rule.job, examples, sweep, model.job if rule else None)
    save_study(study, described)
    return [dataclasses.asdict(row) for row in study.rows]
