"""A T5Gemma of a published size is fitted, compiled and timed as any other verifier is."""

import json

import pytest
from compiling import compiled

# This is the shape of t5gemma-b-b.
STACK = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "head_dim": 64}
STACK |= {"num_attention_heads": 12, "num_key_value_heads": 12, "query_pre_attn_scalar": 64}
STACK |= {"vocab_size": 256_000, "sliding_window": 4096}


def write_config(folder, model_type="t5gemma", **changes):
    stack = STACK | changes
    config = {"model_type": model_type, "encoder": stack, "decoder": stack}
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": 2, "eos_token_id": 1}))
    return folder


@pytest.mark.gpu
def test_its_batch_is_fitted_to_a_small_card(tmp_path):
    job = "--topology t4:1 --only decoding --max-source-tokens 1024"
    report = compiled(f"--model {write_config(tmp_path)} {job}")
    assert (report["status"], report["decoding"]["fits"]) == (0, True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [{}, {"model_type": "t5gemma2", "num_key_value_heads": 4, "num_hidden_layers": 1}],
    ids=["t5gemma", "t5gemma2"],
)
def test_a_block_whose_length_is_no_power_of_two_compiles(tmp_path, changes):
    job = "--topology a100:1 --only decoding --dtype bfloat16 --max-source-tokens 128"
    drafts = "--block-size 5 --batch-size 8 --drafter copy"
    report = compiled(f"--model {write_config(tmp_path, **changes)} {job} {drafts}")
    assert (report["status"], report["decoding"]["cache_copies"]) == (0, 0)


@pytest.mark.parametrize(("model_type", "matrices"), [("t5gemma", 9), ("t5gemma2", 7)])
def test_bench_times_its_shape(cli, monkeypatch, tmp_path, model_type, matrices):
    """The sizes are cut down, since those above take gigabytes of random weights."""
    monkeypatch.setattr("specdec_jax.evaluation.bench.step_cost._PROBE_SHAPE", (64, 64))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 32}
    folder, report = write_config(tmp_path, model_type, **sizes), tmp_path / "report.json"
    flags = ["--batch-size", 1, "--block-size", 1, "--repeats", 1, "--kernels", "xla"]
    assert cli("bench", "--shape", folder, *flags, "--json", report)[0] == 0
    costs = json.loads(report.read_text())
    assert [row["block_size"] for row in costs["rows"]] == [0, 1]
    # A step reads these matrices, the head and a few norms, but no projection of the source alone.
    assert costs["weight_bytes"] // (32 * 32 * 4) == matrices + 1
