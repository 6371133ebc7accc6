"""The rows of a Parquet file, a batch at a time."""

import datetime
import re
from collections.abc import Iterator
from typing import IO, Any

from specdec_jax.errors import require

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20  # Without a buffer size, pyarrow reads a whole row group into memory.


def records(file: IO[bytes], name: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # It is slow to import.

    table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    columns = table.schema_arrow.names
    require(
        len(set(columns)) == len(columns),
        f"{name} has several columns of one name, among: {', '.join(columns)}",
    )
    for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
        values = [_values_of(column) for column in batch.columns]
        for row in zip(*values, strict=True):
            yield dict(zip(columns, row, strict=True))


def _values_of(column: Any) -> list[Any]:
    """Python's types for time have no nanoseconds, so a time that has those is read as text."""
    if getattr(column.type, "unit", None) == "ns":
        return column.cast("string").to_pylist()
    if _holds_nanoseconds(column.type):
        return [_nested_value(scalar) for scalar in column]
    return column.to_pylist()


def _holds_nanoseconds(kind: Any) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return getattr(kind, "unit", None) == "ns" or any(map(_holds_nanoseconds, inner))


def _nested_value(scalar: Any) -> Any:
    """Does what `as_py` does, which needs pandas for nanoseconds."""
    import pyarrow

    if not (scalar.is_valid and _holds_nanoseconds(scalar.type)):
        return scalar.as_py()
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _nested_value(value) for name, value in scalar.items()}
    if isinstance(scalar, pyarrow.MapScalar):
        return [tuple(map(_nested_value, entry.values())) for entry in scalar.values]
    if isinstance(scalar, pyarrow.ListScalar):
        return [_nested_value(item) for item in scalar.values]
    return _time_of(scalar)


def _time_of(scalar: Any) -> Any:
    """Returns Python's value for a time in nanoseconds or, if that would lose digits, its text."""
    import pyarrow

    if isinstance(scalar, pyarrow.TimestampScalar):
        coarser = pyarrow.timestamp("us", scalar.type.tz)
    elif isinstance(scalar, pyarrow.DurationScalar):
        coarser = pyarrow.duration("us")
    else:
        coarser = pyarrow.time64("us")
    microseconds, nanoseconds = divmod(scalar.value, 1000)
    time = pyarrow.scalar(microseconds, coarser).as_py()
    if not nanoseconds:
        return time
    if isinstance(time, datetime.timedelta):
        text = str(time) if time.microseconds else f"{time}.000000"
    else:
        text = time.isoformat(timespec="microseconds")
    return re.sub(r"(?<=\.\d{6})", f"{nanoseconds:03}", text)
