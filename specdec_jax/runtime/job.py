"""One job: texts in, results out and in order, a window of the input at a time."""

import dataclasses
import math
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import jax

from specdec_jax.errors import if_out_of_memory
from specdec_jax.files.examples import is_blank
from specdec_jax.files.rows import Row, place_of
from specdec_jax.functional.policies import Drafts, Policy
from specdec_jax.functional.sampling import row_seed
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.result import Result, with_trace
from specdec_jax.runtime import hosts
from specdec_jax.runtime.assembly import Assembler, Pending, SeedOf
from specdec_jax.runtime.batching import Buckets, Request, Window, shard_rows, windows
from specdec_jax.runtime.chooser import Chooser, PilotChooser, RunningChooser, Tally, first_guess
from specdec_jax.runtime.engine import Engine
from specdec_jax.runtime.policy import search_for
from specdec_jax.runtime.pretrained import SMALLER_MODEL, Pretrained, sources_in
from specdec_jax.runtime.scheduler import Scheduler
from specdec_jax.runtime.search import Decoded, Pace
from specdec_jax.runtime.worker import worker
from specdec_jax.text.trace import Trace

_LESS_MEMORY = f"lower --batch-size, --max-new-tokens or --max-source-tokens, or {SMALLER_MODEL}"


@dataclasses.dataclass
class _Row:
    """A text that has been read, and whose result has not been given yet."""

    text: str
    drafted: bool = False
    pending: Pending | None = None  # on the host that decodes it
    result: Result | None = None


