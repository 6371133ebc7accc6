import dataclasses
import json
import sys

import pytest
import sacrebleu
import tiny

from specdec_jax import SpecDec
from specdec_jax.evaluation.bench.timing import Ours

TEXTS = tiny.sentences(12)


@pytest.fixture
def evaluation(t5_folder, trained, tmp_path):
    """The references are greedy's output."""
    results = SpecDec.from_pretrained(t5_folder).generate(TEXTS, min_new_tokens=6)
    rows = [{"en": text, "de": result.text} for text, result in zip(TEXTS, results, strict=True)]
    (tmp_path / "set").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--input", tmp_path / "set", "--field", "en", "--reference-field", "de"]
    return ["eval", "--model", t5_folder, "--drafter", trained, "--min-new-tokens", 6, *flags]


def test_a_sweep_gives_a_row_for_each_method_and_the_plots(
    cli, evaluation, t5_folder, trained, tmp_path, monkeypatch
):
    real = Ours.run

    def run(system, texts):
        """By this clock, drafting halves greedy's time and beam search triples it."""
        seconds = system.options.num_beams * (1 if system.options.block_size else 2)
        return dataclasses.replace(real(system, texts), seconds=seconds)

    monkeypatch.setattr(Ours, "run", run)
    flags = ["--block-size", 2, 4, "--beta", 9, "--tau", 0, 9, "--batch-size", 1, 4]
    flags += ["--num-beams", 3, "--json", tmp_path / "json", "--plots", tmp_path / "plots"]
    status, out, _ = cli(*evaluation, *flags)
    assert status == 0
    assert "| relaxed k=4 β=9 τ=9 | 4 " in out
    assert "BLEU: nrefs:1|case:mixed|eff:no|tok:13a" in out
    rows = json.loads((tmp_path / "json").read_text())["rows"]
    names = ["greedy", "beam", *["exact", "relaxed", "relaxed"] * 2] * 2
    assert [row["method"]["name"] for row in rows] == names
    greedy, beam, *_, exact, tight, loose = rows[:8]
    for row in (greedy, exact, tight):
        assert (row["scores"], row["same_as_greedy"]) == (
            pytest.approx({"BLEU": 100, "chrF": 100}),
            1,
        )
    assert (exact["over_greedy"], exact["over_beam"], beam["over_greedy"]) == (2, 6, 1 / 3)

    model = SpecDec.from_pretrained(t5_folder, trained)
    results = model.generate(TEXTS, min_new_tokens=6, beta=9, tau=9)
    references = [result.text for result in model.generate(TEXTS, min_new_tokens=6)]
    bleu = sacrebleu.corpus_bleu([result.text for result in results], [references]).score
    assert loose["scores"]["BLEU"] == pytest.approx(bleu) != 100
    tokens, steps = sum(len(r.ids) for r in results), sum(r.steps for r in results)
    assert loose["tokens_per_step"] == tokens / steps
    shares = exact["accepted_by_position"]
    assert shares == sorted(shares, reverse=True)
    assert exact["tokens_per_step"] - 1 <= sum(shares) < exact["tokens_per_step"]
    assert [path.read_bytes()[1:4] for path in (tmp_path / "plots").iterdir()] == [b"PNG"] * 3


def test_rouge_and_no_drafter(cli, evaluation):
    out = cli(*evaluation, "--metric", "rouge", "--drafter", "none", "--num-beams", 1)[1]
    assert "ROUGE-L" in out and "| 100.00 " in out and "exact" not in out


def test_mistakes(refused, evaluation, monkeypatch):
    assert "--beta must be" in refused(*evaluation, "--beta", 3, 0)
    assert "drafts at most 4" in refused(*evaluation, "--block-size", 9)
    assert "needs references" in refused(*evaluation[:-2], "--plots", "plots")
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    assert "[eval]" in refused(*evaluation)
