"""A run's own checkpoints, when a disk fails them."""

import resource

import pytest
from processes import ended, started, wait_for
from runs import saved_steps


@pytest.mark.parametrize("pattern", ["default/_METADATA", "_CHECKPOINT_METADATA", "**/d/*"])
def test_a_last_checkpoint_that_is_cut_short_gives_way_to_the_one_before(
    cli, command, copy, pattern
):
    flags = [*command, "--output", copy, "--steps"]
    assert cli(*flags, 301)[0] == 0
    for path in (copy / "checkpoints/301").glob(pattern):
        path.write_bytes(path.read_bytes()[:50])
    status, _, err = cli(*flags, 302)
    assert (status, "for 302 steps" in err) == (0, True)
    assert "pybind" not in err and "Traceback" not in err
    assert "going on from step 300" in err or pattern == "_CHECKPOINT_METADATA"


def test_with_no_good_checkpoint_none_is_deleted(cli, command, copy):
    before = saved_steps(copy)
    for path in copy.glob("checkpoints/*/default/_METADATA"):
        path.write_text("{")
    status, _, err = cli(*command, "--output", copy, "--steps", 301)
    assert (status, "cannot be read" in err.splitlines()[-1]) == (2, True)
    assert saved_steps(copy) == before


def test_a_missing_record_is_named(refused, command, copy):
    (copy / "run.json").unlink()
    message = refused(*command, "--output", copy, "--steps", 301)
    assert "no run.json" in message and "--start-from" in message


@pytest.mark.slow
def test_a_write_that_fails_gives_one_message(cli, command, copy):
    flags = [*command, "--output", copy, "--checkpoint-seconds", 0]
    with started(*flags, "--steps", 10**6) as process:
        wait_for(lambda: max(saved_steps(copy)) > 300, process)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        ((status, _, err),) = ended(process)
    assert (status, "Traceback" in err, err.count("specdec: error:")) == (2, False, 1), err
    assert "cannot write a checkpoint" in err
    assert len(err) < 3000
    assert cli(*flags, "--steps", max(saved_steps(copy)) + 1)[0] == 0
