"""Pieces of text and their ids, from each kind of file that checkpoints ship."""

import abc
import base64
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence

import sentencepiece
import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from specdec_jax.errors import explained, require
from specdec_jax.files.paths import Path
from specdec_jax.text.unknown import GAP

Frame = tuple[list[int], list[int]]  # These are the special tokens before a text, and after it.
Added = Mapping[int, AddedToken]  # These tokens, by id, are found in a text before it is split.

_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
_INVALID_BYTE = re.compile("[\udc80-\udcff]")  # Python's `surrogateescape` gives these.


class Vocabulary(abc.ABC):
    frame: Frame
    ids: Mapping[str, int]
    special: set[str]  # These pieces are left out of decoded text.
    unknown: str  # This piece stands for text that has no other.

    @abc.abstractmethod
    def split_special_tokens(self) -> None:
        """From now on, reads a special token that is typed in a text as ordinary characters."""

    @abc.abstractmethod
    def split(self, text: str) -> list[tuple[int, str]]:
        """Returns each token of the text, without special ones, and the text that it stands for."""

    @abc.abstractmethod
    def join(self, pieces: list[str]) -> str:
        """Returns the text that the pieces spell."""

    @abc.abstractmethod
    def piece(self, token: int) -> str:
        """Returns a token's piece, which is empty for an id that only pads the model's tables."""

    def encode(self, text: str) -> list[int]:
        return [token for token, _ in self.split(text)]

    def decode(self, ids: Sequence[int], gap: str = GAP, keep_special: bool = False) -> str:
        """Returns the text of the ids, with `gap` for each unknown token."""
        pieces = (gap if piece == self.unknown else piece for piece in map(self.piece, ids))
        left_out = () if keep_special else self.special
        kept = [piece for piece in pieces if piece and piece not in left_out]
        return self.join(_with_bytes_decoded(kept))


def _with_bytes_decoded(pieces: list[str]) -> list[str]:
    """Replaces each run of byte-fallback pieces, such as `<0xC3>` `<0x84>`, with its text.

    As in SentencePiece, each byte that is not valid UTF-8 becomes one replacement character.
    """
    decoded = []
    for is_byte, run in itertools.groupby(pieces, lambda piece: bool(_BYTE_PIECE.fullmatch(piece))):
        if is_byte:
            text = bytes(int(piece[1:-1], 16) for piece in run).decode(errors="surrogateescape")
            decoded.append(_INVALID_BYTE.sub("\N{REPLACEMENT CHARACTER}", text))
        else:
            decoded.extend(run)
    return decoded


class JsonVocabulary(Vocabulary):
    """A tokenizer of the `tokenizers` library, as in `tokenizer.json`."""

    def __init__(self, backend: tokenizers.Tokenizer, added: Added, unknown: str):
        backend.no_padding()
        backend.no_truncation()
        present = backend.get_added_tokens_decoder()
        for index, token in sorted(added.items()):
            if present.get(index) != token:
                backend.add_tokens([token])
                require(
                    backend.token_to_id(token.content) == index,
                    f"the tokenizer's files disagree on the id of {token.content!r}",
                )
        sample = backend.encode("a")
        inside = [place for place, owner in enumerate(sample.sequence_ids) if owner is not None]
        require(inside, "the tokenizer is empty; copy the files of the one that the model had")
        self.frame = sample.ids[: inside[0]], sample.ids[inside[-1] + 1 :]
        tokens = backend.get_added_tokens_decoder().values()
        self.special = {token.content for token in tokens if token.special}
        self.backend, self.unknown = backend, unknown

    @property
    def ids(self) -> Mapping[str, int]:  # type: ignore[override]
        return self.backend.get_vocab()

    def split_special_tokens(self) -> None:
        self.backend.encode_special_tokens = True

    def split(self, text: str) -> list[tuple[int, str]]:
        found = self.backend.encode(text, add_special_tokens=False)
        return [(i, text[a:b]) for i, (a, b) in zip(found.ids, found.offsets, strict=True)]

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def join(self, pieces: list[str]) -> str:
        decoder = self.backend.decoder
        return decoder.decode(pieces) if decoder else " ".join(pieces)

    def piece(self, token: int) -> str:
        return self.backend.id_to_token(token) or ""


