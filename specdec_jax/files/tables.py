"""Reads CSV and TSV files, and writes their rows back with one more column."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from specdec_jax.errors import SpecDecError, require
from specdec_jax.files import tsv
from specdec_jax.files.lines import LONGEST_ROW, Line

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}
_OUTPUT_COLUMN = "output"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SPACES_AT_THE_ENDS = re.compile(r"\A[^\S\r\n]+|(?<![^\S\r\n])[^\S\r\n]+\Z")
csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))


@dataclasses.dataclass(frozen=True)
class TableRow:
    header: Sequence[str]
    cells: Sequence[str]
    delimiter: str
    start: str
    """What comes before the header. Excel needs the byte-order mark that it wrote."""
    quoted: bool = True
    """False for a plain TSV, in which a quote is an ordinary character."""

    def cell(self, column: str) -> str:
        """Returns its text without the spaces around it. Line breaks in its quotes are kept."""
        [index] = _columns_named(column, self.header)
        text = self.cells[index].replace("\r\n", "\n")
        return "" if text.isspace() else _SPACES_AT_THE_ENDS.sub("", text)

    def as_record(self) -> dict[str, str]:
        """Returns every cell by its column's name. A repeated name gets a number after it."""
        record: dict[str, str] = {}
        for name, cell in zip(self.header, self.cells, strict=True):
            key = _unused(name, [*self.header, *record]) if name in record else name
            record[key] = cell
        return record

    def with_output(self, text: str, first: bool) -> bytes:
        """Returns the row with the text after it. The `first` row has the header before it."""
        if not self.quoted:
            text = " ".join(text.replace("\t", " ").splitlines())
        # A spreadsheet that opens a plain TSV drops the quotes at the start of a cell.
        seen = text if self.quoted else text.lstrip('"')
        if seen.startswith(_FORMULA_STARTS):
            text = f"'{text}"  # After an apostrophe, a spreadsheet takes a cell as text.
        out = io.StringIO()
        rows = [[*self.cells, text]]
        if first:
            out.write(self.start)
            rows.insert(0, [*self.header, _unused(_OUTPUT_COLUMN, self.header)])
        if self.quoted:
            csv.writer(out, delimiter=self.delimiter).writerows(rows)
        else:
            out.writelines(self.delimiter.join(row) + "\r\n" for row in rows)
        return out.getvalue().encode()


def _columns_named(field: str, header: Sequence[str]) -> list[int]:
    """Returns the indices of the columns of this name. Case is ignored if none matches exactly."""
    exact = [index for index, name in enumerate(header) if name.strip() == field]
    folded = field.casefold()
    return exact or [i for i, name in enumerate(header) if name.strip().casefold() == folded]


def _unused(name: str, taken: Sequence[str]) -> str:
    """Returns the name, with a number after it if it is taken."""
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


class _Cells(NamedTuple):
    cells: list[str]
    place: str
    quoted: bool


def read(
    lines: Iterator[Line], name: str, suffix: str, fields: Sequence[str]
) -> Iterator[tuple[TableRow, str]]:
    """Yields each row and its place. Every field must be a column. An empty line is no row."""
    lines = itertools.dropwhile(lambda line: not line.text.strip(), _split_at_returns(lines))
    if (opening := next(lines, None)) is None:
        return
    start = "\ufeff" if opening.had_byte_order_mark else ""
    choices = _DELIMITERS[suffix]
    if hint := re.fullmatch(r"(?i)(sep=(.))\r?\n?", opening.text):  # Excel may write this line.
        start, choices = f"{start}{hint[1]}\r\n", hint[2]
        opening = next(lines, opening._replace(text="\n"))
    delimiter = _delimiter(opening.text, choices, fields)
    lines = itertools.chain([opening], lines)
    rows = _tsv_rows(lines, opening.text) if choices == "\t" else _csv_rows(lines, delimiter)

    header = next(rows).cells
    _require_columns(header, name, fields)
    is_empty = True
    for cells, place, quoted in rows:
        require(
            not "".join(cells[len(header) :]).strip(),
            f"{place} has {len(cells)} cells and the header {len(header)}; "
            f"a cell that holds {delimiter!r} must be in quotes",
        )
        if len(cells) > 1 or "".join(cells).strip():
            cells = [*cells, *[""] * len(header)][: len(header)]
            is_empty = False
            yield TableRow(header, cells, delimiter, start, quoted), place
    require(not is_empty, f"{name} has a header and no rows below it")


