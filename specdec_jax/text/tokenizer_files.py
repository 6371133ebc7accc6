"""Reads a checkpoint's tokenizer files as transformers does, whichever release saved them."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from specdec_jax.errors import SpecDecError, explained
from specdec_jax.files.encoding import decode_utf8, read_json
from specdec_jax.files.paths import Path
from specdec_jax.text.languages import Languages
from specdec_jax.text.vocabulary import (
    JsonVocabulary,
    TranslationVocabulary,
    Vocabulary,
    read_sentencepiece,
)

Find = Callable[[str], Path | None]  # This returns a checkpoint's file by name, if it has one.


@dataclasses.dataclass(frozen=True)
class TokenizerKind:
    """A class of tokenizer in transformers. This one takes `tokenizer.json` just as it is."""

    name: str
    special: tuple[str, ...] = ("<pad>", "</s>", "<unk>", "<s>", "<mask>")
    """These tokens are special if the vocabulary has them, even where no config says so."""
    languages: Languages | None = None
    translates: bool = False
    """Whether only translation models have it."""
    opens_outputs: bool = True
    """Whether the model's outputs begin with the special tokens that its sources begin with."""

    def vocabularies(self, files: "TokenizerFiles") -> tuple[Vocabulary, Vocabulary]:
        """Returns the source's vocabulary and the output's, which are mostly one."""
        shared = files.from_json() or self.without_json(files)
        if shared is None:
            raise files.lacks("tokenizer.json")
        return shared, shared

    def adjust(self, backend: tokenizers.Tokenizer, files: "TokenizerFiles") -> None:
        """Makes the changes that the class makes to a tokenizer, whatever its file says."""

    def without_json(self, files: "TokenizerFiles") -> Vocabulary | None:
        """Returns the vocabulary from other files, if the checkpoint has them."""
        return None