def split_as_sentencepiece(backend: tokenizers.Tokenizer, strip: bool, by_word: bool) -> None:
    """Sets how spaces are read, as transformers 5 does for a class whatever its file says.

    `strip` drops the spaces at a text's end, and `by_word` makes no token of any space by itself.
    """
    stored = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
    for step in stored.get("normalizers", [stored]):
        if table := step.get("precompiled_charsmap"):
            steps: list[normalizers.Normalizer] = [normalizers.Precompiled(base64.b64decode(table))]
            if strip:
                steps.append(normalizers.Strip(left=False, right=True))
            steps += [normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
            backend.normalizer = normalizers.Sequence(steps)
    splits: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Metaspace()]
    if by_word:
        splits.insert(0, pre_tokenizers.WhitespaceSplit())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(splits), decoders.Metaspace()


class _ListedVocabulary(Vocabulary):
    """Finds the added tokens in a text, and leaves what is between them to `pieces_in`."""

    def __init__(self, ids: Mapping[str, int], added: Added, unknown: str):
        self.ids = {**ids, **{token.content: index for index, token in added.items()}}
        self._pieces = {index: piece for piece, index in self.ids.items()}
        self.special = {token.content for token in added.values() if token.special}
        self._added = {token.content: token for token in added.values()}
        self._pattern = _pattern_of_any(added.values())
        with explained("the tokenizer's vocabulary lacks a special token"):
            self.frame = [], [self.ids["</s>"]]
            self.unknown, self._unknown_id = unknown, self.ids[unknown]

    @abc.abstractmethod
    def pieces_in(self, text: str) -> list[str]: ...

    def split_special_tokens(self) -> None:
        self._pattern = _pattern_of_any(t for t in self._added.values() if not t.special)

    def split(self, text: str) -> list[tuple[int, str]]:
        pieces: list[str] = []
        for place, part in enumerate(self._pattern.split(text)):
            if place % 2:  # `re.split` puts what the pattern matched at the odd places.
                pieces.append(part if part in self._added else part.strip())
            else:
                pieces += self.pieces_in(part)
        return [(self.ids.get(p, self._unknown_id), p.replace("▁", " ")) for p in pieces]

    def piece(self, token: int) -> str:
        return self._pieces.get(token, "")


def _pattern_of_any(tokens: Iterable[AddedToken]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=lambda token: -len(token.content))
    never = "(?!)"
    return re.compile(f"({'|'.join(map(_pattern_of, longest_first)) or never})")


def _pattern_of(token: AddedToken) -> str:
    pattern = re.escape(token.content)
    if token.single_word:
        pattern = f"(?<![^ ]){pattern}(?![^ ])"
    if token.lstrip:
        pattern = rf"\s*{pattern}"
    if token.rstrip:
        pattern = rf"{pattern}\s*"
    return pattern


def read_sentencepiece(path: Path) -> sentencepiece.SentencePieceProcessor:
    with explained(f"{path} is not a SentencePiece model"):
        return sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())


class PieceVocabulary(_ListedVocabulary):
    """A SentencePiece model, whose pieces have the ids that the checkpoint gives them."""

    def __init__(
        self,
        model: sentencepiece.SentencePieceProcessor,
        ids: Mapping[str, int],
        added: Added,
        unknown: str,
    ):
        super().__init__(ids, added, unknown)
        self._model = model

    def pieces_in(self, text: str) -> list[str]:
        return self._model.encode(text, out_type=str)

    def join(self, pieces: list[str]) -> str:
        return decoders.Metaspace().decode(pieces)


class TranslationVocabulary(PieceVocabulary):
    """The vocabulary of Marian and M2M100. A text may start with a language, as in `>>fra<<`."""

    def pieces_in(self, text: str) -> list[str]:
        language = re.match(">>.*?<<", text)
        lead = [language[0]] if language else []
        return lead + super().pieces_in(text.removeprefix("".join(lead)))

    def join(self, pieces: list[str]) -> str:
        # SentencePiece leaves its space mark in pieces that only the other language's model has.
        return self._model.decode_pieces(pieces).replace("▁", " ").strip()


class ByteVocabulary(_ListedVocabulary):
    """The vocabulary of ByT5, which has a piece for each byte."""

    def pieces_in(self, text: str) -> list[str]:
        return list(text.encode().decode("latin-1"))

    def join(self, pieces: list[str]) -> str:
        parts = (p.encode("utf-8" if p in self._added or p == GAP else "latin-1") for p in pieces)
        return b"".join(parts).decode(errors="ignore")
