"""Reads what a compiled program does from the text of its HLO."""

import collections
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"= (\(.*?\)|\S+) ([a-z-]+)\(")
_CALLED = re.compile(r"(?:body|condition|calls|to_apply|computations?)=\{?((?:%[\w.-]+(?:, )?)+)")
_ARRAY = re.compile(r"[a-z]+\d*\[[\d,]*\]")
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_TO_THE_HOST = re.compile(
    r'is_host_transfer=true|custom_call_target="[^"]*callback| (in|out)feed\('
)
# These operations launch no kernel.
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
# These write in place, or compute something else that happens to have a cache's shape.
_NO_COPY = {"scatter", "dynamic-update-slice", "reduce", "dot", "custom-call", "exponential"}
_MOVING = {"copy", "transpose", "fusion", *_FREE}
_MOST_PADDING = 16
STEPS = "/steps/while"  # This ends the name of the loop whose iterations are decoding's steps.


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    result: str  # Its type and shape on each chip, as in f32[8,8,512].
    count: int  # How often it is in the program. One in an inner loop runs more often.


@dataclasses.dataclass(frozen=True)
class Contents:
    collectives: list[Collective]
    loops: list[str]  # Each has the name of the JAX operation that it came from.
    host_callbacks: int


class Instruction(NamedTuple):
    kind: str
    results: list[str]
    line: str

    @property
    def name(self) -> str:
        return next(iter(re.findall(r'op_name="([^"]*)"', self.line)), "unnamed")

    @property
    def callees(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(self.line)))


class Program:
    """A compiled program. Its counts are of one step if it decodes, or else of all of it."""

    def __init__(self, hlo: str):
        found = _COMPUTATION.findall(hlo)
        self._bodies = {name: list(_instructions(body)) for _, name, body in found}
        self._entry = self.step = next(self._bodies[name] for entry, name, _ in found if entry)
        for instruction in self._reached(self._entry):
            if instruction.kind == "while" and instruction.name.endswith(STEPS):
                self.step = self._bodies[re.findall(r"body=%([\w.-]+)", instruction.line)[0]]

    def contents(self) -> Contents:
        inside = list(self._reached(self.step))
        kinds = ((each.kind.removesuffix("-done"), " ".join(each.results)) for each in inside)
        counts = collections.Counter(pair for pair in kinds if pair[0] in _COLLECTIVES)
        return Contents(
            [Collective(*key, count) for key, count in counts.most_common()],
            [each.name for each in inside if each.kind == "while"],
            sum(bool(_TO_THE_HOST.search(each.line)) for each in inside),
        )

    def launched(self, instructions: list[Instruction] | None = None) -> Iterator[Instruction]:
        """Yields the kernels that are launched.

        An inner loop's are repeated for each of its iterations, and a conditional gives those of
        its longest branch.
        """
        for each in self.step if instructions is None else instructions:
            if each.kind == "while":
                body = self._bodies[re.findall(r"body=%([\w.-]+)", each.line)[0]]
                trips = re.findall(r'"known_trip_count":\{"n":"(\d+)"', each.line) or [1]
                yield from list(self.launched(body)) * int(trips[0])
            elif each.kind in ("call", "conditional"):
                branches = [list(self.launched(self._bodies[name])) for name in each.callees]
                yield from max(branches, key=len)
            elif each.kind not in _FREE and not each.kind.endswith("-done"):
                yield each

    def copies(self, shapes: Iterable[Sequence[int]], dtype: str = "") -> int:
        """Counts the kernels that write a whole new array of such a shape, in any order of axes.

        It counts all those of a step, and elsewhere those that only move the array about.
        """
        wanted, count = {_axes(shape) for shape in shapes}, 0
        in_step = {each.line for each in self.launched()}
        for each in {each.line: each for each in self.launched(self._entry)}.values():
            kinds = {inner.kind for inner in self._reached([each])}
            copying = not kinds & _NO_COPY if each.line in in_step else kinds <= _MOVING
            results = (result for result in each.results if result.startswith(dtype))
            sizes = (json.loads(result[result.index("[") :]) for result in results)
            if copying and any(_axes(shape) in wanted for shape in sizes):
                count += 1
        return count

    def weight_copies(self, shapes: Iterable[Sequence[int]]) -> int:
        """Counts a step's kernels that convert, pad or transpose a matrix of such a shape."""
        matrices = {_axes(shape) for shape in shapes}

        def is_a_matrix(array: str) -> bool:
            axes = _axes(json.loads(array[array.index("[") :]))
            return len(axes) == 2 and any(
                all(
                    0 <= actual - size < _MOST_PADDING for actual, size in zip(axes, m, strict=True)
                )
                for m in matrices
            )

        count = 0
        for each in self.launched():
            kinds = {inner.kind for inner in self._reached([each])}
            if kinds <= {"convert", "pad", *_MOVING} and any(map(is_a_matrix, each.results)):
                count += 1
        return count

    def _reached(self, instructions: list[Instruction]) -> Iterator[Instruction]:
        """Yields these instructions, and those of every computation that they call."""
        for each in instructions:
            yield each
            for name in each.callees:
                yield from self._reached(self._bodies[name])


def _instructions(body: str) -> Iterator[Instruction]:
    for line in body.splitlines():
        if found := _INSTRUCTION.search(line):
            yield Instruction(found[2], _ARRAY.findall(found[1]), line)


def _axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size > 1))
