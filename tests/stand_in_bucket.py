"""A folder that stands in for Cloud Storage, so that several processes can share it.

`python stand_in_bucket.py FOLDER ARGS...` runs a specdec command against it. The tests' bucket is
`gs://b`, a name too short for any real one.
"""

import sys

import pytest
from etils.epath import backend
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint._src.path import gcs_utils

from specdec_jax.cli.main import main
from specdec_jax.files import lock


class Bucket(LocalFileSystem):
    """Like gcsfs, it needs no folders made, and keeps a listing for ever unless told not to."""

    cachable = False
    root = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).replace("gs:/", str(cls.root), 1))

    def ls(self, path, detail=False, **options):
        path = self._strip_protocol(path)
        if path in self.dircache:
            entries = self.dircache[path]
        else:
            entries = self.dircache[path] = super().ls(path, detail=True)
        return entries if detail else [entry["name"] for entry in entries]

    def exists(self, path, **options):
        path = self._strip_protocol(path)
        if (folder := path.rpartition("/")[0]) in self.dircache:
            return path in self.ls(folder)
        return super().exists(path)

    def glob(self, path, **options):
        return [name.removeprefix(f"{self.root}/") for name in super().glob(path, **options)]

    def mkdir(self, path, create_parents=True, **options):
        self.makedirs(path, exist_ok=True)


def install(root, patch):
    """Sends every way that our libraries have of reaching a bucket to `root`."""
    bucket, local = Bucket(auto_mkdir=True), LocalFileSystem()
    patch.setattr(Bucket, "root", root)

    def store(path):
        return {"driver": "file", "path": bucket._strip_protocol(path)}

    patch.setattr(backend.fsspec_backend, "fs", lambda p: bucket if "://" in str(p) else local)
    patch.setattr(gcs_utils, "get_kvstore_for_gcs", store)
    patch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    patch.setattr(lock, "_BEAT_SECONDS", 0.2)
    # If a later release of a library finds another way, it gets no further than this machine.
    for name in ("TENSORSTORE_GCS_HTTP_URL", "STORAGE_EMULATOR_HOST"):
        patch.setenv(name, "http://127.0.0.1:9")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        patch.setenv(name, "127.0.0.1:9")


if __name__ == "__main__":
    install(sys.argv[1], pytest.MonkeyPatch())
    main(sys.argv[2:])
