"""CSV and TSV files, as spreadsheets save them, and the same rows with one more column."""

import codecs
import csv
import dataclasses
import io
import itertools
from collections.abc import Iterator, Sequence

from specdec_jax.errors import SpecDecError, require
from specdec_jax.files.encoding import decode_utf8
from specdec_jax.files.paths import Path

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}  # that a file with each suffix may have
_COLUMN = "output"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
csv.field_size_limit(max(csv.field_size_limit(), 1_000_000))


@dataclasses.dataclass(frozen=True)
class TableRow:
    header: Sequence[str]
    cells: Sequence[str]
    delimiter: str
    start: str  # what comes before the header; Excel needs the byte-order mark that it wrote

    def with_output(self, text: str, first: bool) -> bytes:
        """The row with the text after it. The `first` has the header before it."""
        names = (f"{_COLUMN}_{n}" if n > 1 else _COLUMN for n in itertools.count(1))
        header = [*self.header, next(name for name in names if name not in self.header)]
        # After an apostrophe, a spreadsheet takes a cell as text and never as a formula.
        row = [*self.cells, "'" * text.startswith(_FORMULA_STARTS) + text]
        out = io.StringIO()
        csv.writer(out, delimiter=self.delimiter).writerows([header, row] if first else [row])
        return (self.start * first + out.getvalue()).encode()


def read(
    lines: Iterator[tuple[bytes, str]], path: Path, field: str | None
) -> Iterator[tuple[str, str, TableRow]]:
    """Each row's text in that column, where the row is, and the row. Empty lines are no rows."""
    lines = itertools.dropwhile(
        lambda line: not line[0].removeprefix(codecs.BOM_UTF8).strip(), lines
    )
    if (opening := next(lines, None)) is None:
        return
    start, where = "\ufeff" * opening[0].startswith(codecs.BOM_UTF8), opening[1]
    choices, first = DELIMITERS[path.suffix.lower()], decode_utf8(*opening)
    if first.lower().startswith("sep=") and len(first.rstrip("\r")) == 5:  # Excel's hint
        start, choices = f"{start}{first[:5]}\r\n", first[4]
        first = decode_utf8(*next(lines, (b"", where)))

    def texts() -> Iterator[str]:
        nonlocal where
        yield from _at_returns(first)
        for line, where in lines:
            yield from _at_returns(decode_utf8(line, where))

    try:
        delimiter = _delimiter(first.partition("\r")[0], choices, field)
        rows = csv.reader(texts(), delimiter=delimiter, strict=True)
        header = next(rows)
        names = [name.strip() for name in header]
        columns = f"name the column of the text in --field, one of: {', '.join(names)}"
        require(field, f"{path} is a table; {columns}")
        require(field in names, f"{path} has no column {field!r}; {columns}")
        require(names.count(field or "") == 1, f"{path} has several columns called {field!r}")
        for cells in rows:
            require(
                not "".join(cells[len(header) :]).strip(),
                f"{where} has {len(cells)} cells and the header {len(header)}; "
                f"a cell that holds {delimiter!r} must be in quotes",
            )
            if len(cells) > 1 or "".join(cells).strip():
                cells = [*cells, *[""] * len(header)][: len(header)]
                text = cells[names.index(field or "")].replace("\r\n", "\n").strip()
                yield text, where, TableRow(header, cells, delimiter, start)
    except csv.Error as error:
        raise SpecDecError(
            f"{where} is not a valid row ({error}); a cell that holds a quote or a line break must "
            "be in quotes, with its own quotes doubled"
        ) from error


def _at_returns(line: str) -> Iterator[str]:
    """Excel for Mac ends each row with a carriage return alone."""
    return io.StringIO(f"{line}\n", newline="")


def _delimiter(header: str, choices: str, field: str | None) -> str:
    """The one that makes the field a column of the header or, failing that, the most columns."""

    def merit(delimiter: str) -> tuple[bool, int]:
        names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
        return field in names, len(names)

    return max(choices, key=merit)
