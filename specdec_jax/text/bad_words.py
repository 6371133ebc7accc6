"""Turns the words that a user bans into the token sequences that would spell them.

A word has other tokens after a space than after a bracket: `▁Berlin`, but `▁(` and `Berlin`.
The second spelling also ends longer words, so it is banned only after a token that ends a word.
"""

import dataclasses
import functools
import heapq
from collections.abc import Sequence

from specdec_jax.text.vocabulary import Vocabulary
from specdec_jax.text.words import continues_words

Spelling = tuple[int, ...]

# A word is tokenized after each of these, since a vocabulary may merge a mark with its letters.
_CONTEXTS = ("", "(", '"', "a-", "a/", "a'")
# A model that is denied a word often spells it from smaller pieces, so the shortest such spellings
# are banned too. Every spelling is checked in every step, so a long list gets fewer for each word.
_RESPELLINGS_OF_A_WORD = 64
_RESPELLINGS_OF_A_LIST = 4096
_LONGEST_PIECE = 32


@dataclasses.dataclass(frozen=True)
class BannedWords:
    anywhere: tuple[Spelling, ...] = ()
    after_boundary: tuple[Spelling, ...] = ()
    """These are banned at the start of the output, and after one of the `boundaries`."""
    boundaries: tuple[int, ...] = ()
    """The tokens after which a new word starts, such as punctuation."""


class Speller:
    """Finds the token sequences with which a vocabulary can spell a phrase."""

    def __init__(self, vocabulary: Vocabulary):
        self._vocabulary = vocabulary
        self._ids = {p: i for p, i in vocabulary.ids.items() if p not in vocabulary.special}
        # An unknown token in a context could swallow the first word of a phrase.
        encoded = {context: tuple(vocabulary.encode(context)) for context in _CONTEXTS}
        self._contexts = {text: ids for text, ids in encoded.items() if not self._has_unknown(ids)}

    def banned(self, phrases: Sequence[str]) -> BannedWords:
        """Returns what to ban. A phrase that the vocabulary cannot spell is left to `fill_gaps`."""
        count = min(_RESPELLINGS_OF_A_WORD, _RESPELLINGS_OF_A_LIST // len(phrases))
        anywhere, after_boundary = set[Spelling](), set[Spelling]()
        for phrase in phrases:
            anywhere_ids, boundary_ids = self._spellings(phrase.strip())
            anywhere.update(*(self._respelt(ids, count) for ids in anywhere_ids))
            after_boundary.update(
                *(self._respelt(ids, count) for ids in boundary_ids - anywhere_ids)
            )
        after_boundary -= anywhere
        boundaries = self._boundaries if after_boundary else ()
        return BannedWords(tuple(sorted(anywhere)), tuple(sorted(after_boundary)), boundaries)

    def _spellings(self, phrase: str) -> tuple[set[Spelling], set[Spelling]]:
        """Returns the tokenizer's spellings to ban anywhere, and those to ban after a boundary."""
        anywhere_ids, boundary_ids = {tuple(self._vocabulary.encode(f" {phrase}"))}, set[Spelling]()
        for context, context_ids in self._contexts.items():
            ids = self._vocabulary.encode(context + phrase)
            shared = _common_prefix_length(context_ids, ids)
            # If the context's tokens changed, the spelling holds the punctuation mark itself.
            if shared == len(context_ids) and continues_words(phrase[0]):
                boundary_ids.add(tuple(ids[shared:]))
            else:
                anywhere_ids.add(tuple(ids[shared:]))
        usable = {ids for ids in anywhere_ids | boundary_ids if ids and not self._has_unknown(ids)}
        return anywhere_ids & usable, boundary_ids & usable

    def _has_unknown(self, ids: Spelling) -> bool:
        return self._vocabulary.unknown in map(self._vocabulary.piece, ids)

    def _respelt(self, ids: Spelling, count: int) -> set[Spelling]:
        """Returns `ids`, and the `count` shortest token sequences that have the same text."""
        text = "".join(map(self._vocabulary.piece, ids))
        endings: dict[int, list[Spelling]] = {len(text): [()]}
        for start in reversed(range(len(text))):
            candidates = [
                (self._ids[text[start:end]], *ending)
                for end in range(start + 1, min(start + _LONGEST_PIECE, len(text)) + 1)
                if text[start:end] in self._ids
                for ending in endings[end]
            ]
            endings[start] = heapq.nsmallest(count, candidates, key=len)
        return {ids, *endings[0]}

    @functools.cached_property
    def _boundaries(self) -> tuple[int, ...]:
        texts = {token: self._vocabulary.decode([token]) for token in self._vocabulary.ids.values()}
        return tuple(
            sorted(token for token, text in texts.items() if not continues_words(text[-1:] or " "))
        )


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
