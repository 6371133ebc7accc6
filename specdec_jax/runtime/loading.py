"""How a model was loaded from Python, which is all that is needed to load it again."""

import dataclasses
import os
from typing import Any

from specdec_jax.drafters.protocol import Drafter
from specdec_jax.errors import require
from specdec_jax.files.paths import absolute, path_of
from specdec_jax.options.decoding import HubOptions, LoadOptions
from specdec_jax.runtime.pairing import Drafters, find_drafter
from specdec_jax.runtime.pretrained import Pretrained

DrafterChoice = str | os.PathLike[str] | Drafter | None


@dataclasses.dataclass(frozen=True)
class Loading:
    """The arguments of `SpecDec.from_pretrained`, and any weights that replaced the model's."""

    name: str
    subfolder: str
    options: LoadOptions
    hub: HubOptions
    drafter: DrafterChoice
    verifier: Any = None  # The user's own weights, if they replace the checkpoint's.
    checksums: tuple[str, str | None] | None = None  # What the model and the drafter must match.

    def load(self, mesh: Any = None) -> tuple[Pretrained, Drafters]:
        # The drafter is found first, so that a wrong name is refused before the model loads.
        load_drafters = find_drafter(self.drafter, self.hub)
        model = Pretrained.load(
            self.name, self.options, mesh, hub=self.hub, subfolder=self.subfolder
        )
        if self.verifier is not None:
            model = model.with_verifier(self.verifier)
        drafters = load_drafters(model)
        require(
            self.checksums in (None, _checksums(model, drafters)),
            f"{model.name} or its drafter has changed since this SpecDec was pickled",
        )
        return model, drafters

    def pinned(self, model: Pretrained, drafters: Drafters) -> "Loading":
        """Returns a form for pickling, which loads this very model and holds no hub token.

        It differs for models that could give different results, so a hash of it can key a cache.
        """
        mesh = f"data={model.layout.data},model={model.layout.model}"
        return dataclasses.replace(
            self,
            name=_from_anywhere(self.name),
            options=dataclasses.replace(self.options, revision=model.commit, mesh=mesh),
            hub=dataclasses.replace(self.hub, token=None),
            drafter=_from_anywhere(self.drafter),
            checksums=_checksums(model, drafters),
        )


def _checksums(model: Pretrained, drafters: Drafters) -> tuple[str, str | None]:
    return f"{model.identity.digest} {model.tokenizer.digest} {model.generation}", drafters.origin


def _from_anywhere(name: Any) -> Any:
    """Makes a folder's path absolute, and leaves anything else as it is."""
    if not isinstance(name, str | os.PathLike) or name in ("auto", "copy", "none"):
        return name
    return str(absolute(path_of(name))) if path_of(name).is_dir() else name
