"""Draws a study. Each method has a marker of its own, so colour is not needed."""

import io
import itertools
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from specdec_jax.evaluation.study.outcomes import Outcome, Study
from specdec_jax.files.paths import Path, write_whole
from specdec_jax.files.plot_files import PIXELS, PLOTS

_MARKERS = "osD^vP*Xph<>"
_DPI = 110


def draw(study: Study, folder: Path, label: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = study.rows
    methods = dict.fromkeys(row.method for row in rows)
    for name, plot in zip(PLOTS, (_quality, _latency, _acceptance), strict=True):
        figure = Figure(figsize=(PIXELS[0] / _DPI, PIXELS[1] / _DPI), layout="constrained")
        axes = figure.subplots()
        for index, (method, marker) in enumerate(zip(methods, itertools.cycle(_MARKERS))):
            # Matplotlib would read a pair of dollar signs in a drafter's name as mathematics.
            legend = study.label(method).replace("$", r"\$")
            style = {"label": legend, "marker": marker, "color": f"C{index}"}
            plot(axes, [row for row in rows if row.method == method], style)
        axes.grid(alpha=0.3)
        if axes.lines:
            figure.legend(loc="outside right upper", frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=_DPI, metadata={"Comment": label})
        write_whole(folder / name, image.getvalue())


def _quality(axes: Axes, rows: Sequence[Outcome], style: dict[str, str]) -> None:
    metric, value = next(iter(rows[0].scores.items()))
    axes.plot(rows[0].over_greedy, value, linestyle="", markersize=8, **style)  # type: ignore[arg-type]
    axes.set(xlabel=f"speed-up over greedy, at batch {rows[0].batch_size}", ylabel=metric)


def _latency(axes: Axes, rows: Sequence[Outcome], style: dict[str, str]) -> None:
    rows = sorted(rows, key=lambda row: row.batch_size)
    points = [(row.tokens_per_second, row.latency) for row in rows]
    axes.plot(*zip(*points, strict=True), **style)  # type: ignore[arg-type]
    for row, point in zip(rows, points, strict=True):
        axes.annotate(str(row.batch_size), point, (5, -9), textcoords="offset points", fontsize=8)
    axes.set(xlabel="tokens per second (points are labelled by batch size)")
    axes.set(ylabel="seconds for a source")


def _acceptance(axes: Axes, rows: Sequence[Outcome], style: dict[str, str]) -> None:
    if rates := rows[0].accepted_by_position:
        axes.plot(range(1, len(rates) + 1), rates, **style)  # type: ignore[arg-type]
    axes.set(xlabel="position in the block", ylabel="steps that accept it", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
