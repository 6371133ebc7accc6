"""Examples from what a Python caller passes: texts, token ids, or a tokenizer's output."""

import dataclasses
import io
import numbers
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from typing import Any

import numpy as np

from specdec_jax.errors import explained, require, shown
from specdec_jax.files.examples import Example, TokenIds
from specdec_jax.files.rows import trimmed


def examples_of(given: Any, name: str, pad_token: int | None = None) -> list[Example]:
    """Returns an example for each source. `name` is the argument's, for messages.

    As in transformers, `pad_token` marks padding among ids that come with no attention mask.
    """
    is_file = isinstance(given, io.TextIOBase)
    return list(_as_examples(_items(given, name, pad_token), name, is_file))


def lazy_examples(given: Iterable[Any], name: str) -> Iterator[Example]:
    """Reads each text or sequence of ids only when its example is asked for."""
    return _as_examples(given, name, isinstance(given, io.TextIOBase))


def is_lazy(given: Any) -> bool:
    """Returns whether this is a stream of sources, such as a generator, with no known length."""
    return isinstance(given, Iterable) and not isinstance(given, Sized)


def _as_examples(items: Iterable[Any], name: str, is_file: bool) -> Iterator[Example]:
    for index, item in enumerate(items):
        place = f"{name}[{index}]"
        if isinstance(item, str):
            yield Example(trimmed(item) if is_file or item.endswith("\n") else str(item), place)
        else:
            yield Example(_token_ids(item, place), place)


def with_targets(examples: list[Example], targets: Any, name: str) -> list[Example]:
    values = [target.source for target in examples_of(targets, name)]
    return list(_with_field(examples, "target", values, name))


def with_options_for_each(
    examples: Iterable[Example], options: Mapping[str, Any]
) -> tuple[Iterator[Example], dict[str, Any]]:
    """Moves a `prefix` or a `target_prefix` that has one value for each source into the examples.

    Returns those examples, and the other options.
    """
    others = dict(options)
    if _is_a_list(options.get("prefix")):
        prefixes = ["" if each is None else each for each in others.pop("prefix")]
        for index, prefix in enumerate(prefixes):
            require(isinstance(prefix, str), f"prefix[{index}] must be text, not {shown(prefix)}")
        examples = _with_field(examples, "prefix", prefixes, "prefix")
    if _is_a_list(options.get("target_prefix")):
        given = ["" if each is None else each for each in others.pop("target_prefix")]
        targets = [target.source for target in examples_of(given, "target_prefix")]
        examples = _with_field(examples, "target", targets, "target_prefix")
    return iter(examples), others


def _is_a_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _with_field(
    examples: Iterable[Example], field: str, values: list[Any], name: str
) -> Iterator[Example]:
    """Yields each example with its own one of the `values`, which the argument `name` gave."""
    if isinstance(examples, Sized):
        count = len(examples)
        require(count == len(values), f"there are {count} sources, and {name} has {len(values)}")
    count = 0
    for count, example in enumerate(examples, 1):
        require(count <= len(values), f"{name} has {len(values)}, and there are more sources")
        yield dataclasses.replace(example, **{field: values[count - 1]})
    require(count == len(values), f"there are {count} sources, and {name} has {len(values)}")


def _items(given: Any, name: str, pad_token: int | None) -> list[Any]:
    """Returns the texts or the id sequences that `given` holds."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, Mapping):
        require(
            "input_ids" in given,
            f"{name} is a mapping with the keys {shown(list(given))}; give its texts, "
            "or a tokenizer's output with input_ids",
        )
        return _unpadded(given["input_ids"], given.get("attention_mask"), pad_token)
    if hasattr(given, "ids") and hasattr(given, "lengths"):  # It is a `Source` or an `Output`.
        pairs = zip(given.ids.tolist(), given.lengths.tolist(), strict=True)
        return [ids[:length] for ids, length in pairs]
    require(
        not hasattr(given, "columns"),
        f"{name} is a table, whose iteration would give its column names; give one column",
    )
    if getattr(given, "ndim", None) == 2:
        return _unpadded(given, None, pad_token)
    require(
        isinstance(given, Iterable) and not isinstance(given, bytes),
        f"{name} is {type(given).__name__}, not text or token ids",
    )
    return _as_batch(given)


def _as_batch(given: Any) -> list[Any]:
    """Returns the items as a list, in which a flat list of ints is one sequence."""
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    is_one_sequence = items and all(isinstance(item, numbers.Integral) for item in items)
    return [items] if is_one_sequence else items


def _unpadded(input_ids: Any, attention_mask: Any, pad_token: int | None) -> list[TokenIds]:
    with explained("input_ids and attention_mask must be arrays or lists"):
        rows = [_token_ids(row, f"input_ids[{n}]") for n, row in enumerate(_as_batch(input_ids))]
        if attention_mask is None:
            masks = [[token != pad_token for token in row] for row in rows]
        else:
            masks = [np.asarray(mask).tolist() for mask in _as_batch(attention_mask)]
        same_shape = list(map(len, rows)) == list(map(len, masks))
    require(same_shape, "attention_mask must have the shape of input_ids")
    return [
        tuple(token for token, kept in zip(row, mask, strict=True) if kept)
        for row, mask in zip(rows, masks, strict=True)
    ]


def _token_ids(item: Any, place: str) -> TokenIds:
    values = item.tolist() if hasattr(item, "tolist") else item
    require(
        isinstance(values, list | tuple),
        f"{place} is {type(item).__name__}, not text or token ids",
    )
    require(
        all(isinstance(token, numbers.Integral) and int(token) >= 0 for token in values),
        f"{place} must hold token ids, which are whole numbers from 0, not {shown(values)}",
    )
    return tuple(map(int, values))
