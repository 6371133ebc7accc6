import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from specdec_jax import SpecDec
from specdec_jax.result import as_record
from specdec_jax.text.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
TEXTS = ["w3 w4 w5", "", "w9 w8 w7 w6"]


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "source.txt"
    path.write_text("\n".join(TEXTS) + "\n")
    return path


@pytest.fixture(scope="module")
def results(t5_folder):
    return SpecDec.from_pretrained(t5_folder).generate(TEXTS)


def test_the_script_reads_stdin_and_keeps_compiled_code(t5_folder, results, tmp_path):
    """Also without the CPU kernels, as after an install with no compiler."""
    script = "import runpy, sys; sys.modules['_specdec_kernels'] = None; "
    script += f"runpy.run_path({str(ROOT / 'decode.py')!r}, run_name='__main__')"
    command = [sys.executable, "-c", script, "--model", t5_folder]
    environment = os.environ | {"SPECDEC_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    environment.pop("SPECDEC_KERNELS", None)
    for cached in (False, True):
        run = subprocess.run(
            command, input="\n".join(TEXTS), env=environment, capture_output=True, text=True
        )
        assert run.stdout == "".join(f"{result.text}\n" for result in results)
        assert "exact mode, float32, XLA on" in run.stderr
        assert ("cache hit for 'jit_run'" in run.stderr) == cached


def test_json_lines_in_and_out(cli, t5_folder, results, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps({"en": text}) + "\n" for text in TEXTS))
    flags = ["--input", source, "--field", "en", "--output", output, "--format", "jsonl"]
    status, out, err = cli("decode", "--model", t5_folder, *flags)
    assert (status, out) == (0, "")
    records = [
        as_record(result) | {"en": text} for result, text in zip(results, TEXTS, strict=True)
    ]
    assert [json.loads(line) for line in output.open()] == records
    assert list(records[0]) == ["text", "ids", "steps", "finish_reason", "truncated", "en"]
    assert "3 rows" in err
    assert "tokens per step" in err


def test_a_newline_in_an_output_does_not_make_two_rows(cli, t5_folder, source, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", lambda *_, **__: "one\r\ntwo\nthree")
    assert cli("decode", "--model", t5_folder, "--input", source)[1] == (
        "one two three\n\none two three\n"
    )


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"w3\nw4 \xe9\n", [], "line 2 is not UTF-8"),
        ("w3\n".encode("utf-16"), [], "save it as UTF-8"),
        (b'{"en": "w3"}\n{"en"\n', ["--field", "en"], "line 2 is not valid JSON"),
        (b'{"de": "w3"}\n', ["--field", "en"], "line 1 has no field 'en'; it has: de"),
        (b'{"en": 3}\n', ["--field", "en"], "'en' is not text"),
        (b'["w3"]\n', ["--field", "en"], "not a JSON object"),
    ],
)
def test_bad_input(refused, t5_folder, source, data, flags, message):
    source.write_bytes(data)
    assert message in refused("decode", "--model", t5_folder, "--input", source, *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dtype", "float16"], "use bfloat16"),
        (["--dtype", "int4"], "float32 or bfloat16"),
        (["--batch-size", "0"], "--batch-size must be a whole number of at least 1"),
        (["--block-size", "-1"], "--block-size"),
        (["--beta", "0"], "--beta"),
        (["--tau", "-1"], "--tau"),
        (["--max-new-tokens", "0"], "--max-new-tokens"),
        (["--min-new-tokens", "99"], "above the cap"),
        (["--no-repeat-ngram-size", "-2"], "--no-repeat-ngram-size"),
        (["--repetition-penalty", "0"], "--repetition-penalty"),
        (["--drafter", "cpy"], "--drafter takes auto, none, copy"),
        (["--input", "no-such-file"], "no-such-file: No such file"),
        (["--output", "no-such-folder/out"], "there is no folder"),
        (["--model", "./no/such/folder"], "is not a folder"),
    ],
)
def test_bad_options_leave_the_output_alone(refused, t5_folder, source, tmp_path, flags, message):
    output = tmp_path / "out.txt"
    output.write_text("earlier work")
    common = ["--model", t5_folder, "--input", source, "--output", output, "--overwrite"]
    assert message in refused("decode", *common, *flags)
    assert output.read_text() == "earlier work"


def test_the_output_may_not_be_the_input(refused, t5_folder, source):
    assert "input file" in refused(
        "decode", "--model", t5_folder, "--input", source, "--output", source
    )
    assert source.read_text().splitlines() == TEXTS


@pytest.mark.parametrize("argv", [[], ["decod"], ["decode"], ["decode", "--model=m", "--bta=2"]])
def test_bad_usage(cli, argv):
    assert cli(*argv)[:2] == (2, "")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "family 'gpt2'; the supported families are t5, mt5, umt5"),
        ({"model_type": "bart"}, "has no 'encoder_attention_heads'"),
        ({"d_ff": 25}, "but the config implies (25, 16)"),
        ({"num_layers": 2}, "no weights named encoder.block.1"),
        ({"feed_forward_proj": "mish"}, "activation 'mish'"),
    ],
)
def test_bad_configs(refused, source, tmp_path, config, message):
    folder = tiny.write_t5(tmp_path / "model", config=config)
    assert message in refused("decode", "--model", folder, "--input", source)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_or_cut_file_is_named(refused, source, tmp_path, name):
    path = tiny.write_t5(tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-9])
    assert name in refused("decode", "--model", path.parent, "--input", source)
    path.unlink()
    assert f"has no {name}" in refused("decode", "--model", path.parent, "--input", source)
