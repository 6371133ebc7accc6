"""A model and a drafter, loaded: what the API and the commands share."""

import os
import warnings
from collections.abc import Iterable, Iterator

import jax
from jax.sharding import Mesh

from specdec_jax.data.paths import path_of
from specdec_jax.drafters.card import Card, locate
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.drafters.storage import bundled_drafter, load_drafter
from specdec_jax.errors import require
from specdec_jax.job import DecodeJob
from specdec_jax.options import DecodeOptions, LoadOptions
from specdec_jax.pretrained import Pretrained, require_no_fork
from specdec_jax.runtime.chooser import asked_drafts
from specdec_jax.runtime.engine import Engine

_BUILT_IN: dict[str, Drafter | None] = {"auto": CopyDrafter(), "copy": CopyDrafter(), "none": None}


class Generator:
    def __init__(
        self,
        model: Pretrained,
        drafter: Drafter | None,
        trained_prefix: str | None = None,
        auto: bool = False,
    ):
        """With `auto`, a bundled drafter takes over for the prefix that it was trained with."""
        self.model = model
        self._engine = Engine(model.verifier, drafter, model.layout)
        self._trained_prefix, self._auto = trained_prefix, auto
        self._by_prefix: dict[str, Engine] = {}

    @classmethod
    def load(
        cls,
        model: str,
        drafter: str | os.PathLike[str] | Drafter,
        options: LoadOptions,
        mesh: Mesh | None = None,
    ) -> "Generator":
        if not isinstance(drafter, str | os.PathLike):
            require(
                hasattr(drafter, "draft") and not jax.tree_util.all_leaves([drafter]),
                "a drafter is a name, a folder, or a pytree such as a flax.struct.dataclass with "
                f"the drafter's methods; not a {type(drafter).__name__}",
            )
            return cls(Pretrained.load(model, options, mesh), drafter)
        if isinstance(drafter, str) and drafter in _BUILT_IN:
            loaded = Pretrained.load(model, options, mesh)
            return cls(loaded, _BUILT_IN[drafter], auto=drafter == "auto")
        folder = locate(path_of(drafter))
        require(
            folder.exists(),
            f"there is no drafter {drafter}: --drafter takes auto, none, copy, "
            "or the output folder of `specdec train`",
        )
        card, loaded = Card.read(folder), Pretrained.load(model, options, mesh)
        card.require_model(folder, model, loaded.identity.fingerprint)
        return cls(loaded, load_drafter(folder, card, loaded.verifier), card.prefix)

    def engine(self, options: DecodeOptions) -> Engine:
        prefix, model = options.prefix.strip(), self.model
        if self._auto and prefix not in self._by_prefix:
            drafter = bundled_drafter(model.verifier, model.identity.fingerprint, prefix)
            own = drafter and Engine(model.verifier, drafter, model.layout)
            self._by_prefix[prefix] = own or self._engine
        return self._by_prefix.get(prefix, self._engine)

    def stream(self, text: str, options: DecodeOptions) -> Iterator[str]:
        require(options.num_beams == 1, "beam search cannot stream: its best output is known last")
        return self.job(options, [text]).stream(text)

    def job(
        self, options: DecodeOptions, everything: Iterable[str] | None = None, steady: bool = False
    ) -> DecodeJob:
        """Checks the options and, if it is given, the whole input."""
        require_no_fork()
        model, engine, policy = self.model, self.engine(options), self.model.policy(options)
        if policy.beam and engine.drafter and not self._auto:
            warnings.warn("beam search uses no drafter", stacklevel=3)
        elif self._trained_prefix not in (None, options.prefix):
            warnings.warn(
                f"the drafter was trained with the prefix {self._trained_prefix!r}, "
                f"and may guess badly with {options.prefix!r}",
                stacklevel=3,
            )
        for unused in options.unused(drafting=engine.drafter is not None):
            warnings.warn(unused, stacklevel=3)
        beams, samples = model.generation.num_beams, model.generation.do_sample
        if (beams > 1 or samples) and not (policy.beam or policy.sampling):
            how = f"--num-beams {beams}" if beams > 1 else "--temperature"
            warnings.warn(f"decoding is greedy, though {model.name} asks for {how}", stacklevel=3)
        drafts = asked_drafts(engine.drafter, options, lenient=self._auto)
        return DecodeJob(model, engine, options, drafts, everything, steady)