def _require_columns(header: Sequence[str], name: str, fields: Sequence[str]) -> None:
    columns = [column.strip() for column in header]
    advice = f"name the column of the text in --field, one of: {', '.join(columns)}"
    require(fields, f"{name} is a table; {advice}")
    for field in fields:
        found = _columns_named(field, header)
        require(
            found,
            f"{name} has no column {field!r} in its first row, which must be the header; {advice}",
        )
        require(len(found) == 1, f"{name} has several columns called {field!r}")


def _split_at_returns(lines: Iterator[Line]) -> Iterator[Line]:
    """Also splits lines at a lone carriage return, with which Excel for Mac ends a row."""
    for line in lines:
        ended = line.text if line.text.endswith(("\r", "\n")) else f"{line.text}\n"
        for text in io.StringIO(ended, newline=""):
            yield line._replace(text=text)


def _delimiter(header: str, choices: str, fields: Sequence[str]) -> str:
    """Returns the delimiter with which the fields are columns or, failing that, gives the most."""

    def merit(delimiter: str) -> tuple[bool, int]:
        names = next(csv.reader([header], delimiter=delimiter), [])
        return all(_columns_named(field, names) for field in fields), len(names)

    return max(choices, key=merit)


def _csv_rows(lines: Iterator[Line], delimiter: str) -> Iterator[_Cells]:
    row_lines: list[Line] = []

    def texts() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line.text

    try:
        for cells in csv.reader(texts(), delimiter=delimiter, strict=True):
            yield _Cells(cells, row_lines[0].place, quoted=True)
            row_lines.clear()
    except csv.Error as error:
        raise SpecDecError(
            f"{_place_of_bad_cell(row_lines, delimiter)} is not a valid row: a quote opens a cell "
            f"there and does not close at the cell's end ({error}); a cell that holds a quote or "
            "a line break must be in quotes, with its own quotes doubled"
        ) from error


def _place_of_bad_cell(row_lines: Sequence[Line], delimiter: str) -> str:
    """Returns the place of the line on which the row's first malformed cell starts."""
    escaped = re.escape(delimiter)
    sound_cells = rf'(?:(?:"(?:[^"]|"")*+"|(?!")[^{escaped}]*+){escaped})*+'
    sound = re.match(sound_cells, "".join(line.text for line in row_lines))
    position = sound.end() if sound else 0
    ends = itertools.accumulate(len(line.text) for line in row_lines)
    later = (line for line, end in zip(row_lines, ends, strict=True) if end > position)
    return next(later, row_lines[0]).place


def _tsv_rows(lines: Iterator[Line], header: str) -> Iterator[_Cells]:
    """Yields a TSV's rows. The first block of lines with a quote decides if quotes are syntax."""
    while (block := _next_block(lines)) and not any('"' in line.text for line in block):
        yield from _csv_rows(iter(block), "\t")
    following = _next_block(lines)
    text, later_text = ("".join(line.text for line in part) for part in (block, following))
    lines = itertools.chain(block, following, lines)
    if not tsv.is_quoted(header, text, later_text):
        for line in lines:
            yield _Cells(line.text.rstrip("\r\n").split("\t"), line.place, quoted=False)
        return
    columns = header.count("\t") + 1
    for row in _csv_rows(lines, "\t"):
        require(
            columns == 1 or not tsv.are_whole_rows("\t".join(row.cells).split("\n"), columns),
            f"{row.place} opens a quote that would join several whole rows into one cell, though "
            "other rows are quoted as a spreadsheet does; close it, or give the rows as JSON Lines",
        )
        yield row


def _next_block(lines: Iterator[Line]) -> list[Line]:
    """Takes lines until they are as long as the longest row that we allow."""
    block, size = [], 0
    for line in lines:
        block.append(line)
        size += len(line.text)
        if size >= LONGEST_ROW:
            break
    return block
