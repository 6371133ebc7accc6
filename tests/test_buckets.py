"""`gs://` paths, with a file system in memory in the place of Cloud Storage."""

import fsspec
import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem

from specdec_jax.data import output
from specdec_jax.data.paths import Path
from specdec_jax.training.corpus import Corpus
from specdec_jax.training.records import Manifest


class Bucket(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs:/"))


@pytest.fixture
def bucket(monkeypatch, t5_folder, source_file, trained):
    files = Bucket()
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(
        backend.fsspec_backend, "fs", lambda path: files if "://" in str(path) else local
    )
    local = fsspec.filesystem("file")
    for name, folder in {
        "model": t5_folder,
        "drafter": trained,
        "text": source_file.parent,
    }.items():
        for path in filter(lambda path: path.is_file(), folder.iterdir()):
            files.pipe(f"/b/{name}/{path.name}", path.read_bytes())
    yield files
    files.rm("/b", recursive=True)


def test_decoding_reads_and_resumes_in_a_bucket(cli, bucket, t5_folder, source_file):
    expected = cli("decode", "--model", t5_folder, "--input", source_file)[1].encode()
    bucket.pipe("/b/out", b"kept\n" + expected.split(b"\n")[1][:3])
    flags = ["--model", "gs://b/model", "--drafter", "gs://b/drafter", "--output", "gs://b/out"]
    assert cli("decode", *flags, "--input", "gs://b/text/source.txt", "--resume")[0] == 0
    assert bucket.cat("/b/out") == b"kept\n" + expected.split(b"\n", 1)[1]


def test_rows_reach_a_bucket_before_the_job_ends(bucket, monkeypatch):
    monkeypatch.setattr(output, "_UPLOAD_SECONDS", 0)
    with output.open_output(Path("gs://b/out"), resume=False) as write:
        write(b"first\n")
        assert bucket.cat("/b/out") == b"first\n"
        write(b"second\n")
    assert bucket.cat("/b/out") == b"first\nsecond\n"


def test_distilled_data_goes_to_a_bucket_and_is_read_from_it(cli, bucket):
    flags = ["--model", "gs://b/model", "--input", "gs://b/text/source.txt"]
    for _ in range(2):
        assert cli("distill", *flags, "--output", "gs://b/data")[0] == 0
    folder = Path("gs://b/data")
    assert Corpus(Manifest.read(folder).paths(folder), 23, 0, 0).lines > 500
