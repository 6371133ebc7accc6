"""Recognises a task prefix that the user wrote in a source, to repeat it for each sentence."""

import re
from collections.abc import Iterable

from specdec_jax.text.languages import code_of
from specdec_jax.text.sentences import sentences_of

_USUAL_TASKS = (
    r">>[\w-]+<<",  # This is how Marian names the target language.
    r"<2[\w-]+>",  # This is how MADLAD-400 does.
    r"(?i:translate(?: [\w()-]+){0,4} (?:to|into)(?: [\w()-]+){1,3}) ?:",
    r"(?i:translate|summari[sz]e|paraphrase|simplify|grammar|gec):",
)
_LANGUAGES = re.compile(r"(?i)\btranslate(?:.*? (\w+))? (?:to|into) (\w+)")


def languages_in(task: str) -> tuple[str | None, str | None]:
    """Returns the codes of the source's and the target's language, as far as a task names them."""
    found = _LANGUAGES.search(task)
    return (code_of(found[1] or ""), code_of(found[2])) if found else (None, None)


class SentenceSplitter:
    def __init__(self, prefixes: Iterable[str], language: str | None):
        """`prefixes` are the checkpoint's own task prefixes and language tokens."""
        longest_first = sorted({prefix.strip() for prefix in prefixes} - {""}, key=len)[::-1]
        # A prefix that ends in a letter must not match the start of a longer word.
        checkpoints = [rf"{re.escape(prefix)}(?:(?<!\w)|(?!\w))" for prefix in longest_first]
        self._task = re.compile(rf"(?:(?:{'|'.join([*checkpoints, *_USUAL_TASKS])})\s*)+")
        self._language = language

    def split(self, text: str, language: str | None = None) -> tuple[list[str], list[str]]:
        """Returns n sentences, each led by the task, and the n + 1 stretches of space around them.

        "translate English to French: Hi. Go." gives "translate English to French: Hi." and
        "translate English to French: Go.". A sentence with a task of its own changes the task.
        `language` applies if the splitter has none of its own.
        """
        language = self._language or language
        body = text.lstrip()
        task = self.task_of(body)
        sentences, gaps = sentences_of(body.removeprefix(task), language)
        if not sentences:  # The text is blank, or is nothing but a task.
            return sentences_of(text, language)
        leading_space = text[: len(text) - len(body)]
        gaps[0] = leading_space + gaps[0]
        sources = []
        for sentence in sentences:
            new_task = self.task_of(sentence)
            task = new_task or task
            sources.append(task + sentence.removeprefix(new_task))
        return sources, gaps

    def task_of(self, text: str) -> str:
        """Returns the task that the text begins with, or else nothing."""
        found = self._task.match(text)
        return found[0] if found else ""
