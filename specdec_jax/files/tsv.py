"""Tells the two kinds of TSV apart.

In a plain TSV, as corpora have it, every line is a row and a quote is an ordinary character.
A spreadsheet's TSV puts cells in quotes as CSV does, and such a cell may span lines.
"""

import re
from collections.abc import Sequence

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_CELL = rf'(?:{_QUOTED_CELL.pattern}|[^"\t\r\n]*+)'
_QUOTED_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+(?:\r\n|\r|\n)")


def is_quoted(header: str, text: str, following: str) -> bool:
    """Returns whether a spreadsheet wrote the rows in `text`. The last may end in `following`."""
    if _QUOTED_CELL.match(header) and _QUOTED_ROW.fullmatch(header):
        return True
    whole, position, cells = text + following, 0, []
    while position < len(text):
        row = _QUOTED_ROW.match(whole, position)
        if row is None or are_whole_rows(re.split("[\r\n]", row[0]), header.count("\t") + 1):
            return False
        cells += [cell[1:-1] for cell in _QUOTED_CELL.findall(row[0])]
        position = row.end()
    # A spreadsheet quotes a cell that needs it, and Excel also quotes one that holds a comma.
    needed = any(re.search('["\t\r\n]', cell) for cell in cells)
    return needed or all("," in cell for cell in cells)


def are_whole_rows(lines: Sequence[str], columns: int) -> bool:
    """Returns whether lines that quotes would join into one row are each a row by themselves."""
    filled = [line for line in lines if line.strip()]
    return len(filled) > 1 and all(line.count("\t") + 1 == columns for line in filled)
