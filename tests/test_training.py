import json
import re
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import yaml

from specdec_jax import SpecDec, SpecDecError
from specdec_jax.cli.main import main
from specdec_jax.decoding.batching import pad_sources
from specdec_jax.decoding.pretrained import Pretrained
from specdec_jax.models.builder import named_weights
from specdec_jax.models.protocol import Span
from specdec_jax.training import distill, trainer
from specdec_jax.training.corpus import Corpus

SMALL = ["--width", "32", "--heads", "2", "--mlp-dim", "64", "--depth", "1", "--block-size", "4"]
SMALL += ["--learning-rate", "0.01"]
UNSEEN = tiny.sentences(24, seed=99)


@pytest.fixture(scope="module")
def command(t5_folder, tmp_path_factory):
    source = tmp_path_factory.mktemp("text") / "source.txt"
    source.write_text("\n".join(tiny.sentences(600)))
    return ["train", "--model", str(t5_folder), "--input", str(source), *SMALL]


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter")
    main([*command, "--output", str(folder), "--steps", "300"])
    return folder


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def weights(model, folder):
    return named_weights(SpecDec.from_pretrained(model, folder)._generator.engine.drafter.network)


@pytest.mark.parametrize(("path", "k", "batch"), [("", 4, 1), ("", 2, 8), ("xla", 4, 8)])
def test_the_drafter_is_exact_and_saves_steps(t5_folder, trained, monkeypatch, path, k, batch):
    monkeypatch.setenv("SPECDEC_KERNELS", path)
    greedy = SpecDec.from_pretrained(t5_folder, "none").generate(UNSEEN)
    drafted = SpecDec.from_pretrained(t5_folder, trained).generate(
        UNSEEN, block_size=k, batch_size=batch
    )
    assert [result.ids for result in drafted] == [result.ids for result in greedy]
    assert sum(r.steps for r in greedy) / sum(r.steps for r in drafted) > 2


def test_distilled_states_are_the_verifiers(t5_folder, trained):
    verifier = Pretrained.load(str(t5_folder)).verifier
    corpus = Corpus(sorted((trained / "distilled").iterdir()), start_token=0)
    for sentence in (corpus[0], corpus[len(corpus) - 1]):
        source = pad_sources([sentence.source], 1)
        cache = verifier.new_cache(verifier.encode(source), source.lengths, 33)
        tokens = jnp.array([[0, *sentence.output[:-1]]])
        scored, _ = verifier.score(cache, tokens, Span.leading(jnp.array([tokens.size])))
        np.testing.assert_array_equal(scored.logits[0].argmax(-1), sentence.output)
        np.testing.assert_allclose(scored.states[0], sentence.states, atol=5e-3)


def test_an_interrupted_run_resumes_to_the_same_weights(
    cli, command, t5_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(distill, "_SHARD_TOKENS", 1500)
    monkeypatch.setattr(trainer, "_CHECKPOINT_SECONDS", 0)
    whole, broken = (["--output", tmp_path / name, "--steps", 6] for name in ("whole", "broken"))
    assert cli(*command, *whole)[0] == 0

    def interrupted(owner, name, after):
        real, calls = getattr(owner, name), iter(range(99))

        def stand_in(*args):
            if next(calls) == after:
                raise KeyboardInterrupt
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, stand_in)
            return cli(*command, *broken)[0]

    assert interrupted(distill, "write_shard", after=1) == 130
    first_shard = tmp_path / "broken/distilled/00000.safetensors"
    written = first_shard.stat().st_mtime_ns
    assert interrupted(Corpus, "sample", after=4) == 130
    assert interrupted(Corpus, "sample", after=2) == 0  # only two steps were left
    assert first_shard.stat().st_mtime_ns == written
    both = (weights(t5_folder, tmp_path / name) for name in ("whole", "broken"))
    jax.tree.map(np.testing.assert_array_equal, *both)


def test_minutes_bound_the_training_and_the_report_is_on_held_out_lines(cli, command, tmp_path):
    status, out, err = cli(*command, "--output", tmp_path, "--minutes", 0.02)
    assert (status, out) == (0, "")
    assert all(bar in err for bar in ("distilling: 100%", "training: 100%"))
    assert re.search(r"trained on 5\d\d lines for \d+ steps", err)
    assert re.search(r"\d\.\d\d tokens per step on 29 held-out lines", err)


def test_a_finished_run_trains_on_with_a_larger_budget(cli, command, copy):
    assert "for 305 steps" in cli(*command, "--output", copy, "--steps", 305)[2]


