"""Texts through a model and a drafter: what the API and the commands share."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Iterator

import jax
from jax.sharding import Mesh

from specdec_jax import hosts
from specdec_jax.data.paths import Path
from specdec_jax.data.tokenizer import Encoded
from specdec_jax.decoding.accept import Relaxation
from specdec_jax.decoding.batching import shard_rows, windows
from specdec_jax.decoding.beam import Beam
from specdec_jax.decoding.engine import Engine
from specdec_jax.decoding.loop import Policy
from specdec_jax.decoding.pace import widths_of
from specdec_jax.decoding.pretrained import SMALLER_MODEL, Pretrained
from specdec_jax.decoding.slots import Decoded, Task
from specdec_jax.drafters.bundled import bundled_drafter
from specdec_jax.drafters.card import Card, locate
from specdec_jax.drafters.copy import CopyDrafter
from specdec_jax.drafters.protocol import Drafter
from specdec_jax.drafters.storage import load_drafter
from specdec_jax.errors import if_out_of_memory, require
from specdec_jax.options import DecodeOptions, LoadOptions
from specdec_jax.result import Result, with_trace
from specdec_jax.trace import Trace

_BUILT_IN: dict[str, Drafter | None] = {"auto": CopyDrafter(), "copy": CopyDrafter(), "none": None}
_LESS_MEMORY = f"lower --batch-size, --max-new-tokens or --max-source-tokens, or {SMALLER_MODEL}"


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A job's options, checked and resolved."""

    engine: Engine
    encode: Callable[[str], Encoded]
    policy: Policy
    widths: tuple[int, ...]  # the values that k may take
    beam: Beam | None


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
        folder = locate(Path(drafter))
        require(
            folder.exists(),
            f"there is no drafter {drafter}: --drafter takes auto, none, copy, "
            "or the output folder of `specdec train`",
        )
        card, loaded = Card.read(folder), Pretrained.load(model, options, mesh)
        card.require_model(folder, model, loaded.fingerprint)
        return cls(loaded, load_drafter(folder, card, loaded.verifier), card.prefix)

    def engine(self, options: DecodeOptions) -> Engine:
        prefix, model = options.prefix.strip(), self.model
        if self._auto and prefix not in self._by_prefix:
            drafter = bundled_drafter(model.verifier, model.fingerprint, prefix)
            own = drafter and Engine(model.verifier, drafter, model.layout)
            self._by_prefix[prefix] = own or self._engine
        return self._by_prefix.get(prefix, self._engine)

    def results(
        self, texts: Iterable[str | None], options: DecodeOptions, first_row: int = 0
    ) -> Iterator[Result]:
        """Checks the options at once, and then reads and decodes as results are asked for.

        A None among the texts asks for the results so far. Every host passes the same texts,
        decodes its share of them, and gets all the results.
        """
        return self._results(texts, options, self._plan(options), first_row)

    def stream(self, text: str, options: DecodeOptions) -> Iterator[str]:
        require(options.num_beams == 1, "beam search cannot stream: its best output is known last")
        plan = self._plan(options)
        source = plan.encode(text)
        self.model.warn_of_cuts(source.truncated, 1, options)

        def outputs() -> Iterator[list[int]]:
            if text.strip():
                with if_out_of_memory(_LESS_MEMORY):
                    yield from plan.engine.follow(Task(0, source.ids), plan.policy, plan.widths)

        return self.model.tokenizer.pieces_of(outputs())

    def steady_block_size(self, options: DecodeOptions, count: int | None) -> int:
        """One k for a whole job of `count` texts, which no timing changes."""
        rows = shard_rows(options.batch_size, self.model.layout.data, count)
        return self.engine(options).first_guess(rows, self._widths(options))

    def _results(
        self, texts: Iterable[str | None], options: DecodeOptions, plan: _Plan, first: int
    ) -> Iterator[Result]:
        shards, rows, count, cut = self.model.layout.data, 1, 0, 0
        for window in windows(texts, shard_rows(options.batch_size, shards) * shards):
            numbered = {number: text for number, text in enumerate(window, first) if text.strip()}
            # Only ever more rows, so that a short last window compiles nothing new.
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
        share, tokenizer, rules = self.model.layout.share, self.model.tokenizer, plan.policy.rules
        sources = {n: plan.encode(texts[n]) for n in list(texts)[share.index :: share.count]}
        tasks = [Task(number, source.ids) for number, source in sources.items()]

        def described(number: int, output: Decoded) -> tuple[int, Result, Decoded]:
            text, ended = tokenizer.decode(output.ids), output.ids[-1] in rules.end_tokens
            cut = sources[number].truncated
            result = Result(text, output.ids, output.steps, "eos" if ended else "length", cut)
            return number, result, output

        with if_out_of_memory(_LESS_MEMORY):
            if plan.beam:
                outputs = plan.engine.search(tasks, rules, plan.beam, rows)
            else:
                outputs = plan.engine.decode(tasks, plan.policy, rows, plan.widths)
            own = (described(*output) for output in outputs)
            for number, result, output in hosts.pooled(own):
                past = output.history
                trace = past and Trace(
                    texts[number], output.ids, past.settled, past.drafts, tokenizer
                )
                yield number, with_trace(result, trace)

    def _plan(self, options: DecodeOptions) -> _Plan:
        model, engine = self.model, self.engine(options)
        policy = Policy(model.rules(options), sampling=model.defaults.sampling(options))
        beam = model.defaults.beam(options) if options.num_beams > 1 else None
        if options.beta > 1 and engine.drafter:
            relaxation = Relaxation(int(options.beta), float(options.tau))
            policy = dataclasses.replace(policy, relaxation=relaxation)
        if beam and engine.drafter and not self._auto:
            warnings.warn("beam search uses no drafter", stacklevel=4)
        elif self._trained_prefix not in (None, options.prefix):
            warnings.warn(
                f"the drafter was trained with the prefix {self._trained_prefix!r}, "
                f"and may guess badly with {options.prefix!r}",
                stacklevel=4,
            )
        model.defaults.warn_if_unasked(model.name, options)
        return _Plan(engine, model.encoder(options), policy, self._widths(options), beam)

    def _widths(self, options: DecodeOptions) -> tuple[int, ...]:
        drafter, k = self.engine(options).drafter, options.block_size
        if drafter is None:
            return (0,)
        if k is None:  # relaxed output depends on k, so there it stays fixed
            return (drafter.block_size,) if options.beta > 1 else widths_of(drafter)
        most = drafter.max_block_size or k
        # With `auto` the user named no drafter, and so could not know its limit.
        require(
            k <= most or self._auto, f"--block-size is {k}, but this drafter drafts at most {most}"
        )
        return (int(min(k, most)),)
