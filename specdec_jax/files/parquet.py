"""The rows of a Parquet file, a batch at a time."""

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
        for index, column in enumerate(batch.columns):
            # Python's types for time would drop nanoseconds, so such a column is read as text.
            if getattr(column.type, "unit", None) == "ns":
                batch = batch.set_column(index, columns[index], column.cast("string"))
        yield from batch.to_pylist()
