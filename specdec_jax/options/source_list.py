"""Sources that a Python caller passes in the place of an input file, in any form that decodes."""

from collections.abc import Iterable, Mapping
from typing import Any

from specdec_jax.errors import require
from specdec_jax.files.encoding import check_text
from specdec_jax.files.examples import Example
from specdec_jax.files.python_inputs import examples_of, is_lazy
from specdec_jax.files.token_ids import SpecialTokens
from specdec_jax.options.text_list import TextList


class SourceList(TextList):
    """Texts, token ids, arrays of features, a `Source`, or a tokenizer's output."""

    def __init__(self, name: str, given: Any):
        if isinstance(given, Mapping):
            holds_sources = "input_ids" in given
        else:
            holds_sources = isinstance(given, Iterable) or hasattr(given, "lengths")
        require(
            holds_sources and not isinstance(given, bytes),
            f"{name} must be a file's path or a list of texts, not {type(given).__name__}; "
            "a drafter also learns from token ids, arrays, a Source or a tokenizer's output",
        )
        self._name, self._examples = name, examples_of(given, name)
        self._given = [each.source for each in self._examples] if is_lazy(given) else given
        for example in self._examples:
            if isinstance(example.source, str):
                check_text(example.source, example.place)

    def for_model(self, special: SpecialTokens) -> list[Example]:
        """Returns the sources without the padding that a model with these tokens would drop."""
        return examples_of(self._given, self._name, special)
