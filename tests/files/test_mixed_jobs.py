"""`--resume` never joins the rows of two jobs, whatever it is that differs between them."""

import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tiny

from specdec_jax.evaluation.study import table

STORED = pathlib.Path(__file__).parents[1] / "stored/v4"
OUTPUT = pathlib.Path("out.jsonl")
DECODE = ["decode", "--model", "model", "--input", "in", "--output", OUTPUT, "--resume"]


def edit_json(path, **changes):
    path = pathlib.Path(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(path, name):
    """Changes one value, which a digest of samples would miss."""
    weights = safetensors.numpy.load_file(path)
    weights[name] = weights[name].copy()
    weights[name].flat[-2] += np.asarray(1, weights[name].dtype)
    safetensors.numpy.save_file(weights, path)


@pytest.fixture
def interrupted(cli, t5_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(t5_folder, "model")
    pathlib.Path("in").write_text("\n".join(tiny.sentences(8)))

    def run(*flags):
        assert cli(*DECODE, *flags)[0] == 0
        whole = OUTPUT.read_bytes()
        OUTPUT.write_bytes(b"".join(whole.splitlines(keepends=True)[:3]))
        return whole

    return run


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: edit_json("model/generation_config.json", max_length=5), "max_length"),
        (lambda: edit_json("model/generation_config.json", suppress_tokens=[4]), "suppress_tokens"),
        (lambda: edit_json("model/config.json", layer_norm_epsilon=0.5), "layer_norm_epsilon"),
        (lambda: edit_json("model/tokenizer.json", normalizer={"type": "NFC"}), "tokenizer.json"),
        (lambda: edit_weights("model/model.safetensors", "lm_head.weight"), "model's weights"),
    ],
)
def test_a_changed_checkpoint_is_refused_by_name(interrupted, refused, change, named):
    interrupted()
    kept = OUTPUT.read_bytes()
    change()
    assert named in refused(*DECODE)
    assert OUTPUT.read_bytes() == kept


def test_a_drafter_counts_by_its_weights_and_only_in_relaxed_mode(interrupted, cli, refused, copy):
    whole = interrupted("--beta", 5, "--drafter", copy)
    shutil.copytree(copy, "moved")
    edit_weights(copy / "weights.safetensors", "output_bias")
    assert "the drafter was" in refused(*DECODE, "--beta", 5, "--drafter", copy)
    assert cli(*DECODE, "--beta", 5, "--drafter", "moved")[0] == 0
    assert OUTPUT.read_bytes() == whole


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    shutil.copytree(STORED / "unfinished", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "verifier", tmp_path / "verifier")
    shutil.copy(STORED / "source.txt", tmp_path)
    monkeypatch.chdir(tmp_path)
    flags = ["--input", "in.jsonl", "--field", "src", "--temperature", 0.9, "--block-size", 0]
    return ["decode", "--model", "verifier", *flags, "--output", OUTPUT, "--resume"]


def test_a_job_of_version_2_resumes_to_the_same_bytes(cli, unfinished):
    whole = pathlib.Path("whole.jsonl").read_bytes()
    for _ in range(2):  # The second time, its record is of today's version.
        assert cli(*unfinished)[0] == 0
        assert OUTPUT.read_bytes() == whole
        OUTPUT.write_bytes(whole[: len(whole) * 2 // 3])


def test_a_job_of_version_2_is_checked_by_decoding_again(refused, unfinished):
    edit_json("verifier/generation_config.json", suppress_tokens=[258])
    assert "is not what this job writes" in refused(*unfinished)


def test_an_unfinished_eval_of_version_1_goes_on(cli, unfinished, monkeypatch):
    machine = {"device": "a processor", "kernels": "some kernels"}
    monkeypatch.setattr(table, "machine", lambda *_: machine)
    flags = ["--limit", 1, "--drafter", "none", "--num-beams", 1, "--json", "report.json"]
    status, _, said = cli("eval", "--model", "verifier", "--input", "source.txt", *flags)
    assert status == 0 and "going on from 1 timed runs" in said
    assert not list(pathlib.Path().glob(".specdec-eval-*"))
