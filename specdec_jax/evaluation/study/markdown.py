"""Prints a study as a Markdown table."""

from specdec_jax.evaluation.study.outcomes import Outcome, Study


def as_markdown(study: Study) -> str:
    provenance, rows = study.provenance, [_cells(study, row) for row in study.rows]
    table = [list(rows[0]), *([text.replace("|", r"\|") for text in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in table]

    heading = f"{provenance.sources} sources"
    if provenance.truncated_sources:
        heading += f", of which {provenance.truncated_sources} were cut"
    notes = []
    if study.signatures:
        headline = next(iter(study.signatures))
        notes.append(
            f"± is half of a 95% confidence interval. p is of a paired test of {headline}."
        )
    if (passes := len(study.rows[0].seconds_by_pass)) > 1:
        notes.append(f"Speeds are the median (lowest-highest) of {passes} passes.")
    notes += [f"{name}: {signature}" for name, signature in study.signatures.items()]
    return "\n".join([f"{heading}; {provenance.machine['device']}", "", *lines, "", *notes])


def _cells(study: Study, row: Outcome) -> dict[str, str]:
    """Returns a row's text under each column's heading."""
    cells = {"Method": study.label(row.method), "Batch": str(row.batch_size)}
    for name, value in row.scores.items():
        margin = row.margins[name]
        cells[name] = f"{value:.2f}" if margin is None else f"{value:.2f} ± {margin:.2f}"
    for baseline, by_metric in row.p_values.items():
        p_value = next(iter(by_metric.values()))
        is_tested = p_value is not None and baseline != row.method.name
        cells[f"p vs {baseline}"] = f"{p_value:.3f}" if is_tested else "-"
    return cells | {
        "Length": f"{row.mean_length:.1f}",
        "Tokens/step": "" if row.tokens_per_step is None else f"{row.tokens_per_step:.2f}",
        "Tokens/s": f"{row.tokens_per_second:.0f}",
        "Over greedy": _speed(study, row, "greedy", row.over_greedy),
        "Over beam": _speed(study, row, "beam", row.over_beam),
        "Same as greedy": f"{row.same_as_greedy:.1%}",
    }


def _speed(study: Study, row: Outcome, baseline: str, median: float | None) -> str:
    if median is None:
        return "-"
    if len(row.seconds_by_pass) == 1 or row.method.name == baseline:
        return f"{median:.2f}x"
    (theirs,) = (
        other.seconds_by_pass
        for other in study.rows
        if (other.method.name, other.batch_size) == (baseline, row.batch_size)
    )
    ratios = [slow / fast for slow, fast in zip(theirs, row.seconds_by_pass, strict=True)]
    return f"{median:.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
