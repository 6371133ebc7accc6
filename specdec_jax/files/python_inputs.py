"""Examples from what a Python caller passes: texts, token ids, or a tokenizer's output."""

import dataclasses
import io
import numbers
from collections.abc import Iterable, Mapping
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
    examples = []
    for index, item in enumerate(_items(given, name, pad_token)):
        place = f"{name}[{index}]"
        if isinstance(item, str):
            source: str | TokenIds = trimmed(item) if is_file or item.endswith("\n") else str(item)
        else:
            source = _token_ids(item, place)
        examples.append(Example(source, place))
    return examples


def with_targets(examples: list[Example], targets: Any, name: str) -> list[Example]:
    own = examples_of(targets, name)
    require(
        len(own) == len(examples), f"there are {len(examples)} sources, and {name} has {len(own)}"
    )
    return [
        dataclasses.replace(example, target=target.source)
        for example, target in zip(examples, own, strict=True)
    ]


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
    """A flat list of ints is one sequence."""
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