class DecodeJob:
    """Every host passes the same texts, decodes its share of them, and gets all the results."""

    def __init__(
        self,
        model: Pretrained,
        engine: Engine,
        options: DecodeOptions,
        policy: Policy,
        drafts: Drafts | None,
        everything: Iterable[str] | None = None,
        steady: bool = False,
    ):
        """With no `drafts` it chooses them. `everything` is the input, if that can be read twice.

        A `steady` job gives each row the same shapes and drafts in every run. That is the rule
        wherever they can change a row's bits.
        """
        self._model, self.engine, self._options, self._asked = model, engine, options, drafts
        self._assembler, self._policy = Assembler(model, options, policy), policy
        self._steady = steady or not engine.device.ragged or jax.process_count() > 1
        self._batch_size = options.batch_size or engine.device.rows * model.layout.data
        count, self._buckets = self._survey(everything) if everything is not None else (None, set())
        # For a pipe the batch grows with the input at hand, unless it must be steady.
        self._grows, self._count = count is None and not self._steady, count
        self._set_rows(shard_rows(self._batch_size, model.layout.data, 1 if self._grows else count))

    @property
    def pilot(self) -> int:
        """Before it goes on from a later row, a job must decode this many first rows again."""
        return self._chooser.pilot

    @property
    def drafts(self) -> Drafts:
        return self._chooser.drafts

    def results(
        self, texts: Iterable[str | None], first: int = 0, seed_of: SeedOf = row_seed
    ) -> Generator[Result, None, None]:
        """Reads and decodes as results are asked for. A None asks for the results so far."""
        model, options, count, cut = self._model, self._options, 0, 0
        with if_out_of_memory(_LESS_MEMORY):
            for result in self._in_order(model.fitting(texts, options), first, seed_of):
                count, cut = count + (result.finish_reason != "empty"), cut + result.truncated
                yield result
        model.warn_of_cuts(cut, count, options)

    def stream(self, text: str) -> Iterator[str]:
        assembler, options, tokenizer = self._assembler, self._options, self._model.tokenizer
        row, pace = assembler.pending(0, text), Pace(1, self._chooser.pick(0))
        self._model.warn_of_cuts(any(source.truncated for source in row.sources), 1, options)

        def growing(request: Request) -> Iterator[list[int]]:
            ids: list[int] = []
            with if_out_of_memory(_LESS_MEMORY):
                for found in Scheduler(self.engine, self._policy).decode([request], pace, every=1):
                    for _, output in found:
                        yield assembler.shown(ids := output.ids)
            warn_of_capped(assembler.finish_reason(ids, row.sources[0]) == "length", 1, options)

        outputs = growing(row.requests[0]) if row.requests else ()
        return tokenizer.pieces_of(outputs, options.prefix + text, options.keep_special_tokens)

    def _in_order(
        self, texts: Iterable[str | None], first: int, seed_of: SeedOf
    ) -> Iterator[Result]:
        search = search_for(self.engine, self._policy, shrink=not self._options.batch_size)
        for drafts in self._foreseen():
            search.compile(self._buckets, Pace(self._rows, drafts))
        rows: dict[int, _Row] = {}  # in the input's order

        def due() -> Iterator[Result]:
            while rows and (result := rows[number := next(iter(rows))].result):
                del rows[number]
                yield result

        def completed(outputs: Iterable[tuple[Any, Decoded]]) -> Iterator[Any]:
            for (number, *part), output in outputs:
                pending: Any = rows[number].pending
                pending.outputs[tuple(part)] = output
                if pending.complete:
                    yield number, *self._assembler.result(pending)

        def collect(outputs: Iterable[tuple[Any, Decoded]]) -> Iterator[Result]:
            for number, result, history in hosts.pooled(completed(outputs)):
                self._finish(number, rows[number], result, history)
                if jax.process_count() == 1:  # hosts write later, once the device has work again
                    yield from due()

        running: Iterable[tuple[Any, Decoded]] = ()
        with worker() as start:
            for window in self._windows(texts, first):
                requests = self._requests(window, rows, seed_of)  # while the last window runs
                yield from collect(running)
                if self._chooser.waits(window.first):
                    yield from collect(start(search.decode([], Pace(self._rows))))
                pace = Pace(self._rows, self._chooser.pick(window.first))
                for number in range(window.first, window.first + len(window.texts)):
                    if number in rows:
                        rows[number].drafted = pace.drafts.size > 0
                running = start(search.decode(requests, pace, window.last or self._batch_size == 1))
                yield from due()
                if window.last:
                    yield from collect(running)
                    yield from due()
                    running = ()

    def _survey(self, texts: Iterable[str]) -> tuple[int, set[Buckets]]:
        """Refuses any text that is too long. Counts the requests, and foresees their buckets."""
        count, longest = 0, dict[Any, Row]()  # the longest source of each size, in steps of a fifth
        for text in self._model.fitting(texts, self._options):
            own = text.target if isinstance(text, Row) else None
            for source in () if is_blank(text) else sources_in(text, self._options)[0]:
                size = int(4 * math.log2(len(source))), len(own or "").bit_length()
                if len(source) > len(longest.get(size, "")):
                    longest[size] = Row.of(source, place_of(text), target=own)
                count += self._assembler.samples
        requests = (self._assembler.pending(0, source).requests[0] for source in longest.values())
        return count, set(map(Buckets.of, requests))

    def _set_rows(self, rows: int) -> None:
        engine, shards, relaxed = (
            self.engine,
            self._model.layout.data,
            self._policy.acceptance is not None,
        )
        self._rows, device = rows, engine.device
        if self._asked is not None:
            self._chooser = Chooser(self._asked)
            return
        # Relaxed output depends on the drafts, so there they must not depend on the input's size.
        planned = shard_rows(self._batch_size, shards) if relaxed else rows
        drafts = first_guess(engine.drafter, planned, device, engine.costs, relaxed)

        def cost(offered: float) -> float:
            paid = offered if device.ragged else drafts.size
            return device.step_cost(paid, drafts.tree, rows, engine.costs)

        if relaxed or not drafts.size:
            self._chooser = Chooser(drafts)
        elif self._steady:
            self._chooser = PilotChooser(drafts, cost, rows * shards)
        else:
            fresh = RunningChooser(drafts, cost, rows * shards)
            self._chooser = engine.choosers.setdefault((rows, drafts), fresh)

    def _foreseen(self) -> list[Drafts]:
        """Those to compile for ahead."""
        chooser = self._chooser
        judged = chooser.ends and (self._count or 0) > chooser.ends[-1]
        return [chooser.drafts, Drafts()] if judged else [chooser.pick(0)]

    def _windows(self, texts: Iterable[str | None], first: int) -> Iterator[Window]:
        batches, shards = self.engine.device.window_batches, self._model.layout.data
        for window in windows(texts, self._batch_size, batches, first, self._chooser.ends):
            many = self._options.split or self._assembler.samples > 1  # requests for each text
            rows = shard_rows(self._batch_size, shards, None if many else len(window.texts))
            if self._grows and rows > self._rows:
                self._set_rows(rows)
            yield window

    def _requests(self, window: Window, rows: dict[int, _Row], seed_of: SeedOf) -> list[Request]:
        """Adds the window's texts to `rows`, and tokenizes this host's share of them."""
        share, requests = self._model.layout.share, []
        for number, text in enumerate(window.texts, window.first):
            row = rows[number] = _Row(text)
            if is_blank(text):
                self._finish(
                    number, row, *self._assembler.result(self._assembler.pending(number, text))
                )
            elif number % share.count == share.index:
                row.pending = self._assembler.pending(number, text, seed_of)
                requests += row.pending.requests
        return requests

    def _finish(self, number: int, row: _Row, result: Result, past: Any) -> None:
        trace = past and Trace(
            row.text, result.ids, past.settled, past.drafts, self._model.tokenizer
        )
        row.result, row.pending = with_trace(result, trace), None
        offered = int((past.drafts[past.settled > 0] >= 0).sum()) if past else 0
        self._chooser.observe(number, row.drafted, Tally(len(result.ids), result.steps, offered))


def warn_of_capped(capped: int, count: int, options: DecodeOptions) -> None:
    if capped and options.max_new_tokens is None:
        warnings.warn(
            f"{capped} of {count} outputs were cut at the cap; max_new_tokens raises it",
            stacklevel=3,
        )
