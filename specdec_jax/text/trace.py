"""Shows decoding as an HTML page: each step's accepted and rejected drafts, and its own token.

Each kind of token has a style of its own as well as a colour, and the page loads nothing.
"""

import collections
import contextlib
import dataclasses
import html
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from specdec_jax.files.destinations import PAGE_START
from specdec_jax.files.output import open_growing
from specdec_jax.files.paths import Path
from specdec_jax.text.tokenizer import Tokenizer

# The colours are translucent, so that they suit any notebook's theme.
_STYLE = """<style>
.specdec { display: flex; flex-direction: column; font: 15px/2.2 system-ui, sans-serif }
.specdec header { order: -1 }
.specdec p { margin: 0; overflow-wrap: anywhere; font-size: inherit; line-height: inherit }
.specdec section { border-top: 1px solid #8886; padding: .6em 0 }
.specdec .source { line-height: 1.5; margin-bottom: .3em; opacity: .8 }
.specdec .step { border: 1px solid #888; border-radius: 4px; display: inline-block;
  line-height: 1.5; margin-right: .3em; padding: .1em .3em; white-space: pre-wrap }
.specdec ins { background: #2a74; text-decoration: underline; text-underline-offset: .2em }
.specdec del { background: #d443; font-size: .85em; opacity: .75 }
.specdec b { background: #48f4 }
.specdec table { border-collapse: collapse; line-height: 1.5; margin: .6em 0 }
.specdec caption { font-weight: bold; text-align: left; white-space: nowrap }
.specdec td, .specdec th { font-weight: normal; padding: 0 .8em 0 0; text-align: right }
.specdec .bar { width: 16em }
.specdec .bar div { border-top: .8em solid; opacity: .6 }
</style>"""
_LEGEND = (
    "Each box is one pass of the model: <ins>drafts that it accepted</ins> "
    "<del>drafts that it rejected</del> <b>its own token</b>"
)
_PAGE = f"""{PAGE_START}
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<body style="margin: 2em auto; max-width: 60em; padding: 0 1em">"""


class Step(NamedTuple):
    accepted: list[int]
    rejected: list[int]
    own: list[int]  # The model's own token, or none if the output ended on a draft.


class Steps(NamedTuple):
    """One output's part of the loop's `History`."""

    counts: Sequence[int]
    drafts: Sequence[Sequence[int]]
    prefix_length: int = 0  # The target prefix takes one pass, which is no speculative step.


@dataclasses.dataclass(frozen=True)
class Trace:
    source: str
    ids: list[int]
    history: Steps
    tokenizer: Tokenizer

    @property
    def given(self) -> list[int]:
        """The target prefix."""
        return self.ids[: self.history.prefix_length]

    def steps(self) -> Iterator[Step]:
        """Yields each step after the target prefix."""
        for cursor, count in enumerate(self.history.counts):
            if count and cursor >= self.history.prefix_length:
                tokens = self.ids[cursor : cursor + count]
                drafts = [int(token) for token in self.history.drafts[cursor] if token >= 0]
                if drafts[:count] == tokens:
                    yield Step(accepted=tokens, rejected=[], own=[])
                else:
                    yield Step(accepted=tokens[:-1], rejected=drafts[count - 1 :], own=tokens[-1:])


def as_html(trace: Trace) -> str:
    """Returns one output's trace as HTML, for a notebook."""
    counts = collections.Counter(len(step.accepted) for step in trace.steps())
    return f'{_STYLE}<div class="specdec">{_section(trace)}{_header(counts, _decoded(trace))}</div>'


@contextlib.contextmanager
def open_page(path: Path, label: str) -> Iterator[Callable[[int, Trace], None]]:
    """Yields a function that adds a numbered output. The page is closed however the job ends."""
    counts: collections.Counter[int] = collections.Counter()
    tokens = 0

    def add(number: int, trace: Trace) -> None:
        nonlocal tokens
        counts.update(len(step.accepted) for step in trace.steps())
        tokens += _decoded(trace)
        file.write(_section(trace, f"{number}. ").encode())

    with open_growing(path) as file:
        file.write(f'{_PAGE}<!-- {label} -->{_STYLE}<div class="specdec">\n'.encode())
        try:
            yield add
        finally:
            file.write(f"{_header(counts, tokens)}</div></body></html>\n".encode())
            file.publish()


def _decoded(trace: Trace) -> int:
    return len(trace.ids) - len(trace.given)


def _section(trace: Trace, label: str = "") -> str:
    boxes: list[str] = []
    so_far = trace.given
    if so_far:
        boxes.append(html.escape(_added(trace.tokenizer, [], so_far)))
    for step in trace.steps():
        parts = {"ins": _added(trace.tokenizer, so_far, step.accepted)}
        so_far += step.accepted
        parts["del"] = _added(trace.tokenizer, so_far, step.rejected)
        parts["b"] = _added(trace.tokenizer, so_far, step.own)
        so_far += step.own
        marked = (f"<{tag}>{html.escape(text)}</{tag}>" for tag, text in parts.items() if text)
        boxes.append(f'<span class="step">{"".join(marked)}</span>')
    source = f'<p class="source" dir="auto">{label}{html.escape(trace.source)}</p>'
    return f'<section>{source}<p dir="auto">{"".join(boxes)}</p></section>\n'


def _added(tokenizer: Tokenizer, before: list[int], tokens: list[int]) -> str:
    """Returns the text that `tokens` add after those `before`, with special ones spelled out."""
    ids, added = before[-8:], ""
    text = tokenizer.whole_characters(ids)
    for token in tokens:
        ids.append(token)
        earlier, text = text, tokenizer.whole_characters(ids)
        new = text[len(earlier) :]
        added += tokenizer.piece(token) if tokenizer.is_special(token) else new
    return added.replace(" ", "\N{OPEN BOX}") if added.isspace() else added


def _header(counts: collections.Counter[int], tokens: int) -> str:
    steps, most = counts.total(), max(counts.values(), default=1)
    rows = "".join(
        f'<tr><th scope="row">{length}</th><td>{counts[length]}</td>'
        f'<td class="bar"><div style="width: {counts[length] / most:.1%}"></div></td></tr>'
        for length in range(max(counts, default=-1) + 1)
    )
    return (
        f"<header><table><caption>{tokens} tokens in {steps} steps: "
        f"{tokens / max(steps, 1):.2f} tokens per step</caption>"
        f"<tr><th>Drafts accepted</th><th>Steps</th></tr>{rows}</table><p>{_LEGEND}</p></header>"
    )
