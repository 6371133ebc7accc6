"""`gs://` paths, with a folder in the place of Cloud Storage."""

import os
import shutil
import signal
import sys

import pyarrow.parquet
import pytest
import stand_in_bucket
from processes import ended, started, wait_for
from runs import saved_steps, scalars

from specdec_jax.files import job_output
from specdec_jax.files.job_input import JobInput
from specdec_jax.files.paths import Path
from specdec_jax.files.rows import Rows
from specdec_jax.training.data.corpus import Corpus
from specdec_jax.training.records import Manifest

JOB = ["--model", "gs://b/model", "--input", "gs://b/source.txt"]


@pytest.fixture
def bucket(monkeypatch, tmp_path, t5_folder, source_file):
    """The folder that holds `gs://b`. The working folder is another, which must stay empty."""
    stand_in_bucket.install(tmp_path, monkeypatch)
    shutil.copytree(t5_folder, tmp_path / "b/model")
    shutil.copy(source_file, tmp_path / "b")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "b"
    assert not list((tmp_path / "work").iterdir())


def test_decoding_reads_and_resumes_in_a_bucket(cli, bucket, t5_folder, source_file, trained):
    expected = cli("decode", "--model", t5_folder, "--input", source_file)[1]
    shutil.copytree(trained, bucket / "drafter")
    (bucket / "out").write_text(expected[:200])
    flags = ["--drafter", "gs://b/drafter", "--output", "gs://b/out", "--resume"]
    assert cli("decode", *JOB, *flags)[0] == 0
    assert (bucket / "out").read_text() == expected


def test_a_folder_of_parquet_files_is_read_in_a_bucket(bucket):
    table = pyarrow.table({"en": ["a", "b"], "year": [1, 2]})
    pyarrow.parquet.write_to_dataset(table, bucket / "table", partition_cols=["year"])
    assert [each.record for each in Rows(Path("gs://b/table"), "en")] == table.to_pylist()


def test_buckets_go_through_fsspec_even_if_epath_had_chosen_tensorflow(tmp_path):
    (tmp_path / "tensorflow.py").touch()
    program = """
from etils.epath import Path, backend
assert Path("s3://b/name")._backend is backend.tf_backend
from specdec_jax.files.paths import path_of
assert Path("s3://b/name")._backend is backend.fsspec_backend
assert path_of("gs://b/name")._backend is backend.fsspec_backend
"""
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    variables = {"PYTHONPATH": search_path, "EPATH_USE_TF": ""}
    with started(program, runner=["-c"], variables=variables) as process:
        [(status, _, err)] = ended(process)
    assert status == 0, err


def test_rows_and_their_record_reach_a_bucket_before_the_job_ends(bucket, monkeypatch):
    monkeypatch.setattr(job_output, "_UPLOAD_SECONDS", 0)
    monkeypatch.setattr(job_output, "_UPLOAD_FRACTION", float("inf"))
    path, source = Path("gs://b/out"), JobInput(Rows(Path("gs://b/source.txt")))
    with job_output.JobOutput(path) as output:
        output.start({"format": "text"}, source)
        output.write(source.first(), {"text": "first"})
        assert (bucket / "out").read_bytes() == b"first\n"
        with job_output.JobOutput(path, resumes=True) as after_a_kill:
            assert after_a_kill.start({"format": "text"}, source) == (1, frozenset(), None)


def test_a_recorded_job_in_a_bucket_resumes_from_a_cut(cli, bucket):
    job = ["decode", *JOB, "--output", "gs://b/out"]
    assert cli(*job)[0] == 0
    whole = (bucket / "out").read_bytes()
    (bucket / "out").write_bytes(whole[:-100])
    assert (cli(*job, "--resume")[0], (bucket / "out").read_bytes()) == (0, whole)


def test_a_host_sees_the_shards_that_another_wrote_after_it_looked(cli, bucket):
    folder, shard = Path("gs://b/data"), bucket / "data/00000.safetensors"
    assert cli("distill", *JOB, "--output", folder)[0] == 0
    others = shard.rename(bucket / "elsewhere")
    assert shard.name not in [path.name for path in folder.iterdir()]
    others.rename(shard)
    assert Corpus(Manifest.read(folder).paths(folder), 23, 0, 0).lines > 500


@pytest.mark.slow
def test_training_in_a_bucket_is_killed_and_resumes(cli, refused, bucket, command):
    command = [*command, *JOB, "--output", "gs://b/run", "--checkpoint-seconds", 0]
    runner = [stand_in_bucket.__file__, bucket.parent]

    def whole_steps():
        return [int(p.parent.name) for p in bucket.glob("run/checkpoints/*/commit_success.txt")]

    with started(*command, "--steps", 10**6, runner=runner) as process:
        wait_for(lambda: max(whole_steps(), default=0) >= 3, process)
        assert "another run is writing gs://b/run" in refused(*command, "--steps", 10**6)
        process.send_signal(signal.SIGKILL)
        ended(process)
    last = max(whole_steps())
    status, _, err = cli(*command, "--steps", last + 2)
    assert (status, "training:   0%" in err) == (0, False), err
    assert max(saved_steps(bucket / "run")) == last + 2
    assert last + 2 in scalars(bucket / "run")["train/loss"]
    assert (bucket / "run/weights.safetensors").exists()
