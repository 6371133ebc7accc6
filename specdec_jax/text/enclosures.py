"""Finds the quotation marks and brackets in a line of text, and pairs them."""

import collections
import dataclasses
import unicodedata

# Each opening quotation mark has the marks that may close it. Languages disagree on directions.
_CLOSING_QUOTES = {
    '"': '"”“',
    "“": '"”“',
    "„": '"”“',
    "”": "”",
    "'": "'\u2019",
    "\u2018": "'\u2019",
    "\u201a": "'\u2019\u2018",
    "\u2019": "\u2019",
    "`": "`'",
    "«": "»",
    "»": "«»",
    "\u2039": "\u203a",
    "\u203a": "\u2039\u203a",
    "「": "」",
    "『": "』",
    "\uff02": "\uff02",
}
_QUOTES = {*_CLOSING_QUOTES, *"".join(_CLOSING_QUOTES.values())}
_APOSTROPHES = "'\u2019`"
_MAX_DEPTH = 32  # Older unclosed marks are forgotten, which keeps the search linear.


@dataclasses.dataclass(frozen=True)
class Enclosure:
    """A quotation or a stretch in brackets, given by the positions of its two marks."""

    start: int
    end: int
    is_quotation: bool


@dataclasses.dataclass(frozen=True)
class Marks:
    positions: set[int]
    """The positions of all quotation marks and brackets."""
    opening: set[int]
    """The positions of the opening marks, whether or not they are closed later."""
    enclosures: list[Enclosure]


def is_mark(character: str) -> bool:
    """Returns whether the character can be a quotation mark or a bracket."""
    return character in _QUOTES or _opens_bracket(character) or _closes_bracket(character)


def find_marks(line: str) -> Marks:
    """Returns the line's marks. An apostrophe inside a word is not one."""
    marks = Marks(set(), set(), [])
    unclosed: collections.deque[int] = collections.deque(maxlen=_MAX_DEPTH)
    for index, mark in enumerate(line):
        if not is_mark(mark):
            continue
        before, after = line[index - 1 : index] or " ", line[index + 1 : index + 2] or " "
        if mark in _APOSTROPHES and before.isalnum() and after.isalnum():
            continue
        marks.positions.add(index)
        follows_space = before.isspace() or index - 1 in marks.opening
        starts_word = mark in _QUOTES and follows_space and after.isalnum()
        partners = [start for start in unclosed if _closes(mark, line[start])]
        if partners and not starts_word:
            while unclosed.pop() != partners[-1]:
                pass
            marks.enclosures.append(Enclosure(partners[-1], index, mark in _QUOTES))
        elif _opens_bracket(mark) or (
            mark in _CLOSING_QUOTES and (follows_space or after.isalnum())
        ):
            unclosed.append(index)
            marks.opening.add(index)
    return marks


def _closes(mark: str, opening: str) -> bool:
    if opening in _CLOSING_QUOTES:
        return mark in _CLOSING_QUOTES[opening]
    return _closes_bracket(mark)


def _opens_bracket(character: str) -> bool:
    return character == "<" or unicodedata.category(character) == "Ps"


def _closes_bracket(character: str) -> bool:
    return character == ">" or unicodedata.category(character) == "Pe"
