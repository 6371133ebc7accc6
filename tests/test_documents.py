"""Rows of several sentences, and records and tables that keep their fields."""

import csv
import io
import json

import pytest

from specdec_jax import SpecDec
from specdec_jax.files.formats import Formatter
from specdec_jax.files.tables import TableRow
from specdec_jax.text.sentences import joined, sentences_of

ROWS = [
    ["id", "source", "note"],
    ["1", "w3 w4", 'a "b", c; d'],
    ["2", "", "é"],
    ["3", "w5\nw6", "x\ny"],
]


@pytest.fixture(scope="module")
def model(t5_folder):
    return SpecDec.from_pretrained(t5_folder, "none")


@pytest.fixture
def decode(t5_folder):
    return ["decode", "--model", t5_folder, "--drafter", "none", "--input"]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Wow. Just wow.  The train was late.\r\n\r\n I missed it", 4),
        (" Dr. Smith paid 3.5 euros. He said: “Go. Now.” Then he left. ", 3),
        ("A heading\nIts text.", 2),
        ("你好。我很好\uff01", 2),
    ],
)
def test_sentences_are_found_and_join_to_the_text(text, count):
    sentences, gaps = sentences_of(text)
    assert (len(sentences), joined(sentences, gaps)) == (count, text)


def test_sentences_from_chinese_get_a_space_between_them():
    assert joined(["Hello.", "Fine!"], sentences_of("你好。我很好。")[1]) == "Hello. Fine!"


def test_each_sentence_is_decoded_by_itself_and_the_limit_is_for_each(model, recwarn):
    parts = ["W w3 w4 .", "W w5 w6 w7 !", "W w8 w9"]
    alone = model.generate(parts)
    (row, blank) = model.generate(
        ["{}  {}\n\n{}".format(*parts), " "], split="sentences", max_source_tokens=6
    )
    assert row.text == "{}  {}\n\n{}".format(*(result.text for result in alone))
    assert row.ids == [token for result in alone for token in result.ids]
    assert (row.steps, row.truncated, blank.text) == (len(row.ids), False, "")


def test_the_summary_points_to_splitting_only_for_translation(cli, decode, tmp_path):
    (tmp_path / "in").write_text("It was late. We left.\n")
    asked = [
        [],
        ["--prefix", "translate x: "],
        ["--prefix", "translate x: ", "--split", "sentences"],
    ]
    hints = ["--split sentences" in cli(*decode, tmp_path / "in", *flags)[2] for flags in asked]
    assert hints == [False, True, False]


def test_a_record_keeps_its_keys_and_ours_replace_none(cli, decode, model, tmp_path):
    record = {"id": 7, "translation": {"en": "w3 w4"}, "text": "theirs", "input_text": "too"}
    (tmp_path / "in.jsonl").write_text(json.dumps(record))
    _, out, err = cli(
        *decode, tmp_path / "in.jsonl", "--field", "translation.en", "--format", "jsonl"
    )
    row = json.loads(out)
    assert row.items() >= (record | {"text": model.generate("w3 w4")[0].text}).items()
    assert row["input_input_text"] == "theirs" and "input_input_text" in err


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "start", "dialect"),
    [
        ("in.csv", "", {"lineterminator": "\n"}),
        ("in.csv", "", {"lineterminator": "\r", "quoting": csv.QUOTE_ALL}),
        ("in.CSV", "\ufeff", {"delimiter": ";", "quoting": csv.QUOTE_ALL}),
        ("in.csv", "sep=|\r\n", {"delimiter": "|"}),
        ("in.tsv", "", {"delimiter": "\t"}),
    ],
)
def test_a_table_gains_a_column_and_resumes_from_any_byte(
    cli, decode, model, tmp_path, name, start, dialect
):
    (tmp_path / name).write_bytes(
        (start + saved([*ROWS[:2], [], *ROWS[2:], []], **dialect)).encode()
    )
    flags = [*decode, tmp_path / name, "--field", "source", "--output", tmp_path / "out"]
    assert cli(*flags)[0] == 0
    outputs = ["output", *(result.text for result in model.generate(row[1] for row in ROWS[1:]))]
    rows = [[*row, output] for row, output in zip(ROWS, outputs, strict=True)]
    whole = (start + saved(rows, delimiter=dialect.get("delimiter", ","))).encode()
    assert (tmp_path / "out").read_bytes() == whole
    for end in (place + 1 for place, byte in enumerate(whole) if byte in b"\n2"):
        (tmp_path / "out").write_bytes(whole[:end])
        assert (cli(*flags, "--resume")[0], (tmp_path / "out").read_bytes()) == (0, whole)


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ("a;b\n1;2\n", None, "one of: a, b"),
        ("a,b\n1,2\n", "c", "no column 'c'"),
        ("a,a\n1,2\n", "a", "several columns"),
        ("a,b\n1,2\nx, y,2\n", "a", "line 3 has 3 cells"),
        ('a,b\n"Go," he said,2\n', "a", "line 2 is not a valid row"),
        ('a,b\n"open,2\n3,4\n', "a", "line 2 is not a valid row"),
        ('a,b\n"two\nlines","open\n3,4\n5,"6"\n', "a", "line 3 is not a valid row"),
        ("a,b\n", "a", "has a header and no rows"),
        ("sep=;\n", "a", "no column 'a'"),
    ],
)
def test_a_table_that_is_ambiguous_is_refused(refused, decode, tmp_path, text, field, message):
    (tmp_path / "in.csv").write_text(text)
    assert message in refused(*decode, tmp_path / "in.csv", *["--field", field] * bool(field))


@pytest.mark.parametrize("text", ["=1+1", "+49 30", "-SUM(A1)", "@home"])
def test_a_result_is_never_a_formula_and_replaces_no_column(text):
    row = Formatter("table").row(text, {}, TableRow(["output"], ["x"], ",", ""), True)
    assert row.decode().splitlines() == ["output,output_2", f"x,'{text}"]
