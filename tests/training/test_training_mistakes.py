"""A damaged record or a wrong Python argument gives one message that names the cause."""

import json
import re
import shutil
from pathlib import Path

import pytest

import specdec_jax
from specdec_jax import SpecDecError
from specdec_jax.drafters.card import Card
from specdec_jax.files.paths import path_of
from specdec_jax.training.records import DATA, RUN, recorded

STORED = Path(__file__).parents[1] / "stored/v4"
READERS = {
    "run/drafter.json": Card.read,
    "run/run.json": lambda folder: recorded(folder, RUN),
    "verifier/run.json": lambda folder: recorded(folder, RUN),
    "run/distilled/distilled.json": lambda folder: recorded(folder, DATA),
}


def mistyped(record):
    """Yields each field's name, with the record in which that field has a wrong type."""
    for name, value in record.items():
        yield name, record | {name: []}
        if isinstance(value, str):
            yield name, record | {name: 5}
        elif isinstance(value, dict):
            yield from ((inner, record | {name: changed}) for inner, changed in mistyped(value))
        elif value is not None:
            yield name, record | {name: "5"}


@pytest.mark.parametrize("name", READERS)
def test_every_mistyped_field_is_named(tmp_path, name):
    path = tmp_path / Path(name).name
    for field, record in mistyped(json.loads((STORED / name).read_text())):
        path.write_text(json.dumps(record))
        cause = "format version" if field == "format_version" else f"is damaged: '{field}' must be"
        with pytest.raises(SpecDecError, match=cause):
            READERS[name](path_of(tmp_path))


@pytest.mark.parametrize("size", [0, 9, 200])
def test_a_record_that_is_cut_short_is_named(refused, tmp_path, size):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    for name in ("run.json", "distilled/distilled.json"):
        (run / name).write_bytes((run / name).read_bytes()[:size])
    assert "run.json is damaged" in refused("train", "--output", run)
    flags = ["--output", tmp_path / "new", "--distilled", run / "distilled"]
    assert "distilled.json is damaged" in refused("train", *flags)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"input": ["w3", "w4", "", "w5 " * 9000]}, "input[3] is over the limit"),
        ({"input": ["w3", None]}, "input[1] is NoneType, not text"),
        ({"input": ["w3", "\ud800"]}, "input[1] holds half a character"),
        ({"input": {"text": ["w3"]}}, "input must be a file's path or a list of texts, not dict"),
        ({"field": "text"}, "`field` names a key in a file, but input is a list"),
        ({"kind": "verifier", "target": ["w3"]}, "input has 2 and target has 1"),
        ({"prefix": ["w3 "]}, "prefix must be a number or text, not list"),
    ],
    ids=range(7),
)
def test_a_wrong_argument_is_named_as_the_caller_knows_it(t5_folder, tmp_path, keywords, message):
    with pytest.raises(SpecDecError, match=re.escape(message)):
        specdec_jax.train(**{"input": ["w3", "w4"]} | keywords, model=t5_folder, output=tmp_path)


def test_a_loaded_model_is_not_fine_tuned(t5_folder, tmp_path):
    model = specdec_jax.SpecDec.from_pretrained(t5_folder)
    with pytest.raises(SpecDecError, match="model must be a hub id or a folder"):
        specdec_jax.train(
            model=model, kind="verifier", input=["w3"], target=["w4"], output=tmp_path
        )
