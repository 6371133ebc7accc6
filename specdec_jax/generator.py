"""Texts through a model and a drafter: what the API and the commands share."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import jax
from jax.sharding import Mesh

from specdec_jax import hosts
from specdec_jax.data.paths import path_of
from specdec_jax.data.rows import is_blank
from specdec_jax.data.tokenizer import Encoded
from specdec_jax.decoding.policy import Policy
from specdec_jax.decoding.sampling import row_seed
from specdec_jax.drafters.card import Card, locate
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.protocol import Drafter, checked_block_size, within_limit
from specdec_jax.drafters.storage import bundled_drafter, load_drafter
from specdec_jax.errors import if_out_of_memory, require
from specdec_jax.options import DecodeOptions, LoadOptions
from specdec_jax.pretrained import SMALLER_MODEL, Pretrained, require_no_fork
from specdec_jax.result import Result, with_trace
from specdec_jax.runtime.batching import shard_rows, windows
from specdec_jax.runtime.block_size import Chooser, block_sizes_of
from specdec_jax.runtime.engine import Engine
from specdec_jax.runtime.scheduler import Decoded, Request, Scheduler
from specdec_jax.runtime.search import decode
from specdec_jax.trace import Trace

_BUILT_IN: dict[str, Drafter | None] = {"auto": CopyDrafter(), "copy": CopyDrafter(), "none": None}
_LESS_MEMORY = f"lower --batch-size, --max-new-tokens or --max-source-tokens, or {SMALLER_MODEL}"
SeedOf = Callable[[int, Sequence[int]], int]  # gives a row's seed, from its number and its source


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A job's options, checked and resolved."""

    engine: Engine
    encode: Callable[[str], Encoded]
    policy: Policy
    block_sizes: tuple[int, ...]  # the values that k may take
    prefix: str
    seed_of: SeedOf = row_seed


