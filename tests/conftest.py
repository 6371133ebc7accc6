import os
import tempfile

# Before JAX is imported. libtpu would otherwise ask a cloud metadata server where it is, and
# compiled code must neither come from the user's cache nor go to it.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="specdec-tests-")
os.environ["SPECDEC_CACHE"] = _cache.name

import pytest  # noqa: E402
import tiny  # noqa: E402

from specdec_jax.cli.main import main  # noqa: E402


@pytest.fixture(scope="session")
def t5_folder(tmp_path_factory):
    return tiny.write_t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its status, stdout and stderr."""

    def run(*argv):
        try:
            main([str(word) for word in argv])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail as a user's mistake does, and gives its one message."""

    def run(*argv):
        status, out, err = cli(*argv)
        assert (status, out) == (2, "")
        assert err.startswith("specdec: error: ")
        assert err.count("\n") == 1
        return err

    return run
