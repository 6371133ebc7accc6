"""Files as people save them, and datasets."""

import io
import sys

import pytest
import tiny

from specdec_jax import SpecDecError
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Rows, pairs


@pytest.fixture
def rows(tmp_path):
    def of(data, field=None, name="file"):
        (tmp_path / name).write_bytes(data)
        return Rows(Path(tmp_path / name), field)

    return of


@pytest.mark.parametrize(
    "data", [b"a\n\nb c\n", b"\xef\xbb\xbfa\r\n\r\nb c\r\n", b" a \n\t\nb c"], ids=repr
)
def test_marks_line_ends_and_spaces_change_nothing(rows, data):
    assert list(rows(data)) == ["a", "", "b c"]


def test_only_a_newline_ends_a_row(rows):
    text = "a\x0bb\x0cc\x85d\u2028e\x1cf\rg"
    assert list(rows(f"first\n{text}\n".encode())) == ["first", text]
    with pytest.warns(UserWarning, match="carriage returns"):
        assert list(rows(b"a\rb\r")) == ["a\rb"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_encodings_are_named(rows, encoding):
    with pytest.raises(SpecDecError, match=r"file, line 1 .*save it as UTF-8"):
        list(rows("a b\nc\n".encode(encoding)))


def test_half_a_character_in_json_is_placed(rows):
    with pytest.raises(SpecDecError, match="line 2 holds half a character"):
        list(rows(b'{"en": "a"}\n{"en": "\\ud83d"}\n', "en"))


def test_an_endless_row_is_refused_after_a_megabyte(monkeypatch):
    class Endless(io.BytesIO):
        given = 0

        def read(self, size):
            self.given += size
            return b"a" * size

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Endless()))
    with pytest.raises(SpecDecError, match="line 1 is over 1 MB"):
        list(Rows(None))
    assert sys.stdin.buffer.given < 1_100_000


def test_parallel_files_of_unequal_length_are_refused_with_both_counts(rows):
    with pytest.raises(SpecDecError, match=r"en has 3 and .*de has 5"):
        list(pairs(rows(b"a\n" * 3, name="en"), rows(b"b\n" * 5, name="de")))


def test_a_dataset_reads_as_its_lines_do(cli, t5_folder, datasets, tmp_path):
    (tmp_path / "source").write_text("\n".join(tiny.sentences(40)))
    lines = cli("decode", "--model", t5_folder, "--input", tmp_path / "source")[1].splitlines()
    flags = ["--input", "tfds:wmt14_translate/de-en:test", "--field", "en"]
    assert sorted(cli("decode", "--model", t5_folder, *flags)[1].splitlines()) == sorted(lines)
    assert len(list(Rows(Path("tfds:cnn_dailymail:3.4.0:train[2:9]"), "article"))) == 7
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        ("wmt14_translate/de-en:test", None, "needs --field"),
        ("wmt14_translate/de-en:test", "fr", "row 1 has no field 'fr'; it has: de, en"),
        ("wmt14_translate/de-en", "en", "names no split"),
        ("wmt14_translate/de-en:tset", "en", "cannot read"),
        ("wmt14_translate/fr-en:test", "en", "tfds build wmt14_translate/fr-en"),
        ("no_such_set:test", "en", "cannot open"),
    ],
)
def test_a_dataset_that_cannot_be_read(datasets, name, field, message):
    with pytest.raises(SpecDecError, match=message):
        list(Rows(Path(f"tfds:{name}"), field))


@pytest.mark.parametrize("name", ["set.jsonl", "set.JSON"])
def test_records_with_no_field_are_refused_with_their_keys(rows, name):
    with pytest.raises(SpecDecError, match="--field, one of: en, de"):
        list(rows(b'\n{"en": "a", "de": "b"}\n', name=name))
    with pytest.raises(SpecDecError, match="one record a line"):
        list(rows(b'[\n{"en": "a"}\n]', name=name))
    with pytest.warns(UserWarning, match="one of: en"):
        assert list(rows(b'{"en": "a"}', name="set.txt")) == ['{"en": "a"}']


@pytest.mark.parametrize("value", [b"[" * 100_000, b"1" * 5000])
def test_json_that_python_cannot_hold_is_refused(rows, value):
    with pytest.raises(SpecDecError, match="line 1 is not valid JSON"):
        list(rows(b'{"en": ' + value + b"}", "en"))
