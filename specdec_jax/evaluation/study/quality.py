"""Scores from the standard libraries."""

import importlib.metadata
import re
import statistics
from typing import NamedTuple


class Score(NamedTuple):
    value: float
    signature: str


def score(metric: str, outputs: list[str], references: list[str]) -> dict[str, Score]:
    """The first is the headline figure."""
    return (_rouge if metric == "rouge" else _bleu)(outputs, references)


def _bleu(outputs: list[str], references: list[str]) -> dict[str, Score]:
    from sacrebleu.metrics import BLEU, CHRF

    return {
        name: Score(metric.corpus_score(outputs, [references]).score, str(metric.get_signature()))
        for name, metric in {"BLEU": BLEU(), "chrF": CHRF()}.items()
    }


def _rouge(outputs: list[str], references: list[str]) -> dict[str, Score]:
    from rouge_score.rouge_scorer import RougeScorer

    def by_sentence(text: str) -> str:  # as rougeLsum wants them
        return re.sub(r"(?<=[.!?])\s+", "\n", text)

    kinds = {"ROUGE-2": "rouge2", "ROUGE-1": "rouge1", "ROUGE-L": "rougeLsum"}
    scorer = RougeScorer(list(kinds.values()), use_stemmer=True)
    pairs = zip(map(by_sentence, references), map(by_sentence, outputs), strict=True)
    rows = [scorer.score(*pair) for pair in pairs]
    version = importlib.metadata.version("rouge-score")
    return {
        name: Score(
            100 * statistics.fmean(row[kind].fmeasure for row in rows),
            f"{kind}|f-measure|stemmer:yes|rouge-score:{version}",
        )
        for name, kind in kinds.items()
    }
