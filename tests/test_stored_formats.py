"""What an earlier release stored must keep working. Never write tests/stored/ again: add to it."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

from specdec_jax import SpecDec
from specdec_jax.training import judge
from specdec_jax.training.replay import Acceptance
from specdec_jax.training.shards import Shard

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    folder = shutil.copytree(request.param, tmp_path / "stored")
    tiny.write_t5(folder / "tiny-t5")
    monkeypatch.chdir(folder)
    return folder


def test_the_drafter_drafts_as_it_did(stored):
    results = SpecDec.from_pretrained("tiny-t5", "run").generate(
        (stored / "source.txt").read_text().splitlines(),
        prefix="w3 ",
        max_new_tokens=8,
        block_size=3,
    )
    recorded = map(json.loads, (stored / "decoded.jsonl").read_text().splitlines())
    assert [(r.ids, r.steps) for r in results] == [(r["ids"], r["steps"]) for r in recorded]


def test_the_run_goes_on_from_its_config_checkpoint_and_distilled_data(cli, stored):
    def shards():
        return {path.stat().st_mtime_ns for path in stored.glob("run/distilled/*.safetensors")}

    written = shards()
    flags = ["--config", "config.yaml", "--input", "source.txt", "--output", "run"]
    status, _, err = cli("train", *flags, "--steps", 200)
    assert status == 0
    assert "training:  75%" in err.partition("training: 100%")[0]
    assert "training:   0%" not in err
    assert written <= shards()
    assert "for 201 steps" in cli("train", *flags, "--steps", 201)[2]
    assert SpecDec.from_pretrained("tiny-t5", "run").generate("w4 w5", prefix="w3 ")[0].ids


def test_the_run_distils_again_and_keeps_its_drafter_until_it_has_a_better(
    cli, stored, monkeypatch
):
    def drafted():
        return SpecDec.from_pretrained("tiny-t5", "run").generate(tiny.sentences(8), prefix="w3 ")

    before, speeds = drafted(), iter([9.0] if stored.joinpath("run/weights").exists() else [])
    monkeypatch.setattr(judge, "replay", lambda *_: Acceptance(next(speeds, 1.0), []))
    shutil.rmtree(stored / "run/distilled")
    flags = ["--config", "config.yaml", "--input", "source.txt", "--output", "run"]
    assert cli("train", *flags, "--steps", 200)[0] == 0
    assert drafted() == before


def test_the_run_still_refuses_other_input(refused, stored):
    flags = ["--config", "config.yaml", "--input", "config.yaml", "--output", "run"]
    assert "--input was" in refused("train", *flags)


def test_a_run_that_was_still_distilling_keeps_its_shards(cli, stored):
    for name in ("checkpoints", "weights"):
        shutil.rmtree(stored / "run" / name, ignore_errors=True)
    (stored / "run/drafter.json").unlink()
    flags = ["--config", "config.yaml", "--input", "source.txt", "--output", "run"]
    assert cli("train", *flags, "--steps", 1)[0] == 0
    lines = sum(len(Shard(path).lengths) for path in stored.glob("run/distilled/*.safetensors"))
    assert lines == len(set((stored / "source.txt").read_text().splitlines()))


def test_the_verifier_decodes_as_it_did_and_trains_on(cli, stored):
    if not (stored / "verifier").exists():
        pytest.skip("this version had no verifiers")
    flags = ["--input", "source.txt"]
    assert cli("decode", "--model", "verifier", *flags)[1] == (stored / "verifier.txt").read_text()
    flags += ["--target", "source.txt", "--output", "verifier", "--steps", 301]
    assert "for 301 steps" in cli("train", *flags)[2]


def test_the_drafter_can_be_adapted(cli, stored):
    flags = [
        "--config",
        "config.yaml",
        "--start-from",
        "run",
        "--input",
        "source.txt",
        "--output",
        "adapted",
    ]
    assert cli("train", *flags, "--steps", 1)[0] == 0