def test_a_finished_drafter_is_never_trained_over_from_nothing(refused, command, copy):
    shutil.rmtree(copy / "checkpoints/300")
    assert "finished drafter" in refused(*command, "--output", copy, "--steps", 300)


@pytest.mark.parametrize(
    "name", ["distilled/00000.safetensors", "checkpoints/300/default/_METADATA"]
)
def test_a_damaged_run_is_named(cli, command, copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:99])
    status, _, err = cli(*command, "--output", copy, "--steps", 301)
    assert status == 2
    assert str(copy / name.split("/")[0]) in err.splitlines()[-1]


def test_a_full_disk_is_foreseen(refused, command, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=1000))
    assert "distilling needs about" in refused(*command, "--output", tmp_path)


def test_another_run_in_the_folder_is_refused(refused, command, copy):
    assert "--width was 32 and is now 64" in refused(*command, "--output", copy, "--width", 64)


def test_a_folder_of_other_files_is_refused(refused, command, tmp_path):
    (tmp_path / "thesis.txt").touch()
    assert "holds other files" in refused(*command, "--output", tmp_path)


def test_a_drafter_for_another_model_names_both(refused, t5_folder, trained, tmp_path):
    other = tiny.write_t5(tmp_path / "other", seed=1)
    (tmp_path / "source").write_text("w3")
    flags = ["--model", other, "--drafter", trained, "--input", tmp_path / "source"]
    message = refused("decode", *flags)
    assert str(t5_folder) in message
    assert str(other) in message


def test_the_drafter_follows_the_weights_and_not_the_name(trained, tmp_path):
    model = SpecDec.from_pretrained(tiny.write_t5(tmp_path), trained, dtype="bfloat16")
    with pytest.raises(SpecDecError, match="drafts at most 4"):
        model.generate("w3", block_size=5)
    with pytest.warns(UserWarning, match="trained with the prefix ''"):
        model.generate("w3", prefix="w4 ")


def test_damaged_or_newer_drafters_are_named(t5_folder, copy):
    shutil.rmtree(copy / "weights")
    with pytest.raises(SpecDecError, match="cannot read"):
        SpecDec.from_pretrained(t5_folder, copy)
    card = json.loads((copy / "drafter.json").read_text())
    (copy / "drafter.json").write_text(json.dumps(card | {"format_version": 2}))
    with pytest.raises(SpecDecError, match="format version 2"):
        SpecDec.from_pretrained(t5_folder, copy)


def test_flags_override_the_config_file(cli, command, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("minutes: 9\nwidth: 64\nlearning-rate: 1e-4\nprefix: 'w3 '\nblocks: 2\n")
    assert cli(*command, "--config", config, "--output", tmp_path / "out", "--steps", 1)[0] == 0
    run = json.loads((tmp_path / "out/run.json").read_text())
    assert (run["width"], run["prefix"], run["blocks"]) == (32, "w3 ", 2)


def test_the_shipped_configs_train(cli, command, tmp_path, pytestconfig):
    paths = sorted((pytestconfig.rootpath / "configs").glob("*.yaml"))
    assert paths
    for path in paths:
        folder = tmp_path / path.stem
        assert cli(*command, "--config", path, "--output", folder, "--steps", 1)[0] == 0
        card = json.loads((folder / "drafter.json").read_text())
        assert card["prefix"] == yaml.safe_load(path.read_text())["prefix"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("widht: 3", "unknown key 'widht'; the nearest is 'width'"),
        ("prefix: translate: ", "not valid YAML"),
        ("prefix: no", "put text in quotes"),
        ("- 3", "key: value"),
        ("format_version: 7", "format version 7"),
        ("steps: 3\nminutes: 3", "not both"),
        ("minutes: 0", "--minutes"),
        ("blocks: 0", "--blocks"),
    ],
)
def test_bad_settings_fail_before_any_work(refused, command, tmp_path, config, message):
    (tmp_path / "run.yaml").write_text(config)
    flags = ["--config", tmp_path / "run.yaml", "--output", tmp_path / "out"]
    assert message in refused(*command, *flags)
    assert not (tmp_path / "out").exists()


def test_too_little_text(refused, command, tmp_path):
    (tmp_path / "source").write_text("w3\n\nw3\n")
    flags = ["--input", tmp_path / "source", "--output", tmp_path / "out"]
    assert "at least 2 different lines" in refused(*command, *flags)
