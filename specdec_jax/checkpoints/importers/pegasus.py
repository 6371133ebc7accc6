"""Imports Pegasus, which is laid out as BART is and has a tokenizer of its own."""

import functools

from specdec_jax.checkpoints.importers import bart
from specdec_jax.checkpoints.importers.family import Family
from specdec_jax.text.kinds import SentencePieceKind
from specdec_jax.text.tokenizer_files import TokenizerFiles

_USUAL_OFFSET = 103
_MASKS = ("<mask_1>", "<mask_2>")
_SPECIAL = ("<pad>", "</s>", "<unk>", *_MASKS, *(f"<unk_{n}>" for n in range(2, _USUAL_OFFSET)))


class _PegasusKind(SentencePieceKind):
    def layout(self, pieces: list[str], files: TokenizerFiles) -> tuple[list[str], list[str]]:
        """The tokens of pretraining come between the end token and the model's other pieces."""
        masks = _MASKS if files.config.get("mask_token_sent", _MASKS[0]) else ()
        spare = [f"<unk_{n}>" for n in range(2, files.config.get("offset", _USUAL_OFFSET))]
        return [*pieces[:2], *masks, *spare, *pieces[2:]], []


PEGASUS = Family(
    functools.partial(bart.convert, bart.Style(norm_first=True, positions="standard")),
    tokenizer="Pegasus",
    tokenizer_kinds={"Pegasus": _PegasusKind("Pegasus", special=_SPECIAL, file="spiece.model")},
)