class Generator:
    def __init__(
        self,
        model: Pretrained,
        drafter: Drafter | None,
        trained_prefix: str | None = None,
        auto: bool = False,
    ):
        """With `auto`, a bundled drafter takes over for the prefix that it was trained with."""
        self.model = model
        self._engine = Engine(model.verifier, drafter, model.layout)
        self._trained_prefix, self._auto = trained_prefix, auto
        self._by_prefix: dict[str, Engine] = {}

    @classmethod
    def load(
        cls,
        model: str,
        drafter: str | os.PathLike[str] | Drafter,
        options: LoadOptions,
        mesh: Mesh | None = None,
    ) -> "Generator":
        if not isinstance(drafter, str | os.PathLike):
            require(
                hasattr(drafter, "draft") and not jax.tree_util.all_leaves([drafter]),
                "a drafter is a name, a folder, or a pytree such as a flax.struct.dataclass with "
                f"the drafter's methods; not a {type(drafter).__name__}",
            )
            return cls(Pretrained.load(model, options, mesh), drafter)
        if isinstance(drafter, str) and drafter in _BUILT_IN:
            loaded = Pretrained.load(model, options, mesh)
            return cls(loaded, _BUILT_IN[drafter], auto=drafter == "auto")
        folder = locate(path_of(drafter))
        require(
            folder.exists(),
            f"there is no drafter {drafter}: --drafter takes auto, none, copy, "
            "or the output folder of `specdec train`",
        )
        card, loaded = Card.read(folder), Pretrained.load(model, options, mesh)
        card.require_model(folder, model, loaded.identity.fingerprint)
        return cls(loaded, load_drafter(folder, card, loaded.verifier), card.prefix)

    def engine(self, options: DecodeOptions) -> Engine:
        prefix, model = options.prefix.strip(), self.model
        if self._auto and prefix not in self._by_prefix:
            drafter = bundled_drafter(model.verifier, model.identity.fingerprint, prefix)
            own = drafter and Engine(model.verifier, drafter, model.layout)
            self._by_prefix[prefix] = own or self._engine
        return self._by_prefix.get(prefix, self._engine)

    def results(
        self,
        texts: Iterable[str | None],
        options: DecodeOptions,
        first_row: int = 0,
        seed_of: SeedOf = row_seed,
    ) -> Iterator[Result]:
        """Checks the options at once, and then reads and decodes as results are asked for.

        A None among the texts asks for the results so far. Every host passes the same texts,
        decodes its share of them, and gets all the results.
        """
        plan = dataclasses.replace(self._plan(options), seed_of=seed_of)
        return self._results(self.model.fitting(texts, options), options, plan, first_row)

    def stream(self, text: str, options: DecodeOptions) -> Iterator[str]:
        require(options.num_beams == 1, "beam search cannot stream: its best output is known last")
        plan = self._plan(options)
        source = plan.encode(text)
        self.model.warn_of_cuts(source.truncated, 1, options)

        def outputs() -> Iterator[list[int]]:
            if is_blank(text):
                return
            request = Request(0, source.ids, row_seed(0, source.ids))
            scheduler = Scheduler(plan.engine, plan.policy, 1, plan.block_sizes)
            with if_out_of_memory(_LESS_MEMORY):
                for _, output in scheduler.decode([request], every=1):
                    yield output.ids
            warn_of_capped(_finish_reason(output.ids, source, plan) == "length", 1, options)

        return self.model.tokenizer.pieces_of(outputs(), options.prefix + text)

    def steady_block_size(self, options: DecodeOptions, count: int | None) -> int:
        """One k for a whole job of `count` texts, which no timing changes."""
        rows = shard_rows(options.batch_size, self.model.layout.data, count)
        return Chooser(self._block_sizes(options), rows, self.engine(options).costs).k

    def _results(
        self, texts: Iterable[str | None], options: DecodeOptions, plan: _Plan, first: int
    ) -> Iterator[Result]:
        shards, rows, count, cut = self.model.layout.data, 1, 0, 0
        for window in windows(texts, shard_rows(options.batch_size, shards) * shards):
            numbered = {
                number: text for number, text in enumerate(window, first) if not is_blank(text)
            }
            # The batch never shrinks, so that a short last window compiles nothing new.
            rows = max(rows, shard_rows(options.batch_size, shards, len(numbered)))
            finished = self._decode(numbered, plan, rows)
            ready: dict[int, Result] = {}
            for number in range(first, first + len(window)):
                while number in numbered and number not in ready:
                    ready.update([next(finished)])
                result = ready.pop(number, None) or Result("", [], 0, "empty", False)
                cut += result.truncated
                yield result
            first, count = first + len(window), count + len(numbered)
        self.model.warn_of_cuts(cut, count, options)

    def _decode(
        self, texts: dict[int, str], plan: _Plan, rows: int
    ) -> Iterator[tuple[int, Result]]:
        """Decodes this host's share of the texts. Gives every host's results, as they finish."""
        share, tokenizer = self.model.layout.share, self.model.tokenizer
        sources = {n: plan.encode(texts[n]) for n in list(texts)[share.index :: share.count]}
        requests = [Request(n, s.ids, plan.seed_of(n, s.ids)) for n, s in sources.items()]

        def described(number: int, output: Decoded) -> tuple[int, Result, Decoded]:
            source = sources[number]
            text = tokenizer.decode(output.ids, plan.prefix + texts[number])
            reason = _finish_reason(output.ids, source, plan)
            result = Result(text, output.ids, output.steps, reason, source.truncated)
            return number, result, output

        with if_out_of_memory(_LESS_MEMORY):
            outputs = decode(plan.engine, plan.policy, rows, plan.block_sizes, requests)
            own = (described(*output) for output in outputs)
            for number, result, output in hosts.pooled(own):
                past, text = output.history, texts[number]
                trace = past and Trace(text, output.ids, past.settled, past.drafts, tokenizer)
                yield number, with_trace(result, trace)

    def _plan(self, options: DecodeOptions) -> _Plan:
        require_no_fork()
        model, engine, policy = self.model, self.engine(options), self.model.policy(options)
        if policy.beam and engine.drafter and not self._auto:
            warnings.warn("beam search uses no drafter", stacklevel=4)
        elif self._trained_prefix not in (None, options.prefix):
            warnings.warn(
                f"the drafter was trained with the prefix {self._trained_prefix!r}, "
                f"and may guess badly with {options.prefix!r}",
                stacklevel=4,
            )
        for unused in options.unused(drafting=engine.drafter is not None):
            warnings.warn(unused, stacklevel=4)
        beams, samples = model.generation.num_beams, model.generation.do_sample
        if (beams > 1 or samples) and not (policy.beam or policy.sampling):
            how = f"--num-beams {beams}" if beams > 1 else "--temperature"
            warnings.warn(f"decoding is greedy, though {model.name} asks for {how}", stacklevel=4)
        sizes = self._block_sizes(options)
        return _Plan(engine, model.encoder(options), policy, sizes, options.prefix)

    def _block_sizes(self, options: DecodeOptions) -> tuple[int, ...]:
        drafter, k = self.engine(options).drafter, options.block_size
        if drafter is None:
            return (0,)
        if k is None:  # relaxed output depends on k, so there it stays fixed
            own = within_limit(drafter, drafter.block_size)
            return (own,) if options.beta > 1 else block_sizes_of(drafter)
        # With `auto` the user named no drafter, and so could not know its limit.
        return (checked_block_size(k, drafter.max_block_size, lenient=self._auto),)


def _finish_reason(ids: list[int], source: Encoded, plan: _Plan) -> Literal["eos", "length"]:
    """An end token that was forced at the cap counts as `length`."""
    rules = plan.policy.rules
    forced = rules.forced_last and len(ids) == rules.cap(len(source.ids))
    return "eos" if ids[-1] in rules.end_tokens and not forced else "length"


def warn_of_capped(capped: int, count: int, options: DecodeOptions) -> None:
    if capped and options.max_new_tokens is None:
        warnings.warn(
            f"{capped} of {count} outputs were cut at the cap; max_new_tokens raises it",
            stacklevel=3,
        )
