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
        self._unknown = self._named("unk_token", "<unk>")
        self.cleans_spaces = bool(self.config.get("clean_up_tokenization_spaces"))

    def vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        """The source's and the output's, which are mostly one."""
        with explained(f"cannot read the tokenizer of {self._model}"):
            if self.kind == "Marian":
                vocab = "target_vocab.json" if self.config.get("separate_vocabs") else "vocab.json"
                source = self._translation("source.spm", "vocab.json")
                target = self._translation("target.spm", vocab)
            else:
                source = target = self._shared()
        if self.config.get("split_special_tokens"):
            source.split_special_tokens()
            target.split_special_tokens()
        return source, target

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
            _frame(backend, [], [self._named("eos_token", "</s>")])
        elif self.kind == "Bart" and bpe:
            space = bool(self.config.get("add_prefix_space"))
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=space)
            backend.decoder = decoders.ByteLevel()
            _frame(backend, [self._named("cls_token", "<s>")], [self._named("sep_token", "</s>")])
        present = backend.get_added_tokens_decoder()
        ids = {name: i for name in self._special() if (i := backend.token_to_id(name)) is not None}
        return JsonVocabulary(backend, self._added(ids, present=present), self._unknown)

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
        tokens += _USUAL_SPECIAL[: 3 if self.kind in ("T5", "ByT5", "Marian") else None]
        special: dict[str, dict[str, Any] | None] = {}
        for token in tokens:
            if isinstance(token, dict):
                special[token["content"]] = special.get(token["content"]) or token
            elif isinstance(token, str):
                special.setdefault(token, None)
        return special

    def _named(self, key: str, default: str) -> str:
        """Returns the text of the special token that the config has under this key."""
        token = self.config.get(key) or default
        return token if isinstance(token, str) else token["content"]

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
        if self._find("vocab.txt"):
            return SpecDecError(
                f"{problem}, only BERT's vocab.txt; put the model in a folder, and convert it with "
                f"BertTokenizerFast.from_pretrained({json.dumps(self._model)})"
                ".save_pretrained(FOLDER)"
            )
        if self.kind and self.kind not in (*_SENTENCEPIECE, "Bart", "Marian", "M2M100"):
            return SpecDecError(f"{problem}, and its {self.kind}Tokenizer is not supported without")
        return SpecDecError(
            f"{problem}, so it was saved without its tokenizer; add that of the model it was "
            "trained from, as AutoTokenizer.from_pretrained(BASE_MODEL)"
            f".save_pretrained({json.dumps(self._model)}) does"
        )


def _frame(backend: tokenizers.Tokenizer, before: list[str], after: list[str]) -> None:
    """Puts these special tokens around each text, if the vocabulary has them."""
    ids = [(name, backend.token_to_id(name)) for name in [*before, *after]]
    if all(index is not None for _, index in ids):
        backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], None, ids)


def _token_from(fields: dict[str, Any]) -> AddedToken:
    return AddedToken(**{key: value for key, value in fields.items() if key != "__type"})


def _numbered(pieces: Iterable[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(pieces)}
