"""The TPU compiler, with no TPU. Nothing here runs on one."""

import json
import math
import re

import pytest
from compiling import SMALL, WIDTH, compiled
from processes import started

pytestmark = pytest.mark.tpu


@pytest.mark.parametrize("topology", ["v5e:2x2", "v5e:8x8", "v6e:2x2"])
def test_decoding_and_training_compile_and_data_parallel_rows_never_talk(topology):
    report = compiled(f"--topology {topology} {SMALL}")
    assert (report["status"], report["decoding"]["fits"], report["training"]["fits"]) == (0, 1, 1)
    assert report["decoding"]["contents"]["collectives"] == []
    assert "all-reduce" in {each["kind"] for each in report["training"]["contents"]["collectives"]}


@pytest.mark.parametrize("job", ["decoding", "training"])
def test_each_chip_does_and_holds_the_same_from_4_chips_to_64(job):
    few, many = (compiled(f"--topology {size} {SMALL}")[job] for size in ("v5e:2x2", "v5e:8x8"))
    assert many["flops"] == pytest.approx(few["flops"], rel=0.05)
    assert many["memory_bytes"] == pytest.approx(few["memory_bytes"], rel=0.05)


@pytest.mark.parametrize(
    "flags",
    [
        "--no-repeat-ngram-size 3 --repetition-penalty 1.2 --beta 3",
        "--top-k 40 --top-p 0.9 --drafter copy --quantize int8",
    ],
)
def test_the_split_loop_gathers_nothing_large_and_never_goes_row_by_row(flags):
    report = compiled(f"--topology v5e:2x2 --mesh model=2 --only decoding {SMALL} {flags}")
    contents = report["decoding"]["contents"]
    assert contents["host_callbacks"] == 0
    assert all(name.endswith("/draft/while") for name in contents["loops"])  # the drafter's head
    assert contents["collectives"]
    for each in contents["collectives"]:
        sizes = [math.prod(json.loads(shape)) for shape in re.findall(r"\[.*?\]", each["result"])]
        # 8 rows of 8 positions: their activations are summed, and their best tokens gathered.
        assert max(sizes) <= 8 * 8 * (WIDTH if each["kind"] == "all-reduce" else 2), each


def test_t5_11b_fits_eight_v5e_chips_in_bfloat16():
    flags = "--model t5-11b --topology v5e:2x4 --mesh model=8 --dtype bfloat16 --only decoding"
    report = compiled(f"{flags} --max-source-tokens 512")
    assert 11.3e9 * 2 / 8 < report["decoding"]["memory_bytes"] < report["chip_bytes"]
    assert (report["status"], "fits" in report["out"]) == (0, True)


def test_a_recipe_compiles_both_of_its_runs(tmp_path):
    shape = {"width": 128, "heads": 2, "mlp_dim": 128, "vocab_size": 1000, "target": "de"}
    recipe = {"depth": 1, "encoder_depth": 1, "dtype": "bfloat16", "optimizer": "adam"}
    recipe |= {"verifier": shape, "drafter": {"kind": "independent"}}
    (tmp_path / "recipe").write_text(json.dumps(recipe))
    flags = ["--config", tmp_path / "recipe", "--training-tokens", 16, "--dtype", "bfloat16"]
    with started("compile", "--topology", "v5e:2x2", *flags) as process:
        out, err = process.communicate()
    assert re.findall(r"^([\w ]+): ", out, re.M)[:1] == ["decoding"], err
    assert "verifier training: " in out
    assert (process.returncode, out.count(": fits")) == (0, 3), err


def test_a_job_that_is_too_large_says_so():
    report = compiled(
        f"--topology v5e:2x2 --only decoding {SMALL} --batch-size 65536 --max-new-tokens 2048"
    )
    assert (report["status"], report["decoding"]["fits"]) == (1, False)
    assert "does not fit" in report["out"]
