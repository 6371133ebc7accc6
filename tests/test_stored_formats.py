"""What an earlier release stored must keep working. Never write tests/stored/ again: add to it."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

from specdec_jax import SpecDec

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
    shard = stored / "run/distilled/00000.safetensors"
    written = shard.stat().st_mtime_ns
    flags = ["--config", "config.yaml", "--input", "source.txt", "--output", "run"]
    status, _, err = cli("train", *flags, "--steps", 200)
    assert status == 0
    assert "training:  75%" in err.partition("training: 100%")[0]
    assert "training:   0%" not in err
    assert shard.stat().st_mtime_ns == written
