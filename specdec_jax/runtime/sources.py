"""Turns an example's source and target into token ids, within the model's limits."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from specdec_jax.errors import SpecDecError, option, require, warn
from specdec_jax.files.examples import Example, TokenIds, is_blank
from specdec_jax.functional.rules import Rules
from specdec_jax.options.decoding import MAX_NEW_TOKENS, NO_TARGET_LANGUAGE, DecodeOptions
from specdec_jax.runtime.pretrained import Conventions, source_limit
from specdec_jax.text.tokenizer import Encoded


class SourceEncoder:
    """Splits, tokenizes and checks the sources of one job."""

    def __init__(self, model: Conventions, options: DecodeOptions):
        """Checks the options against the model at once."""
        self._model, self._options, tokenizer = model, options, model.tokenizer
        self.limit, self._frame = source_limit(model.config, options), tokenizer.frame(options)
        self._splitter = None
        if options.split:
            prefixes = model.generation.task_prefixes
            self._splitter = tokenizer.splitter(options.source_lang, prefixes)
        self._lacks_language = False
        if tokenizer.languages and tokenizer.languages.target != "source":
            tokens = getattr(model.generation_for(options), tokenizer.languages.target)
            self._lacks_language = not any(map(tokenizer.is_language, np.atleast_1d(tokens)))

    def require_target_language(self, target: Sequence[int] = ()) -> None:
        """Refuses to let a multilingual model write whichever language it likes.

        `target` is what the output is given to start with, which may name the language.
        """
        is_named = not self._lacks_language or any(map(self._model.tokenizer.is_language, target))
        require(
            is_named or NO_TARGET_LANGUAGE in self._options.ignore_settings,
            f"{self._model.name} writes many languages; give --target-lang or, if it was trained "
            f"to do without, {option('ignore_settings', [NO_TARGET_LANGUAGE])}",
        )

    def split(self, example: Example) -> tuple[list[Example], list[str]]:
        """Returns the parts that are decoded each by itself, and the text around and between them.

        Without the `split` option, the only part is the example.
        """
        if self._splitter is None:
            return [example], ["", ""]
        require(
            isinstance(example.source, str), f"{example.place} is token ids, so it has no split"
        )
        sentences, gaps = self._splitter.split(str(example.source))
        place = f"a sentence of {example.place}"
        return [Example(text, place, prefix=example.prefix) for text in sentences], gaps

    def prefix_of(self, example: Example) -> str:
        if example.prefix is not None:
            return example.prefix
        return self._model.generation.prefix_for(self._options, example.source)

    def text_of(self, example: Example) -> str:
        """Returns the text that the model reads, with the prefix."""
        if isinstance(example.source, str):
            return self.prefix_of(example) + example.source
        return self._model.tokenizer.decode_source(example.source)

    def encode(self, example: Example) -> Encoded:
        """Returns the source's ids. One over the limit is refused, unless cutting is allowed."""
        model = self._model
        if isinstance(example.source, str):
            source = model.tokenizer.encode_source(self.text_of(example), self.limit, self._frame)
        else:
            require(
                not self.prefix_of(example),
                f"{example.place} is token ids, to which a prefix cannot be added; "
                "tokenize the prefix with it",
            )
            source = self._given_ids(example.source)
        require(source.ids, f"{example.place} has no token ids")
        if source.truncated and not self._options.cuts_sources:
            raise self._too_long(example)
        vocab_size = model.config.source_vocab_size or model.config.vocab_size
        require(
            max(source.ids, default=0) < vocab_size,
            f"{example.place} has a token that the model of {model.name} lacks",
        )
        return source

    def encode_all(self, examples: Iterable[Example]) -> Iterator[Encoded]:
        """Encodes each example, and at the end warns of those that were cut."""
        count = cut = 0
        for source in map(self.encode, examples):
            count += 1
            if source.truncated:
                cut += 1
            yield source
        self.warn_of_cuts(cut, count)

    def check_length(self, example: Example) -> None:
        """Refuses a source over the limit. Most are far too short to need tokenizing for that."""
        if isinstance(example.source, str):
            normalized = unicodedata.normalize("NFKC", self.text_of(example))
            # A byte becomes at most two tokens, and there are at most four special ones.
            may_be_long = 2 * len(normalized.encode(errors="replace")) + 4 > self.limit
            if self._options.cuts_sources or not may_be_long:
                return
        self.encode(example)

    def warn_of_cuts(self, cut: int, count: int) -> None:
        if cut:
            warn(f"{cut} of {count} sources were cut to {self.limit} tokens", stacklevel=3)

    def _given_ids(self, ids: TokenIds) -> Encoded:
        """Ids are used as they are. A source that is cut keeps its closing special tokens."""
        if len(ids) <= self.limit:
            return Encoded(list(ids), truncated=False)
        closing = self._frame[1]
        if list(ids[len(ids) - len(closing) :]) != closing:
            closing = []
        return Encoded([*ids[: self.limit - len(closing)], *closing], truncated=True)

    def _too_long(self, example: Example) -> SpecDecError:
        model = self._model
        raising = "" if model.config.max_positions else ", or raise it with --max-source-tokens"
        return SpecDecError(
            f"{example.place} is over the limit of {self.limit} tokens for a source of "
            f"{model.name}; split it, as {option('split', 'sentences')} does, "
            f"give {option('truncate', True)} to cut it at the limit{raising}"
        )


def whole_target(model: Conventions, rules: Rules, target: str | TokenIds, place: str) -> list[int]:
    """Returns the ids of an output that is to be scored. A text gets the end token."""
    limit = model.config.max_positions or MAX_NEW_TOKENS
    if isinstance(target, str):
        frame = model.target_frame(rules)
        target = tuple(model.tokenizer.encode_target(target.strip(), limit + 1, frame).ids)
    require(target, f"the target of {place} is empty")
    return _checked_target(model, target, limit, place, advice="")


def target_prefix(
    model: Conventions, rules: Rules, prefix: str | TokenIds, place: str, source_length: int
) -> list[int]:
    """Returns the ids that an output must start with. They leave room for one more token."""
    limit = rules.cap(source_length) - 1
    if isinstance(prefix, str):
        if is_blank(prefix):
            return []
        opening, _ = model.target_frame(rules)
        prefix = tuple(model.tokenizer.encode_target(prefix.strip(), limit + 1, (opening, [])).ids)
    return _checked_target(model, prefix, limit, place, "; raise --max-new-tokens, which counts it")


def _checked_target(
    model: Conventions, ids: TokenIds, limit: int, place: str, advice: str
) -> list[int]:
    require(len(ids) <= limit, f"the target of {place} is over {limit} tokens{advice}")
    require(
        max(ids, default=0) < model.config.vocab_size,
        f"the target of {place} has a token that the model lacks",
    )
    return list(ids)
