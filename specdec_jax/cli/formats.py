"""A result as a row of the output: a line of text, a JSON record, or a row of the input's table."""

import dataclasses
import json
import warnings
from typing import Any

from specdec_jax.files.tables import TableRow
from specdec_jax.result import Result, as_record


@dataclasses.dataclass
class Formatter:
    format: str  # text, jsonl or table
    _renamed: set[str] = dataclasses.field(default_factory=set)

    def row(self, result: Result, record: Any, first: bool) -> bytes:
        """`record` is what the input's row held."""
        if self.format == "table":
            return record.with_output(result.text, first)
        if self.format == "text":
            return f"{' '.join(result.text.splitlines())}\n".encode()
        if isinstance(record, TableRow):
            record = dict(zip(record.header, record.cells, strict=True))
        ours = as_record(result)
        for key, value in (record or {}).items():
            ours[self._free(key, ours, record)] = value
        return f"{json.dumps(ours, ensure_ascii=False)}\n".encode(errors="backslashreplace")

    def _free(self, key: str, ours: dict[str, Any], record: dict[str, Any]) -> str:
        """The input's key, or another name for it if one of ours has that."""
        name = key
        while name in ours or (name != key and name in record):
            name = f"input_{name}"
        if name != key and key not in self._renamed:
            self._renamed.add(key)
            warnings.warn(
                f"{key!r} is a key of ours, so the input's is kept as {name!r}", stacklevel=2
            )
        return name
