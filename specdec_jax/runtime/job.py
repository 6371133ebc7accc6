"""One job: examples go in, and their results come out in the same order.

An example becomes one request for the scheduler, or one for each of its sentences and samples.
The job reads a window of examples while the device decodes the window before it.
"""

import collections
import dataclasses
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np

from specdec_jax.errors import if_out_of_memory, warn
from specdec_jax.files.examples import Example, TokenIds, is_blank
from specdec_jax.functional.policies import Policy
from specdec_jax.functional.sampling import row_seed
from specdec_jax.options.decoding import DecodeOptions
from specdec_jax.result import Result, with_trace
from specdec_jax.runtime import hosts
from specdec_jax.runtime.batching import Buckets, Request
from specdec_jax.runtime.chooser import Choice
from specdec_jax.runtime.costs import Acceptance, MeasuredCosts
from specdec_jax.runtime.engine import Engine
from specdec_jax.runtime.planner import Planner
from specdec_jax.runtime.pretrained import Pretrained, smaller_model_advice
from specdec_jax.runtime.scheduler import Decoded, Finished
from specdec_jax.runtime.sources import SourceEncoder, target_prefix, whole_target
from specdec_jax.runtime.survey import Survey
from specdec_jax.runtime.tuning import acceptance_of
from specdec_jax.runtime.windows import Window, windows
from specdec_jax.runtime.worker import Worker
from specdec_jax.text.sentences import joined
from specdec_jax.text.tokenizer import Encoded
from specdec_jax.text.trace import Steps, Trace


def _less_memory() -> str:
    sizes = "--batch-size, --max-new-tokens or --max-source-tokens"
    return f"lower {sizes}, or {smaller_model_advice()}"


@dataclasses.dataclass
class _Pending:
    """An example that has been read, and whose result has not been yielded yet."""

    example: Example
    parts: list[Example] = dataclasses.field(default_factory=list)  # Its sentences, or itself.
    # The text before, between and after the parts, which is not decoded.
    gaps: list[str] = dataclasses.field(default_factory=lambda: [""])
    sources: list[Encoded] = dataclasses.field(default_factory=list)  # One for each part.
    # Each request's key is the example's number, the part's index and the sample's index.
    requests: list[Request] = dataclasses.field(default_factory=list)
    outputs: dict[tuple[int, int], Decoded] = dataclasses.field(default_factory=dict)
    result: Result | None = None


_PendingByNumber = collections.OrderedDict[int, _Pending]  # It is in the order of the input.


