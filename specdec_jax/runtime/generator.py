"""A model and a drafter, loaded: what the API and the commands share."""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from specdec_jax.drafters.protocol import Drafter
from specdec_jax.errors import require
from specdec_jax.files.examples import is_blank
from specdec_jax.files.paths import Path
from specdec_jax.functional.acceptance import Rule
from specdec_jax.functional.policies import Drafts
from specdec_jax.options.decoding import DecodeOptions, LoadOptions
from specdec_jax.runtime.chooser import asked_drafts
from specdec_jax.runtime.engine import Engine
from specdec_jax.runtime.job import DecodeJob
from specdec_jax.runtime.pairing import Paired, bundled_for, find_drafter, trained
from specdec_jax.runtime.pretrained import Pretrained, require_no_fork

_SAMPLED = 100  # the first texts, by which `auto` tells the task


class Generator:
    def __init__(
        self, model: Pretrained, paired: Paired, auto: bool = False, acceptance: Rule | None = None
    ):
        """With `auto`, a bundled drafter takes over for the task that it was trained on."""
        self.model, self.paired, self.auto, self.acceptance = model, paired, auto, acceptance
        self._engine = Engine(model.verifier, paired.drafter, model.layout, paired.name)
        self._bundled: dict[Path, Engine] = {}

    @classmethod
    def load(
        cls,
        model: str,
        drafter: str | os.PathLike[str] | Drafter,
        options: LoadOptions,
        mesh: Mesh | None = None,
        acceptance: Rule | None = None,
    ) -> "Generator":
        if acceptance is not None:
            _require_pytree(acceptance, "passes", "an acceptance rule is")
        if not isinstance(drafter, str | os.PathLike):
            _require_pytree(drafter, "draft", "a drafter is a name, a folder, or")
            own = Paired(type(drafter).__name__, drafter)
            return cls(Pretrained.load(model, options, mesh), own, acceptance=acceptance)
        pair, loaded = find_drafter(drafter), Pretrained.load(model, options, mesh)
        return cls(loaded, pair(loaded), drafter == "auto", acceptance)

    def engine(self, options: DecodeOptions, texts: Iterable[str] = ()) -> Engine:
        """The prefix may be among the options, or typed at the start of the texts."""
        first = itertools.islice(itertools.filterfalse(is_blank, texts), _SAMPLED)
        model, sources = self.model, [options.prefix + text for text in first] or [options.prefix]
        if not (self.auto and (found := bundled_for(model, sources))):
            return self._engine
        folder, card = found
        if folder not in self._bundled:
            drafter = trained(folder.name, folder, card, model).drafter
            self._bundled[folder] = Engine(model.verifier, drafter, model.layout, folder.name)
        return self._bundled[folder]

    def stream(self, text: str, options: DecodeOptions) -> Iterator[str]:
        require(options.num_beams == 1, "beam search cannot stream: its best output is known last")
        several = options.split or options.num_return_sequences > 1
        require(not several, "stream gives one output of one source; use generate for more")
        return self.job(options, [text]).stream(text)

    def scoring(self, options: DecodeOptions, everything: Iterable[str] | None) -> DecodeJob:
        """A job whose texts are `Row`s with targets, which it scores."""
        require_no_fork()
        policy = dataclasses.replace(self.model.policy(options), logprobs=True, scoring=True)
        return DecodeJob(self.model, self._engine, options, policy, Drafts(), everything)

    def job(
        self,
        options: DecodeOptions,
        everything: Iterable[str] | None = None,
        steady: bool = False,
        first_text: str = "",
    ) -> DecodeJob:
        """Checks the options, and the whole input if it is given. Of a pipe, give the first."""
        require_no_fork()
        engine = self.engine(options, [first_text] if everything is None else everything)
        policy = self.model.policy(options, self.acceptance)
        for warning in self._doubts(options, engine, next(iter(everything or ()), first_text)):
            warnings.warn(warning, stacklevel=3)
        drafts = asked_drafts(engine.drafter, options, lenient=self.auto)
        return DecodeJob(self.model, engine, options, policy, drafts, everything, steady)

    def _doubts(self, options: DecodeOptions, engine: Engine, first_text: str) -> Iterator[str]:
        model, own = self.model, self.paired.prefix
        typed_in = own and not options.prefix and first_text.startswith(own)
        if options.num_beams > 1 and engine.drafter and not self.auto:
            yield "beam search uses no drafter"
        elif own not in (None, options.prefix) and not typed_in:
            yield (
                f"the drafter was trained with the prefix {own!r}, "
                f"and may guess badly with {options.prefix!r}"
            )
        yield from options.unused(drafting=engine.drafter is not None)
        beams, samples = model.generation.num_beams, model.generation.do_sample
        if (beams > 1 or samples) and not (options.num_beams > 1 or options.samples):
            how = f"--num-beams {beams}" if beams > 1 else "--temperature"
            yield f"decoding is greedy, though {model.name} asks for {how}"


def _require_pytree(given: Any, method: str, what: str) -> None:
    require(
        hasattr(given, method) and not jax.tree_util.all_leaves([given]),
        f"{what} a pytree, such as a flax.struct.dataclass, with a `{method}` method; "
        f"not a {type(given).__name__}",
    )
