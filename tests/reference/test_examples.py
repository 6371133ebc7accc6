"""The example that downloads a model, and the code in the docs of the functional API."""

import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.reference
ROOT = Path(__file__).parents[2]


def test_fine_tuning_with_rollouts_teaches_the_references(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "examples/finetune_with_rollouts.py"))
    *steps, before, after = capsys.readouterr().out.splitlines()
    assert float(steps[-1].split()[1].rstrip(",")) > float(steps[0].split()[1].rstrip(","))
    references = names["PAIRS"].values()
    assert sum(text in after for text in references) > sum(text in before for text in references)


def test_the_code_of_the_functional_page():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/functional.md").read_text(), re.S)
    exec("\n".join(blocks), names := {"__name__": __name__})
    assert names["state"].ids.tolist() == names["sample"].ids.tolist()


def test_the_code_of_the_page_on_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/weights.md").read_text(), re.S)
    exec("\n".join(blocks), names := {"__name__": __name__})
    before, *after = (
        names[name].score(names["texts"], names["targets"], prefix=names["prefix"])[0].score
        for name in ("model", "tuned", "loaded", "resumed")
    )
    assert after == pytest.approx([after[0]] * 3, abs=1e-4)
    assert after[0] > before


def test_the_code_of_the_page_for_users_of_transformers(capsys):
    page = (ROOT / "docs/from-transformers.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {"__name__": __name__})
    assert "Das Haus ist klein." in capsys.readouterr().out


def test_the_readmes_functional_example(capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (code,) = [block for block in blocks if "functional" in block]
    exec(code, {"__name__": __name__})
    assert "Das Haus ist klein." in capsys.readouterr().out
