"""The job record decides what is kept. A function of the source stands in for most jobs' model."""

import contextlib
import itertools
import json
import pathlib
import shutil

import pytest
import tiny

from specdec_jax import SpecDecError
from specdec_jax.files.job_input import JobInput
from specdec_jax.files.job_output import JobOutput
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Rows

STORED = pathlib.Path(__file__).parents[1] / "stored/v3/unfinished"
SOURCE, OUTPUT, RECORD = map(pathlib.Path, ("in.csv", "out", ".out.specdec.json"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SOURCE.write_text("id,src\n" + "".join(f"{n},text {n}\n" for n in range(40)))


def job(resumes=False, row_format="text", stop_at=None, piped=False, drafts=None):
    """Uses the output as `decode` does, and returns how far an earlier run had come."""
    source = JobInput(Rows(Path(SOURCE), "src"))
    if not piped:
        list(source.check())
    with JobOutput(Path(OUTPUT), resumes) as output:
        progress = output.start({"format": row_format}, source)
        for number, example in enumerate(itertools.islice(source.examples(), stop_at)):
            fields = {"text": example.source.upper()}
            if number < progress.rows:
                output.keep(example, [fields] if number in progress.decode_again else [])
                continue
            output.write(example, fields)
            if drafts:
                output.record_drafts(drafts)
        if stop_at is None:
            output.finish()
    return progress


@contextlib.contextmanager
def refusal(message):
    before = {path: path.read_bytes() for path in pathlib.Path().iterdir()}
    with pytest.raises(SpecDecError, match=message):
        yield
    assert {path: path.read_bytes() for path in pathlib.Path().iterdir()} == before


def change(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("row_format", ["text", "table", "jsonl"])
def test_an_output_cut_at_any_byte_resumes(row_format, recorded):
    SOURCE.write_text('\ufeffsep=;\nid;src\n1;"a\n""é"""\n2;\n3;c\n')
    job(row_format=row_format)
    whole, entries = OUTPUT.read_bytes(), RECORD.read_bytes().splitlines()[1:]
    for end in range(len(whole) + 1):
        OUTPUT.write_bytes(whole[:end])
        if not recorded:
            RECORD.unlink()
        job(True, row_format)
        assert (OUTPUT.read_bytes(), RECORD.read_bytes().splitlines()[1:]) == (whole, entries)


def test_a_kill_while_an_entry_is_written_resumes():
    job(stop_at=6)
    record = RECORD.read_bytes()
    for missing in range(len(record.splitlines(keepends=True)[-1]) + 1):
        OUTPUT.write_text("".join(f"TEXT {n}\n" for n in range(5)))
        RECORD.write_bytes(record[: len(record) - missing])
        assert job(True).rows == 5


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"TEXT 30\n", b""),
        (b"TEXT 38\n", b""),
        (b"TEXT 3\n", b"TEXT 3\nmine\n"),
        (b"TEXT 39\n", b"TEXT\n"),
        (b"TEXT 39\n", b"TEXT 39\nmine"),
    ],
)
def test_a_changed_output_is_neither_resumed_nor_replaced(old, new, recorded):
    job()
    change(OUTPUT, old, new)
    if not recorded:
        RECORD.unlink()
    for resumes in (True, False):
        with refusal("`overwrite`"):
            job(resumes)


def test_a_correction_is_kept():
    job()
    change(OUTPUT, b"TEXT 7\n", b"Text 7\n")
    for resumes in (True, False):
        with refusal("row 8 was edited"):
            job(resumes)
    RECORD.unlink()  # Without checksums, the correction is among the rows that are taken on trust.
    for _ in range(2):
        job(True)
        with refusal("may hold corrections"):
            job()
    assert b"Text 7\n" in OUTPUT.read_bytes()


@pytest.mark.parametrize("row_format", ["table", "jsonl"])
@pytest.mark.parametrize("how", ["file", "pipe", "no record"])
def test_a_change_to_another_column_of_the_input_is_refused(row_format, how):
    job(row_format=row_format, stop_at=20)
    change(SOURCE, b"\n3,", b"\nx,")
    if how == "no record":
        RECORD.unlink()
    with refusal("`input` was" if how == "file" else "row 4 of out"):
        job(True, row_format, piped=how == "pipe")


def test_a_pipe_with_too_few_rows_is_refused():
    job()
    change(SOURCE, b"39,text 39\n", b"")
    with refusal("has 40 rows and in.csv only 39"):
        job(True, piped=True)


def test_the_choice_of_drafts_outlasts_a_cut_until_another_replaces_it():
    assert job(stop_at=9, drafts={"size": 3}).drafts is None
    OUTPUT.write_text("T")
    assert job(True, stop_at=20, drafts={"size": 3}).drafts == {"size": 3}
    assert RECORD.read_text().count("drafts") == 1
    assert job(True, stop_at=30, drafts={"size": 7}).drafts == {"size": 3}
    assert job(True).drafts == {"size": 7}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: json.dumps({"format_version": 1, "settings": None, "checksum": None}),
        lambda text: json.dumps({"format_version": 1, "settings": {"a": 1}, "checksum": "x"}),
        lambda text: text.replace('{"format":', 'null,"x":{"format":'),
        lambda text: text.replace('"format_version":3', '"format_version":[]'),
        lambda text: text.replace("\n[", '\n["a",', 1),
        lambda text: text + "not JSON\n",
        lambda text: text[:30],
        lambda text: "[]",
        lambda text: "",
    ],
)
def test_a_damaged_record_is_named(damage):
    job()
    RECORD.write_text(damage(RECORD.read_text()))
    for resumes in (True, False):
        with refusal(r"\.out\.specdec\.json is damaged"):
            job(resumes)


@pytest.mark.parametrize(
    ("name", "whole", "flags"),
    [
        ("sampled.jsonl", "whole-sampled.jsonl", "--input source.jsonl --top-k 5"),
        ("greedy.tsv", "whole-greedy.tsv", "--input source.tsv"),
        ("record-v2.jsonl", "whole-sampled.jsonl", "--input source.jsonl --top-k 5"),
    ],
)
def test_a_stored_unfinished_job_resumes_to_the_same_bytes(cli, refused, name, whole, flags):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    command = ["decode", "--model", tiny.write_t5(pathlib.Path("tiny-t5")), "--drafter", "none"]
    command += ["--max-new-tokens", 6, "--field", "en", *flags.split(), "--output", name]
    assert "holds an unfinished job" in refused(*command)
    assert "--prefix was" in refused(*command, "--resume", "--prefix", "w3 ")
    expected = (STORED / whole).read_bytes()
    for _ in range(2):
        assert cli(*command, "--resume")[0] == 0
        assert pathlib.Path(name).read_bytes() == expected
        pathlib.Path(name).write_bytes(expected[:-50])
