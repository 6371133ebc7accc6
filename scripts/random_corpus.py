"""Writes made-up parallel text with Multi30k's file names: random_corpus.py FOLDER TRAIN TEST.

TRAIN and TEST are numbers of lines. A target is its source with each word replaced by another, so
a model can learn the task, on a machine that has no corpus. Drafting it is far easier than
drafting a real language.
"""

import itertools
import random
import sys
from pathlib import Path

SYLLABLES = [consonant + vowel for consonant in "bdgklmnst" for vowel in "aeiou"]
WORDS = [first + second for first, second in itertools.product(SYLLABLES, repeat=2)]


def write_corpus(folder: Path, training_lines: int, test_lines: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    translation = dict(zip(WORDS, chance.sample(WORDS, len(WORDS)), strict=True))
    frequencies = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
    for name, count in {"train": training_lines, "test2016": test_lines}.items():
        lengths = [chance.randint(9, 14) for _ in range(count)]
        sources = [chance.choices(WORDS, cum_weights=frequencies, k=length) for length in lengths]
        targets = [[translation[word] for word in source] for source in sources]
        for language, lines in {"en": sources, "de": targets}.items():
            text = "".join(f"{' '.join(words)}\n" for words in lines)
            (folder / f"{name}.{language}").write_text(text)


if __name__ == "__main__":
    write_corpus(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
