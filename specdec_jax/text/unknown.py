"""Fills in the places where a model wrote its token for an unknown character.

T5 has no token for `<`, `{` or `Ł`. It reads each as unknown, and mostly copies that to its output.
So where the text around such a place is the same as in the source, the source says what it is.
"""

import collections
import re
from collections.abc import Hashable, Iterator, Sequence

from specdec_jax.text.words import occurrences

GAP = "\ufdd0"  # This stands for the unknown token. Unicode reserves it, so no text has it.
MARK = "\N{DOUBLE QUESTION MARK}"
_GAPS = re.compile(f"{GAP}+")
_REACH = 40  # This many characters on each side of a gap help to identify it.


def fill_gaps(
    output: str, source: str = "", lost: Sequence[str] = (), bad_words: Sequence[str] = ()
) -> str:
    """Replaces each GAP of the output with the source's text, or with MARK if that is unclear.

    `source` has a GAP for each text in `lost`. Writing _ for a GAP, take the source `dose _ 5 mg`
    and `lost` ["<"]. In `Dosis _ 5 mg f_r _rzte`, only the first gap can then be filled.
    A gap whose text would help to spell one of the `bad_words` gets MARK too.
    """
    texts = iter(lost)
    known = collections.defaultdict(list)
    for gap in _GAPS.finditer(source):
        text = "".join(next(texts, MARK) for _ in gap[0])
        for clue in _clues(gap):
            known[clue].append(text)
    needed = collections.Counter(clue for gap in _GAPS.finditer(output) for clue in _clues(gap))

    def filled(gap: re.Match[str]) -> str:
        for clue in _clues(gap):
            if len(set(known[clue])) == 1 and needed[clue] <= len(known[clue]):
                return known[clue][0]
        return MARK

    between, fillings = _GAPS.split(output), list(map(filled, _GAPS.finditer(output)))
    # A mark ends a word, so marking one gap may uncover another banned phrase.
    while True:
        text, places = _joined(between, fillings)
        banned = {
            index
            for phrase in bad_words
            for found in occurrences(" ".join(phrase.split()), text)
            for index in found
        }
        allowed = [
            filling if banned.isdisjoint(place) else MARK
            for filling, place in zip(fillings, places, strict=True)
        ]
        if allowed == fillings:
            return text
        fillings = allowed


def _joined(between: list[str], fillings: list[str]) -> tuple[str, list[range]]:
    """Returns the text with a filling between each two parts, and the place of each filling."""
    text, places = between[0], []
    for filling, after in zip(fillings, between[1:], strict=True):
        places.append(range(len(text), len(text) + len(filling)))
        text += filling + after
    return text, places


def _clues(gap: re.Match[str]) -> Iterator[Hashable]:
    """Yields keys that recognise a gap by the words around it, the most reliable first.

    `left` and `right` are the letters that touch it, and `earlier` and `later` are the next words.
    """
    before = gap.string[max(gap.start() - _REACH, 0) : gap.start()].casefold()[::-1]
    after = gap.string[gap.end() : gap.end() + _REACH].casefold()
    (left, earlier), (right, later) = _words(before), _words(after)
    yield left, right, earlier, later
    yield left, right, None, later
    yield left, right, earlier, None
    yield left, right
    # A pair around one word, as in `{count}`, is known even if the word is translated.
    for side, touching, other in (("opens", left, after), ("closes", right, before)):
        if not touching and re.match(rf"\w+{GAP}+(?!\w)", other):
            yield side


def _words(text: str) -> tuple[str, str]:
    """Returns the word that `text` starts with, if any, and the next word."""
    match = re.match(r"(\w*)\W*(\w*)", text)
    assert match
    return match[1], match[2]