class TokenizerFiles:
    def __init__(self, model: str, name: str, find: Find, kinds: Mapping[str, TokenizerKind]):
        """`name` is transformers' name for the class, unless the tokenizer's config has one."""
        self._model, self._find = model, find
        self.used: dict[str, Path] = {}
        self.config = self._optional("tokenizer_config.json")
        name = re.sub("Tokenizer(Fast)?$", "", str(self.config.get("tokenizer_class") or name))
        self.kind, self._is_known = kinds.get(name, TokenizerKind(name)), name in kinds
        if "added_tokens_decoder" not in self.config:  # Older releases had a file for these.
            self.config |= self._optional("special_tokens_map.json")
        self.unknown = self.named("unk_token", "<unk>")
        self.cleans_spaces = bool(self.config.get("clean_up_tokenization_spaces"))

    def vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        with explained(f"cannot read the tokenizer of {self._model}"):
            source, target = self.kind.vocabularies(self)
        if self.config.get("split_special_tokens"):
            source.split_special_tokens()
            target.split_special_tokens()
        return source, target

    def from_json(self) -> Vocabulary | None:
        path = self.use("tokenizer.json")
        if path is None:
            return None
        with explained(f"{path} is not a tokenizer"):
            text = decode_utf8(path.read_bytes(), str(path))
            return self.from_backend(tokenizers.Tokenizer.from_str(text))

    def from_backend(self, backend: tokenizers.Tokenizer) -> Vocabulary:
        if isinstance(backend.model, tokenizers.models.BPE):
            self.cleans_spaces = False  # With BPE, a space before a full stop is meant.
        self.kind.adjust(backend, self)
        present = backend.get_added_tokens_decoder()
        ids = {name: i for name in self._special() if (i := backend.token_to_id(name)) is not None}
        return JsonVocabulary(backend, self.added(ids, present=present), self.unknown)

    def translation_vocabulary(
        self, model: str, vocab: str, marks: Iterable[str] = ()
    ) -> Vocabulary:
        """Reads a SentencePiece `model`, whose pieces get their ids from the file `vocab`."""
        pieces, ids = read_sentencepiece(self.file(model)), read_json(self.file(vocab))
        added = self.added(ids, marks)
        if vocab.startswith("target"):  # The config's ids are the source vocabulary's.
            added = {ids.get(t.content, index): t for index, t in added.items()}
        return TranslationVocabulary(pieces, ids, added, self.unknown)

    def added(
        self,
        ids: dict[str, int],
        marks: Iterable[str] = (),
        present: dict[int, AddedToken] | None = None,
        strip: bool = False,
    ) -> dict[int, AddedToken]:
        """Returns the added and special tokens, by id.

        Args:
            ids: The vocabulary's pieces.
            marks: Special tokens that take the ids after those, in order, unless a file numbers
                them.
            present: The added tokens that `tokenizer.json` has.
            strip: Whether a special token swallows the spaces around it.
        """
        marks, added = list(marks), dict(present or {})
        special = dict.fromkeys(marks) | self._special()
        if "added_tokens_decoder" in self.config:
            for index, fields in self.config["added_tokens_decoder"].items():
                added[int(index)] = _token_from(fields)
        elif not present:
            for name, index in self._optional("added_tokens.json").items():
                added[index] = AddedToken(name, normalized=name not in special)
        known = {token.content for token in added.values()}
        for name, fields in special.items():
            if name in ids and name not in known:
                plain = AddedToken(name, lstrip=strip, rstrip=strip, normalized=False)
                added[ids[name]] = _token_from(fields) if fields else plain
        for index, name in enumerate(marks, len(ids)):
            if name not in ids and name not in known:
                fields = special[name] or {"content": name, "normalized": False}
                added.setdefault(index, _token_from(fields))
        for token in added.values():
            token.special = token.special or token.content in special
        return added

    def _special(self) -> dict[str, dict[str, Any] | None]:
        """Returns the special tokens by name, with the settings of those stored as objects."""
        tokens = [value for key, value in self.config.items() if key.endswith("_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = self.config.get(key) or []
            tokens += listed.values() if isinstance(listed, dict) else listed
        tokens += self.kind.special
        special: dict[str, dict[str, Any] | None] = {}
        for token in tokens:
            if isinstance(token, dict):
                special[token["content"]] = special.get(token["content"]) or token
            elif isinstance(token, str):
                special.setdefault(token, None)
        return special

    def named(self, key: str, default: str) -> str:
        """Returns the text of the special token that the config has under this key."""
        token = self.config.get(key) or default
        return token if isinstance(token, str) else token["content"]

    def use(self, name: str) -> Path | None:
        """Returns a file's path if it exists, and notes it for saving with a fine-tuned model."""
        path = self._find(name)
        return path and self.used.setdefault(name, path)

    def file(self, name: str) -> Path:
        if path := self.use(name):
            return path
        raise self.lacks(name)

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self.use(name)) else {}

    def lacks(self, name: str) -> SpecDecError:
        problem = f"{self._model} has no {name}"
        if self._find("vocab.txt"):
            return SpecDecError(
                f"{problem}, only BERT's vocab.txt; put the model in a folder, and convert it with "
                f"BertTokenizerFast.from_pretrained({json.dumps(self._model)})"
                ".save_pretrained(FOLDER)"
            )
        if self.kind.name and not self._is_known:
            return SpecDecError(
                f"{problem}, without which a {self.kind.name}Tokenizer is not supported"
            )
        return SpecDecError(
            f"{problem}, so it was saved without its tokenizer; add that of the model it was "
            "trained from, as AutoTokenizer.from_pretrained(BASE_MODEL)"
            f".save_pretrained({json.dumps(self._model)}) does"
        )


def frame_with(backend: tokenizers.Tokenizer, before: list[str], after: list[str]) -> None:
    """Puts these special tokens around each text, if the vocabulary has them."""
    ids = [(name, backend.token_to_id(name)) for name in [*before, *after]]
    if all(index is not None for _, index in ids):
        backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], None, ids)


def _token_from(fields: dict[str, Any]) -> AddedToken:
    return AddedToken(**{key: value for key, value in fields.items() if key != "__type"})


def numbered(pieces: Iterable[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(pieces)}
