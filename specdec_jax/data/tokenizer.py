"""Text to ids and back, with the special and language tokens that a checkpoint expects."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from specdec_jax.data.paths import Path
from specdec_jax.data.text import check_text, read_json
from specdec_jax.data.vocabulary import Frame, JsonVocabulary, PieceVocabulary, Vocabulary
from specdec_jax.errors import flag, nearest, require
from specdec_jax.options import TaskOptions


@dataclasses.dataclass(frozen=True)
class Encoded:
    ids: list[int]
    truncated: bool


@dataclasses.dataclass(frozen=True)
class Languages:
    """How a kind of tokenizer names languages."""

    spelling: str = "{}"
    default: str | None = None  # the source's; None if sources carry no token of their own
    last: bool = False  # whether the source's token follows the end token, or else comes first
    target: str = "forced_first"  # the field of Rules that takes it, or "source" to lead the source


_LANGUAGES = {
    "Marian": Languages(">>{}<<", target="source"),
    "MBart": Languages(default="en_XX", last=True, target="start_token"),
    "MBart50": Languages(default="en_XX"),
    "M2M100": Languages("__{}__", default="en"),
    "Nllb": Languages(default="eng_Latn"),
}
# No file of M2M100's need hold these. In this order, they follow its vocabulary.
_M2M100_CODES = {
    "m2m100": (
        "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl "
        "gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml "
        "mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th "
        "tl tn tr uk ur uz vi wo xh yi yo zh zu "
    ),
    "wmt21": "en ha is ja cs ru zh de",
}
_CONFIG = "tokenizer_config.json"


class Tokenizer:
    def __init__(self, kind: str, find: Callable[[str], Path | None], file: Callable[[str], Path]):
        """`kind` is transformers' name for its class, unless its own config has one."""
        self.files: dict[str, Path] = {}

        def used(name: str) -> Path:
            return self.files.setdefault(name, file(name))

        config = read_json(used(_CONFIG)) if find(_CONFIG) else {}
        self.kind = re.sub("Tokenizer(Fast)?$", "", config.get("tokenizer_class") or kind)
        self._source: Vocabulary
        if self.kind == "Marian":
            ids = "target_vocab.json" if config.get("separate_vocabs") else "vocab.json"
            self._source = PieceVocabulary(used("source.spm"), used("vocab.json"))
            self._target: Vocabulary = PieceVocabulary(used("target.spm"), used(ids))
        elif self.kind == "M2M100":
            listed = _M2M100_CODES[config.get("language_codes", "m2m100")]
            codes = [f"__{code}__" for code in listed.split()]
            model = used("sentencepiece.bpe.model")
            self._source = self._target = PieceVocabulary(model, used("vocab.json"), codes)
        else:
            self._source = self._target = JsonVocabulary(
                used("tokenizer.json"), self.kind != "Nllb"
            )
        self.size, self.languages = self._target.size, _LANGUAGES.get(self.kind)
        if self.languages and self.languages.default:
            self.languages = dataclasses.replace(
                self.languages,
                default=config.get("src_lang") or self.languages.default,
                last=config.get("legacy_behaviour") or self.languages.last,
            )

    def language(self, code: str, option: str) -> int:
        """The token of a language, which the user gave as `option`."""
        spelling = (self.languages or Languages()).spelling
        pattern = spelling.format(r"(\w+)")
        matches = (re.fullmatch(pattern, token) for token in self._source.marks)
        codes = {match[1]: self._source.marks[match[0]] for match in matches if match}
        require(self.languages and codes, f"this model has no language tokens for {flag(option)}")
        require(
            code in codes,
            f"{flag(option)} is {code!r}, which this model lacks; "
            f"the nearest is {nearest(code, codes)!r}",
        )
        return codes[code]

    def is_language(self, token: int) -> bool:
        return self.is_special(token) and not self.piece(token).startswith("<")

    def frame(self, task: TaskOptions) -> Frame:
        """The special tokens about each source."""
        style = self.languages
        if style and style.default:
            token = self.language(task.source_lang or style.default, "source_lang")
            end = self._source.special["</s>"]
            return ([], [end, token]) if style.last else ([token], [end])
        require(not task.source_lang, "this model has no language tokens for --source-lang")
        if task.target_lang:
            return [self.language(task.target_lang, "target_lang")], self._source.frame[1]
        return self._source.frame

    def encode(self, text: str, limit: int, frame: Frame | None = None) -> Encoded:
        """At most `limit` ids. A text that is cut keeps its special tokens."""
        return _framed(self._source, text, limit, frame or self._source.frame)

    def encode_target(self, text: str, limit: int, frame: Frame) -> Encoded:
        return _framed(self._target, text, limit, frame)

    def decode(self, ids: Sequence[int]) -> str:
        return self._target.decode(ids)

    def whole_characters(self, ids: Sequence[int]) -> str:
        """The text, without a last character whose bytes have not all come."""
        return self.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")

    def pieces_of(self, outputs: Iterable[Sequence[int]]) -> Iterator[str]:
        """The text that each of a series of growing outputs adds."""
        ids: Sequence[int] = ()
        given = 0
        for ids in outputs:
            if piece := self.whole_characters(ids)[given:]:
                given += len(piece)
                yield piece
        if rest := self.decode(ids)[given:]:
            yield rest

    def is_special(self, token: int) -> bool:
        return self.piece(token) in self._target.special

    def piece(self, token: int) -> str:
        return self._target.piece(token)


def _framed(vocabulary: Vocabulary, text: str, limit: int, frame: Frame) -> Encoded:
    check_text(text, "a text")
    ids, (before, after) = vocabulary.encode(text), frame
    room = limit - len(before) - len(after)
    return Encoded([*before, *ids[:room], *after], len(ids) > room)