class Job:
    """Every host passes the same examples, decodes its part of them, and gets all the results."""

    def __init__(
        self,
        model: Pretrained,
        engine: Engine,
        options: DecodeOptions,
        policy: Policy,
        encoder: SourceEncoder,
        survey: Survey,
        scoring: bool = False,
        resumable: bool = False,
    ):
        """Plans the job. With `scoring`, it scores each example's target and decodes nothing.

        If it is `resumable`, its batch never grows, so that a later run can use the same.
        """
        self.model, self.engine, self.options, self.encoder = model, engine, options, encoder
        self._policy, self._survey, self._scoring = policy, survey, scoring
        self._samples = options.num_return_sequences if options.samples else 1
        count = None if survey.parts is None else survey.parts * self._samples
        sample = self._first_requests(survey.sample)
        self._buckets = set(map(Buckets.of, self._first_requests(survey.largest)))
        self.planner = Planner(engine, policy, options.batch_size, count, sample, not resumable)
        self.scheduler = self.planner.scheduler()
        self.acceptance = Acceptance()  # These three are totals over the results so far.
        self._decoded = self._cut = 0
        # This is called as each example finishes, which may be long before its turn to be yielded.
        self.on_finish: Callable[[], object] = lambda: None

    @property
    def choice(self) -> Choice:
        return self.planner.chooser.choice

    @property
    def depends_on_drafts(self) -> bool:
        """Whether other drafts would give other tokens, as they do outside exact mode."""
        return self._policy.acceptance is not None

    def run(
        self, examples: Iterable[Example], first: int = 0
    ) -> Generator[tuple[Example, Result], None, None]:
        """Yields each example with its result. The examples are numbered from `first`."""
        pending: _PendingByNumber = collections.OrderedDict()
        self.acceptance, self._decoded, self._cut = Acceptance(), 0, 0
        with if_out_of_memory(_less_memory()), Worker[tuple[Any, Decoded]]() as device:
            began = time.monotonic()
            if not self._scoring:
                self.scheduler.compile(self._buckets, self.planner.plan_for(first))
            compiled, previous_first = time.monotonic(), first

            for window in self._windows(examples, first):
                requests = self._tokenize(window, pending)
                yield from self._collect(device.results(), pending)

                if window.examples and self.planner.chooser.must_decide(window.first):
                    device.start(self._schedule([], window.first, drain=True))
                    yield from self._collect(device.results(), pending)
                    self.scheduler.release()  # Tuning needs a batch of its own.
                    self._decide(window.first, time.monotonic() - compiled, compiled - began)

                # A finished output leaves the batch when a new source takes its slot. If none
                # comes, as among blank rows, the batch must be drained.
                is_overdue = next(iter(pending), window.first) < previous_first
                drain = window.last or is_overdue or self.planner.full_batch == 1
                device.start(self._schedule(requests, window.first, drain))
                yield from self._ready(pending)
                if window.last:
                    yield from self._collect(device.results(), pending)
                    yield from self._ready(pending)
                previous_first = window.first
        self.encoder.warn_of_cuts(self._cut, self._decoded)

    def stream(self, example: Example) -> Iterator[str]:
        """Returns one example's text in pieces, as its blocks are accepted."""
        entry, options = self._prepare(0, example), self.options
        if not entry.requests:
            return iter(())
        self.encoder.warn_of_cuts(int(entry.sources[0].truncated), 1)

        def growing_outputs() -> Iterator[list[int]]:
            ids: list[int] = []
            plan = self.planner.plan_for(0)
            with if_out_of_memory(_less_memory()):
                for finished in self.scheduler.decode(entry.requests, plan, every=1):
                    for _, output in finished:
                        ids = output.ids
                        # With forks, the next step may still replace the last token.
                        yield self._shown_ids(ids[:-1] if plan.drafts.forks else ids)
            yield self._shown_ids(ids)
            is_capped = self._finish_reason(ids, entry.sources[0]) == "length"
            warn_of_capped(int(is_capped), 1, options)

        source, typed = self.encoder.text_of(example), self._typed_target(example)
        return self.model.tokenizer.pieces_of(
            growing_outputs(), source, options.keep_special_tokens, typed, options.bad_words
        )

    def tune(self) -> MeasuredCosts:
        with if_out_of_memory(_less_memory()):
            return self.planner.tune()

    def _decide(self, row: int, seconds: float, compile_seconds: float) -> None:
        """Chooses the drafts from this row on. The speed so far shows if there is time to tune."""
        rows, parts = self._survey.rows or 0, self._survey.parts or 1
        seconds_for_a_row = seconds / max(self._decoded, 1)
        # Hosts divide a job's requests, but each of them decodes all of a trial's.
        hosts_count = self.model.layout.host_part.count
        seconds_for_a_request = seconds_for_a_row * hosts_count * rows / (parts * self._samples)
        seconds_left = max(rows - row, 0) * seconds_for_a_row
        self.planner.chooser.decide(seconds_left, seconds_for_a_request, compile_seconds)

    def _windows(self, examples: Iterable[Example], first: int) -> Iterator[Window]:
        planner, checked = self.planner, map(self._checked, examples)
        batches = self.engine.device.batches_in_a_window(
            planner.full_batch // self.model.layout.data
        )
        breaks = planner.chooser.window_breaks
        if self._survey.rows is not None and self._survey.rows <= planner.chooser.switch_row:
            breaks = ()  # The job ends before it could switch, and one window sorts better.
        one_request_each = not self.options.split and self._samples == 1
        for window in windows(checked, planner.full_batch, batches, first, breaks):
            planner.grow(len(window.examples) if one_request_each else None, window.first)
            yield window

    def _checked(self, example: Example) -> Example:
        """Refuses a piped source that is too long. A file's were all checked before the job."""
        if self._survey.rows is None and not example.is_blank:
            for part in self.encoder.split(example)[0]:
                self.encoder.check_length(part)
        return example

    def _schedule(self, requests: list[Request], first: int, drain: bool) -> Iterator[Finished]:
        plan = self.planner.plan_for(first)
        if self._scoring:
            return self.scheduler.score(requests, plan)
        return self.scheduler.decode(requests, plan, drain)

    def _first_requests(self, parts: list[Example]) -> list[Request]:
        return [request for part in parts for request in self._prepare(0, part).requests[:1]]

    def _tokenize(self, window: Window, pending: _PendingByNumber) -> list[Request]:
        """Adds the window's examples to `pending`, and returns the requests of this host's."""
        host_part, requests = self.model.layout.host_part, []
        for number, example in enumerate(window.examples, window.first):
            if example.is_blank and not self._scoring:
                pending[number] = _Pending(example)
                self._finish(number, pending[number], *self._result(pending[number]))
            elif number % host_part.count == host_part.index:
                pending[number] = self._prepare(number, example)
                requests += pending[number].requests
            else:
                pending[number] = _Pending(example)
        return requests

    def _prepare(self, number: int, example: Example) -> _Pending:
        """Tokenizes an example, and makes its requests. A blank one has none, unless scored."""
        if example.is_blank and not self._scoring:
            return _Pending(example)
        parts, gaps = self.encoder.split(example)
        sources, requests = [self.encoder.encode(part) for part in parts], []
        for index, source in enumerate(sources):
            target = self._target_ids(example, source) if index == 0 else []
            self.encoder.require_target_language(target[:2])
            for sample in range(self._samples):
                seed = row_seed(number, [*source.ids, -sample] if sample else source.ids)
                requests.append(Request((number, index, sample), source.ids, seed, target))
        return _Pending(example, parts, gaps, sources, requests)

    def _target(self, example: Example) -> str | TokenIds:
        return (self.options.target_prefix or "") if example.target is None else example.target

    def _typed_target(self, example: Example) -> str:
        """Returns the text that the user gave for the output, which the result keeps as typed."""
        target = self._target(example)
        return target if isinstance(target, str) and not is_blank(target) else ""

    def _target_ids(self, example: Example, source: Encoded) -> list[int]:
        model, rules, target = self.model, self._policy.rules, self._target(example)
        if self._scoring:
            return whole_target(model, rules, target, example.place)
        return target_prefix(model, rules, target, example.place, len(source.ids))

    def _collect(
        self, outputs: Iterable[tuple[Any, Decoded]], pending: _PendingByNumber
    ) -> Iterator[tuple[Example, Result]]:
        """Turns the scheduler's outputs into results, and exchanges those between the hosts."""
        for number, result, steps, acceptance in hosts.all_gather(
            self._completed(outputs, pending)
        ):
            self._finish(number, pending[number], result, steps, acceptance)
            # Several hosts yield their results later, once the devices have work again.
            if jax.process_count() == 1:
                yield from self._ready(pending)

    def _completed(
        self, outputs: Iterable[tuple[Any, Decoded]], pending: _PendingByNumber
    ) -> Iterator[tuple[int, Result, Steps | None, Acceptance]]:
        for (number, part, sample), output in outputs:
            entry = pending[number]
            entry.outputs[part, sample] = output
            if len(entry.outputs) == len(entry.requests):
                yield number, *self._result(entry)

    def _finish(
        self,
        number: int,
        entry: _Pending,
        result: Result,
        steps: Steps | None,
        acceptance: Acceptance,
    ) -> None:
        if steps is not None:
            source = entry.example.source
            text = source if isinstance(source, str) else self.encoder.text_of(entry.example)
            result = with_trace(result, Trace(text, result.ids, steps, self.model.tokenizer))
        entry.result = result
        self.planner.chooser.observe(number, acceptance)
        self.acceptance = Acceptance.total([self.acceptance, acceptance])
        if result.finish_reason != "empty":
            self._decoded += 1
        if result.truncated:
            self._cut += 1
        self.on_finish()

    @staticmethod
    def _ready(pending: _PendingByNumber) -> Iterator[tuple[Example, Result]]:
        """Removes and yields the results that wait for no earlier one."""
        while pending:
            oldest = next(iter(pending.values()))
            if oldest.result is None:
                return
            pending.popitem(last=False)
            yield oldest.example, oldest.result

    def _result(self, entry: _Pending) -> tuple[Result, Steps | None, Acceptance]:
        """Returns an example's result, with the steps and the acceptance of its first output."""
        if not entry.parts:
            results = [self._joined(entry, [])] * self.options.num_return_sequences
            return self._with_alternatives(results), None, Acceptance()
        by_part = []  # For each part, its samples or its beams.
        for index in range(len(entry.parts)):
            samples = [entry.outputs[index, sample] for sample in range(self._samples)]
            by_part.append([*samples, *samples[0].runners_up])
        ranked = list(zip(*by_part, strict=False))
        result = self._with_alternatives([self._joined(entry, outputs) for outputs in ranked])

        best, prefix_length = ranked[0], len(entry.requests[0].target)
        acceptance = [
            acceptance_of(best[0], prefix_length)
        ]  # Only the first part has a target prefix.
        acceptance += [acceptance_of(output, 0) for output in best[1:]]
        steps = None
        if histories := [output.history for output in best if output.history]:
            history = jax.tree.map(lambda *parts: np.concatenate(parts), *histories)
            steps = Steps(history.counts, history.drafts, prefix_length)
        return result, steps, Acceptance.total(acceptance)

    def _with_alternatives(self, ranked: list[Result]) -> Result:
        if self.options.num_return_sequences == 1:
            return ranked[0]
        return dataclasses.replace(ranked[0], alternatives=ranked)

    def _joined(self, entry: _Pending, outputs: Sequence[Decoded]) -> Result:
        """Returns the result that these outputs make, one for each of the example's parts."""
        options, texts = self.options, []
        for index, (output, part) in enumerate(zip(outputs, entry.parts, strict=True)):
            text = self.model.tokenizer.decode(
                self._shown_ids(output.ids),
                source=self.encoder.text_of(part),
                keep_special=options.keep_special_tokens,
                typed=self._typed_target(entry.example) if index == 0 else "",
                bad_words=options.bad_words,
            )
            texts.append(text.strip() if options.split else text)
        reasons = [
            self._finish_reason(output.ids, source)
            for output, source in zip(outputs, entry.sources, strict=True)
        ]
        logprobs = [value for output in outputs for value in output.logprobs or ()]
        return Result(
            text=joined(texts, entry.gaps),
            ids=[token for output in outputs for token in output.ids],
            steps=sum(output.steps for output in outputs),
            finish_reason="length" if "length" in reasons else next(iter(reasons), "empty"),
            truncated=any(source.truncated for source in entry.sources),
            logprobs=logprobs if self._policy.logprobs else None,
            # A blank source is not decoded. A score of 0 would rank it above every real output.
            score=float(sum(logprobs)) if self._policy.logprobs and outputs else None,
        )

    def _shown_ids(self, ids: list[int]) -> list[int]:
        """Returns the ids to turn into text. The end token is left out even with special tokens."""
        has_end = ids and ids[-1] in self._policy.rules.end_tokens
        return ids[:-1] if has_end and self.options.keep_special_tokens else ids

    def _finish_reason(self, ids: list[int], source: Encoded) -> Literal["eos", "length"]:
        """Returns why an output ended.

        An end token that was forced at the cap counts as `length`.
        """
        rules = self._policy.rules
        was_forced = rules.forced_last and len(ids) == rules.cap(len(source.ids))
        has_ended = ids and ids[-1] in rules.end_tokens and not was_forced
        return "eos" if has_ended or self._scoring else "length"


def warn_of_capped(capped: int, count: int, options: DecodeOptions) -> None:
    if capped and options.max_new_tokens is None:
        warn(
            f"{capped} of {count} outputs were cut at the cap; --max-new-tokens raises it",
            stacklevel=4,
        )
