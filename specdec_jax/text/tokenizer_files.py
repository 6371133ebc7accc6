"""Reads a checkpoint's tokenizer files as transformers does, whichever release saved them."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers, processors

from specdec_jax.errors import SpecDecError, explained
from specdec_jax.files.encoding import decode_utf8, read_json
from specdec_jax.files.paths import Path, local_copy
from specdec_jax.text import languages
from specdec_jax.text.vocabulary import (
    ByteVocabulary,
    JsonVocabulary,
    PieceVocabulary,
    TranslationVocabulary,
    Vocabulary,
    read_sentencepiece,
    split_as_sentencepiece,
)

Find = Callable[[str], Path | None]  # a checkpoint's file by its name, if it has one

_SAME_KIND = {"MT5": "T5", "Roberta": "Bart"}
_USUAL_SPECIAL = ("<pad>", "</s>", "<unk>", "<s>", "<mask>")
_FAIRSEQ_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
# For each kind that was converted from SentencePiece: its file, and how it reads spaces.
_SENTENCEPIECE = {
    "T5": ("spiece.model", {"strip": False, "by_word": True}),
    "MBart": ("sentencepiece.bpe.model", {"strip": True, "by_word": True}),
    "MBart50": ("sentencepiece.bpe.model", {"strip": True, "by_word": False}),
    "Nllb": ("sentencepiece.bpe.model", {"strip": False, "by_word": False}),
}


class TokenizerFiles:
    def __init__(self, model: str, kind: str, find: Find):
        """`kind` is transformers' name for the class, unless the tokenizer's config has one."""
        self._model, self._find = model, find
        self.used: dict[str, Path] = {}
        self.config = self._optional("tokenizer_config.json")
        named = re.sub("Tokenizer(Fast)?$", "", str(self.config.get("tokenizer_class") or kind))
        self.kind = _SAME_KIND.get(named, named)
        if "added_tokens_decoder" not in self.config:  # older releases had a file for these
            self.config |= self._optional("special_tokens_map.json")
        self._unknown = _content(self.config.get("unk_token") or "<unk>")
        self.cleans_spaces = bool(self.config.get("clean_up_tokenization_spaces"))

    def vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        """The source's and the output's, which are mostly one."""
        with explained(f"cannot read the tokenizer of {self._model}"):
            if self.kind == "Marian":
                apart = self.config.get("separate_vocabs")
                source = self._translation("source.spm", "vocab.json")
                return source, self._translation(
                    "target.spm", "target_" * bool(apart) + "vocab.json"
                )
            both = self._shared()
            return both, both

    def _shared(self) -> Vocabulary:
        if self.kind == "M2M100":
            codes = languages.M2M100[self.config.get("language_codes", "m2m100")]
            marks = [f"__{code}__" for code in codes]
            return self._translation("sentencepiece.bpe.model", "vocab.json", marks)
        if self.kind == "ByT5":
            ids = _numbered([*_USUAL_SPECIAL[:3], *map(chr, range(256))])
            sentinels = [f"<extra_id_{n}>" for n in range(self.config.get("extra_ids", 125))]
            return ByteVocabulary(ids, self._added(ids, sentinels, strip=True), self._unknown)
        if path := self._use("tokenizer.json"):
            with explained(f"{path} is not a tokenizer"):
                text = decode_utf8(path.read_bytes(), str(path))
                return self._json(tokenizers.Tokenizer.from_str(text))
        if self.kind == "Bart" and self._use("vocab.json"):
            files = (str(local_copy(self._file(name))) for name in ("vocab.json", "merges.txt"))
            return self._json(tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*files)))
        # Releases of transformers number NLLB's languages differently, unless a file numbers them.
        numbered = self.kind != "Nllb" or "added_tokens_decoder" in self.config
        name = numbered and self.kind in _SENTENCEPIECE and _SENTENCEPIECE[self.kind][0]
        if name and (path := self._use(name)):
            return self._sentencepiece(path)
        raise self._lacks("tokenizer.json")

    def _json(self, backend: tokenizers.Tokenizer) -> Vocabulary:
        bpe = isinstance(backend.model, tokenizers.models.BPE)
        unigram = isinstance(backend.model, tokenizers.models.Unigram)
        self.cleans_spaces &= not bpe  # there a space before a full stop is meant
        if self.kind in _SENTENCEPIECE and (bpe if self.kind == "Nllb" else unigram):
            split_as_sentencepiece(backend, **_SENTENCEPIECE[self.kind][1])
            _frame(backend, "$A </s>")
        elif self.kind == "Bart" and bpe:
            space = bool(self.config.get("add_prefix_space"))
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=space)
            backend.decoder = decoders.ByteLevel()
            _frame(backend, "<s> $A </s>")
        present = backend.get_added_tokens_decoder()
        ids = {name: i for name in self._special() if (i := backend.token_to_id(name)) is not None}
        vocabulary = JsonVocabulary(backend, self._added(ids, present=present), self._unknown)
        backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        return vocabulary

    def _sentencepiece(self, path: Path) -> Vocabulary:
        model = read_sentencepiece(path)
        pieces = [model.id_to_piece(index) for index in range(len(model))]
        if self.kind == "T5":
            count = self.config.get("extra_ids", 100)
            marks = [f"<extra_id_{n}>" for n in reversed(range(count))]
        else:
            marks = [*languages.MBART.get(self.kind, ()), "<mask>"]
            pieces = _FAIRSEQ_SPECIAL + pieces[3:]
        self.cleans_spaces &= self.kind != "Nllb"
        ids = _numbered(pieces)
        return PieceVocabulary(model, ids, self._added(ids, marks), self._unknown)

    def _translation(self, model: str, vocab: str, marks: Iterable[str] = ()) -> Vocabulary:
        pieces, ids = read_sentencepiece(self._file(model)), read_json(self._file(vocab))
        added = self._added(ids, marks)
        if vocab.startswith("target"):  # the config's ids are the source vocabulary's
            added = {ids.get(t.content, index): t for index, t in added.items()}
        return TranslationVocabulary(pieces, ids, added, self._unknown)

    def _added(
        self,
        ids: dict[str, int],
        marks: Iterable[str] = (),
        present: dict[int, AddedToken] | None = None,
        strip: bool = False,
    ) -> dict[int, AddedToken]:
        """The added and special tokens. `marks` that no file numbers follow `ids`, in order."""
        marks, added = list(marks), dict(present or {})
        special = dict.fromkeys([*self._special(), *marks])
        if "added_tokens_decoder" in self.config:
            for index, fields in self.config["added_tokens_decoder"].items():
                settings = {key: value for key, value in fields.items() if key != "__type"}
                added[int(index)] = AddedToken(**settings)
        elif not present:
            added = {i: AddedToken(name) for name, i in self._optional("added_tokens.json").items()}
        known = {token.content for token in added.values()}
        for name in special:
            if name in ids and name not in known:
                added[ids[name]] = AddedToken(name, lstrip=strip, rstrip=strip, normalized=False)
        for index, name in enumerate(marks, len(ids)):
            if name not in ids and name not in known:
                added.setdefault(index, AddedToken(name, normalized=False))
        for token in added.values():
            token.special = token.special or token.content in special
        return added

    def _special(self) -> list[str]:
        """The names of the special tokens: the config's, and the usual ones."""
        names = [value for key, value in self.config.items() if key.endswith("_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = self.config.get(key) or []
            names += listed.values() if isinstance(listed, dict) else listed
        named = [_content(name) for name in names if isinstance(name, str | dict)]
        return [*named, *_USUAL_SPECIAL[: 3 if self.kind in ("T5", "ByT5", "Marian") else None]]

    def _use(self, name: str) -> Path | None:
        path = self._find(name)
        return path and self.used.setdefault(name, path)

    def _file(self, name: str) -> Path:
        if path := self._use(name):
            return path
        raise self._lacks(name)

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self._use(name)) else {}

    def _lacks(self, name: str) -> SpecDecError:
        problem = f"{self._model} has no {name}"
        if self.kind and self.kind not in (*_SENTENCEPIECE, "Bart", "Marian", "M2M100"):
            return SpecDecError(f"{problem}, and its {self.kind}Tokenizer is not supported without")
        return SpecDecError(
            f"{problem}, so it was saved without its tokenizer; add that of the model it was "
            "trained from, as AutoTokenizer.from_pretrained(BASE_MODEL)"
            f".save_pretrained({json.dumps(self._model)}) does"
        )


def _frame(backend: tokenizers.Tokenizer, template: str) -> None:
    """Puts the class's special tokens about each text, if the vocabulary has them."""
    ids = [(name, backend.token_to_id(name)) for name in re.findall("<.*?>", template)]
    if all(index is not None for _, index in ids):
        backend.post_processor = processors.TemplateProcessing(template, None, ids)


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _numbered(pieces: Iterable[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(pieces)}
