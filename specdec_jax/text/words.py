"""Tells where a word or a phrase begins in a text."""

import unicodedata
from collections.abc import Iterator

_SCRIPTS_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


def continues_words(character: str) -> bool:
    """Returns whether it is a letter or digit of a script that puts spaces between words."""
    if unicodedata.name(character, "").startswith(_SCRIPTS_WITHOUT_SPACES):
        return False
    return unicodedata.category(character)[0] in "LMN"


def splits_a_word(text: str, index: int) -> bool:
    """Returns whether the characters before `index` and at it belong to one word."""
    return 0 < index < len(text) and all(map(continues_words, text[index - 1 : index + 1]))


def occurrences(phrase: str, text: str) -> Iterator[range]:
    """Yields each place where the text has the phrase, unless it begins inside another word."""
    start = text.find(phrase)
    while start >= 0:
        if not splits_a_word(text, start):
            yield range(start, start + len(phrase))
        start = text.find(phrase, start + 1)


def begins_with(text: str, phrase: str) -> bool:
    """Returns whether the text begins with the whole phrase, whatever white space surrounds it."""
    text, phrase = text.lstrip(), phrase.strip()
    return text.startswith(phrase) and not splits_a_word(text, len(phrase))
