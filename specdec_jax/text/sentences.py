"""Cuts a text into sentences, and joins their translations with the same spacing."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Sequence

import regex
import sentencex

from specdec_jax.files.examples import is_blank
from specdec_jax.text.enclosures import Enclosure, Marks, find_marks, is_mark
from specdec_jax.text.languages import iso_code

# A quotation or a parenthesis is not cut, up to the first length in characters if its sentence goes
# on at both of its ends, and up to the second if at one. A model would drop sentences from a longer
# one.
_LONGEST_INLINE = 80
_LONGEST_ATTACHED = 20
_NEXT_LETTER = re.compile(r"\W{0,8}(\w)")
_LAST_LETTER = regex.compile(r"(?r)\w")  # This searches from the end.
_SENTENCE_END = regex.compile(
    r"[\p{Sentence_Terminal}\N{HORIZONTAL ELLIPSIS}\n-\r\x85\u2028\u2029]"
)
# This is a line break with no end of a sentence before it, and no empty line beside it.
_OPEN_LINE_END = regex.compile(r"(?<=[\w,;])[ \t]*+\r?\n[ \t]*+(?=(\S))")


def unwrapped(text: str) -> str:
    """Joins the lines of a text that was wrapped, as shown by a line that goes on in lower case."""
    is_wrapped = any(found[1].islower() for found in _OPEN_LINE_END.finditer(text))
    return _OPEN_LINE_END.sub(" ", text) if is_wrapped else text


def may_hold_several(text: str) -> bool:
    """Returns quickly whether a sentence could end before the text's last word."""
    last = _LAST_LETTER.search(text)
    return bool(last and _SENTENCE_END.search(text, endpos=last.start()))


def sentences_of(text: str, language: str | None = None) -> tuple[list[str], list[str]]:
    """Returns the sentences, and the gaps before, between and after them.

    A line break always ends a sentence. `language` is a code such as de, de_DE or deu_Latn.
    Languages that the splitter lacks get English's rules, which know other scripts' full stops.
    """
    code = iso_code(language or "en") or "en"
    sentences, gaps = [], [""]
    for line in text.splitlines(keepends=True):
        for start, end in itertools.pairwise([0, *_cuts(line, code), len(line)]):
            piece = line[start:end]
            if is_blank(piece):
                gaps[-1] += piece
                continue
            before, sentence, after = piece.partition(piece.strip())
            gaps[-1] += before
            sentences.append(sentence)
            gaps.append(after)
    return sentences, gaps


def joined(sentences: Sequence[str], gaps: Sequence[str]) -> str:
    """Joins sentences with the gaps that `sentences_of` found."""
    parts = [gaps[0]]
    for number, (sentence, gap) in enumerate(zip(sentences, gaps[1:], strict=True), 1):
        parts += [sentence, gap_after(sentence, gap, is_last=number == len(sentences))]
    return "".join(parts)


def gap_after(sentence: str, gap: str, is_last: bool) -> str:
    """Chinese has no space between sentences, so one is added where the output's script has."""
    return " " if not gap and not is_last and _needs_space_after(sentence) else gap


def _needs_space_after(sentence: str) -> bool:
    last = next(itertools.filterfalse(is_mark, reversed(sentence)), None)
    return last is not None and unicodedata.east_asian_width(last) not in ("W", "F")


def _cuts(line: str, language: str) -> list[int]:
    """Returns the position at which each sentence after the first starts.

    sentencex never cuts inside quotation marks or brackets, so it also reads the line without them.
    """
    marks = find_marks(line)
    unmarked = [index for index in range(len(line)) if index not in marks.positions]
    content = [index for index in unmarked if not line[index].isspace()]
    found = _starts(line, language)
    if marks.positions:
        plain = "".join(line[index] for index in unmarked)
        found += [unmarked[start] for start in _starts(plain, language) if start < len(plain)]

    # From here on, a sentence's start is the index in `content` of its first character.
    starts = {0, *(bisect.bisect_left(content, position) for position in found)}
    inside_a_sentence: set[int] = set()
    for enclosure in marks.enclosures:
        first = bisect.bisect_left(content, enclosure.start)
        following = bisect.bisect_left(content, enclosure.end)
        preceded, length = first not in starts, enclosure.end - enclosure.start
        # A short parenthesis ends no sentence, even if a capital follows, as German nouns have.
        is_aside = preceded and not enclosure.is_quotation and length <= _LONGEST_ATTACHED
        followed = _sentence_goes_on(line, enclosure)
        if followed or (is_aside and first < following and line[content[following - 1]] in ".!?"):
            inside_a_sentence.add(following)
        is_inline = preceded and followed and length <= _LONGEST_INLINE
        is_attached = (preceded or followed) and length <= _LONGEST_ATTACHED
        if is_inline or is_attached:
            inside_a_sentence.update(range(first + 1, following))
    kept = sorted(starts - inside_a_sentence - {0, len(content)})
    return [_with_opening_marks(content[start - 1], content[start], marks) for start in kept]


def _starts(text: str, language: str) -> list[int]:
    return [each["start_index"] for each in sentencex.get_sentence_boundaries(language, text)]


def _sentence_goes_on(line: str, enclosure: Enclosure) -> bool:
    """Returns whether the text after the closing mark belongs to the same sentence."""
    after = line[enclosure.end + 1 : enclosure.end + 2]
    if after.isalpha() or after in tuple(",;:.!?"):
        return True
    letter = _NEXT_LETTER.match(line, enclosure.end + 1)
    return letter is not None and letter[1].islower()


def _with_opening_marks(previous: int, first: int, marks: Marks) -> int:
    """Moves a cut back from a sentence's `first` character to the marks that open it."""
    return next((index for index in range(previous + 1, first) if index in marks.opening), first)
