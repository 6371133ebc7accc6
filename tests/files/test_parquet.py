"""Parquet as Spark, pandas and pyarrow write it."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from specdec_jax import SpecDecError
from specdec_jax.files.formats import default_format
from specdec_jax.files.json_records import to_json
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Rows


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def records(path):
    return [json.loads(to_json(example.record)) for example in Rows(Path(path), "en")]


@pytest.mark.parametrize("name", ["table", "table.parquet", "_news.csv.gz", "run[1].zip"])
def test_a_folder_of_parts_is_one_table(tmp_path, name):
    folder = tmp_path / name
    for part, texts in {"part-10.snappy.parquet": ["c"], "part-2": ["a", "b"], "x": []}.items():
        write(folder / part, en=texts)
    for marker in ("_SUCCESS", "_metadata", ".part-2.crc"):
        (folder / marker).write_text("no table")
    assert records(folder) == [{"en": "a"}, {"en": "b"}, {"en": "c"}]
    assert default_format(Rows(Path(folder)).suffix, None, False) == "jsonl"


def test_partitions_are_columns(tmp_path):
    table = pa.table({"en": ["a", "b", "c"], "day": [9, 10, None], "_id": ["007", "x/y =z", "1"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["day", "_id"])
    assert records(tmp_path) == table.to_pylist()


def test_a_folder_that_is_no_plain_table_is_refused(tmp_path):
    with pytest.raises(SpecDecError, match="a folder with no Parquet files"):
        records(tmp_path)
    write(tmp_path / "a.parquet", en=["a"])
    (tmp_path / "b.csv").write_text("en\nb\n")
    with pytest.raises(SpecDecError, match=r"cannot read .*b\.csv as Parquet"):
        records(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(SpecDecError, match="Delta Lake"):
        records(tmp_path)


def test_a_file_that_was_compressed_whole_is_read(tmp_path):
    write(tmp_path / "plain", en=["a"], x=[float("nan")])
    (tmp_path / "in.parquet.gz").write_bytes(gzip.compress((tmp_path / "plain").read_bytes()))
    assert records(tmp_path / "in.parquet.gz") == [{"en": "a", "x": None}]


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        (pa.timestamp("ns"), 1, "1970-01-01T00:00:00.000000001"),
        (pa.timestamp("ns"), -1, "1969-12-31T23:59:59.999999999"),
        (pa.timestamp("ns"), 10**9, "1970-01-01T00:00:01"),
        (pa.timestamp("ns", "+01:00"), 1001, "1970-01-01T01:00:00.000001001+01:00"),
        (pa.time64("ns"), 1, "00:00:00.000000001"),
        (pa.duration("ns"), 10**9 + 1, "0:00:01.000000001"),
    ],
)
def test_nanoseconds_are_kept_at_any_depth(tmp_path, kind, value, text):
    inner = pa.struct({"at": kind, "n": pa.int8()})
    write(
        tmp_path / "in.parquet",
        en=["a", "b"],
        nested=pa.array([[{"at": value, "n": 1}, None], None], pa.large_list(inner)),
        mapped=pa.array([[("k", [value, None])], []], pa.map_(pa.string(), pa.list_(kind))),
        fixed=pa.array([[value], [None]], pa.list_(kind, 1)),
    )
    nested, mapped = [{"at": text, "n": 1}, None], [["k", [text, None]]]
    assert records(tmp_path / "in.parquet") == [
        {"en": "a", "nested": nested, "mapped": mapped, "fixed": [text]},
        {"en": "b", "nested": None, "mapped": [], "fixed": [None]},
    ]
