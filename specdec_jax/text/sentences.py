"""Cuts a text into sentences, and joins their translations with the same spacing."""

import itertools
import unicodedata
from collections.abc import Sequence

import sentencex

from specdec_jax.files.examples import is_blank


def sentences_of(text: str, language: str | None = None) -> tuple[list[str], list[str]]:
    """The sentences, and the gaps before, between and after them. A line break always ends one.

    `language` is a model's own code, such as de or de_DE. Those that the splitter lacks get the
    rules of English, which know the full stops of other scripts too.
    """
    code, sentences, gaps = (language or "en").partition("_")[0], [], [""]
    for line in text.splitlines(keepends=True):
        starts = {
            0,
            *(each["start_index"] for each in sentencex.get_sentence_boundaries(code, line)),
        }
        for start, end in itertools.pairwise([*sorted(starts), len(line)]):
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
    """Chinese has no space between sentences, so one is added where the new script needs it."""
    text = gaps[0]
    for index, (sentence, gap) in enumerate(zip(sentences, gaps[1:], strict=True), 1):
        spaced = sentence and unicodedata.east_asian_width(sentence[-1]) not in "WF"
        text += sentence + (gap or " " * bool(spaced and index < len(sentences)))
    return text
