"""What is read from a table or a record, and what is written back."""

import csv
import io
import json
import math

import pytest

from specdec_jax import SpecDecError
from specdec_jax.files import tables
from specdec_jax.files.formats import Formatter
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Rows
from specdec_jax.files.stored import write_record


@pytest.fixture
def read(tmp_path):
    def examples(name, text, field="src"):
        (tmp_path / name).write_bytes(text.encode())
        return list(Rows(Path(tmp_path / name), field))

    return examples


def written(examples, row_format, text="out"):
    formatter = Formatter(row_format)
    rows = [formatter.row(text, {"text": text}, e.record, n == 0) for n, e in enumerate(examples)]
    return b"".join(rows).decode()


@pytest.mark.parametrize(
    "cells",
    [
        ['"We leave at dawn.', "Bring warm clothes.", 'Do not be late."'],
        ['"Good morning," she said.'],
        ['"Yes."', '"No, sir."'],
        ['He said "no".', '"Why, then?"'],
        ['"Never closed', "Next."],
    ],
)
@pytest.mark.parametrize("layout", ["{id}\t{src}", "{src}\t{id}", "{id}\t{src}\tx", "{src}"])
def test_a_plain_tsv_is_read_and_written_as_it_stands(read, cells, layout):
    lines = [layout.format(id=number, src=cell) for number, cell in enumerate(["src", *cells])]
    examples = read("in.tsv", "\n".join(lines))
    assert [example.source for example in examples] == cells
    expected = [f"{lines[0]}\toutput", *(f'{line}\t"a" b c' for line in lines[1:])]
    assert written(examples, "table", '"a"\tb\nc').splitlines() == expected


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("cell", ['"Go," she said.', "two\nlines", "a\ttab", "a\n\nb", "plain"])
def test_a_spreadsheets_tsv_is_unquoted(read, quoting, cell):
    text = io.StringIO()
    rows = [["id", "src"], [1, cell], [2, "last"]]
    csv.writer(text, delimiter="\t", quoting=quoting).writerows(rows)
    assert [example.source for example in read("in.tsv", text.getvalue())] == [cell, "last"]


def test_quotes_far_down_a_tsv_never_merge_rows(read, monkeypatch):
    monkeypatch.setattr(tables, "LONGEST_ROW", 50)
    filler, speech = "1\tplain\n" * 30, '2\t"Go.\n3\tNow."\n'
    assert len(read("in.tsv", f"id\tsrc\n{filler}{speech}")) == 32
    with pytest.raises(SpecDecError, match="line 33 opens a quote"):
        read("in.tsv", f'id\tsrc\n0\t"a ""b"""\n{filler}{speech}')


def test_a_quote_hides_no_formula_in_a_plain_tsv(read):
    examples = read("in.tsv", 'src\na "b"\n')
    assert written(examples, "table", '"=1+1"').endswith('\t\'"=1+1"\r\n')


def test_a_columns_case_counts_only_where_it_must(read):
    assert read("in.csv", "ID;SRC\n1;a\n")[0].source == "a"
    assert read("in.csv", "SRC,src\na,b\n")[0].source == "b"


def test_columns_of_one_name_keep_every_cell(read):
    examples = read("in.csv", "note,src,note,,,note_2\na,b,c,d,e,f\n")
    expected = {"note": "a", "src": "b", "note_3": "c", "": "d", "_2": "e", "note_2": "f"}
    assert json.loads(written(examples, "jsonl")) == {"text": "out", **expected}


def test_numbers_keep_their_values(read):
    numbers = '[12345678901234567.89, {"far": 1E+400}, 1E-400, 0.1, 123456789012345678901234567890]'
    examples = read("in.jsonl", f'{{"src": "a", "n": {numbers}}}')
    assert written(examples, "jsonl") == f'{{"text": "out", "src": "a", "n": {numbers}}}\n'


def test_a_cell_keeps_the_line_breaks_in_its_quotes(read):
    examples = read("in.csv", 'src,id\n" model\r\n ",1\n"\na",2\n b\t,3\n" \n",4\n')
    assert [example.source for example in examples] == ["model\n", "\na", "b", ""]


def test_numbers_that_json_lacks_are_written_as_null(read, tmp_path):
    [example] = read("in.jsonl", '{"src": "NaN", "n": [NaN, {"far": 1E+400, "x": -Infinity}]}')
    formatter, fields = Formatter("jsonl"), {"logprobs": [-1.5, -math.inf], "score": math.nan}
    row = formatter.row("", fields, example.record, True)
    assert row == (
        b'{"logprobs": [-1.5, null], "score": null, '
        b'"src": "NaN", "n": [null, {"far": 1E+400, "x": null}]}\n'
    )
    assert formatter.passes_through(row, example.record, True)
    write_record(Path(tmp_path / "report"), 1, {"rows": [fields]})
    report = json.loads((tmp_path / "report").read_text())
    assert report["rows"] == [{"logprobs": [-1.5, None], "score": None}]
