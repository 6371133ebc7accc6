"""Pieces of text and their ids, from either kind of file that checkpoints ship."""

import re
from collections.abc import Collection, Sequence
from typing import Protocol

import sentencepiece
import tokenizers
from tokenizers import pre_tokenizers

from specdec_jax.data.paths import Path
from specdec_jax.data.text import decode_utf8, read_json
from specdec_jax.errors import explained

Frame = tuple[list[int], list[int]]  # the special tokens before a text, and after it


class Vocabulary(Protocol):
    frame: Frame
    special: dict[str, int]  # left out of decoded text
    marks: dict[str, int]  # these, and any other token that may name a language
    size: int

    def encode(self, text: str) -> list[int]:
        """Without the frame."""

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens."""

    def piece(self, token: int) -> str: ...


class JsonVocabulary:
    """A `tokenizer.json`."""

    def __init__(self, path: Path, split_at_spaces: bool):
        with explained(f"{path} is not a tokenizer"):
            backend = tokenizers.Tokenizer.from_str(decode_utf8(path.read_bytes(), str(path)))
            backend.no_padding()
            backend.no_truncation()
            # Like SentencePiece and transformers 5, and unlike Flan-T5's file, make no token of a
            # trailing space.
            split = backend.pre_tokenizer
            if split_at_spaces and isinstance(split, pre_tokenizers.Metaspace):
                steps = [pre_tokenizers.WhitespaceSplit(), split]
                backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
            sample = backend.encode("a")
        inside = [place for place, owner in enumerate(sample.sequence_ids) if owner is not None]
        self.frame = sample.ids[: inside[0]], sample.ids[inside[-1] + 1 :]
        added = backend.get_added_tokens_decoder().items()
        self.special = {token.content: index for index, token in added if token.special}
        self.marks = self.special
        self._backend, self.size = backend, backend.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=True)

    def piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""


class PieceVocabulary:
    """A SentencePiece model, whose pieces get their ids from a JSON file: Marian's and M2M100's."""

    def __init__(self, model: Path, ids: Path, languages: Collection[str] = ()):
        """`languages` that the file lacks take the ids after its own, in order."""
        with explained(f"{model} is not a SentencePiece model"):
            self._model = sentencepiece.SentencePieceProcessor(model_proto=model.read_bytes())
        self._ids: dict[str, int] = read_json(ids)
        for language in languages:
            self._ids.setdefault(language, len(self._ids))
        self._pieces, self.size = {i: piece for piece, i in self._ids.items()}, len(self._ids)
        marks = [
            name for name in ("<s>", "</s>", "<pad>", "<unk>", *languages) if name in self._ids
        ]
        self._pattern = re.compile(f"(^>>.*?<<|{'|'.join(map(re.escape, marks))})")
        self.special = {name: self._ids[name] for name in marks}
        self.marks = {piece: i for piece, i in self._ids.items() if self._pattern.fullmatch(piece)}
        with explained(f"{ids} lacks a special token"):
            self.frame: Frame = [], [self._ids["</s>"]]
            self._unknown = self._ids["<unk>"]

    def encode(self, text: str) -> list[int]:
        pieces: list[str] = []
        for place, part in enumerate(self._pattern.split(text)):
            pieces += [part] if place % 2 else self._model.encode(part, out_type=str)
        return [self._ids.get(piece, self._unknown) for piece in pieces]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [piece for piece in map(self.piece, ids) if piece and piece not in self.special]
        # It leaves the mark of a space in pieces that are the other language's alone.
        return self._model.decode_pieces(pieces).replace("▁", " ").strip()

    def piece(self, token: int) -> str:
        return self._pieces.get(token, "")
