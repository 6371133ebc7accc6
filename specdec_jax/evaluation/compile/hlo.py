"""Reads what a compiled program does from the text of its HLO."""

import collections
import dataclasses
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"= (\(.*?\)|\S+) ([a-z-]+)\(")
_CALLED = re.compile(r"(?:body|condition|calls|to_apply|computations?)=\{?((?:%[\w.-]+(?:, )?)+)")
_ARRAY = re.compile(r"[a-z]+\d*\[[\d,]*\]")
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_TO_THE_HOST = re.compile(
    r'is_host_transfer=true|custom_call_target="[^"]*callback| (in|out)feed\('
)


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    result: str  # on each chip, as in f32[8,8,512]
    count: int  # places in the program; those in an inner loop run more than once


@dataclasses.dataclass(frozen=True)
class Contents:
    collectives: list[Collective]
    loops: list[str]  # each by the name of the JAX operation that it came from
    host_callbacks: int


def contents(hlo: str, of_loop: bool) -> Contents:
    """Of the whole program or, `of_loop`, of one iteration of its largest loop."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body.splitlines() for _, name, body in found}

    def reached(lines: list[str]) -> Iterator[str]:
        for line in lines:
            yield line
            for name in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line))):
                yield from reached(bodies[name])

    lines = list(reached(next(bodies[name] for entry, name, _ in found if entry)))
    if of_loop:
        lines = max((list(reached([line]))[1:] for line in lines if " while(" in line), key=len)
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    loops = []
    for line in lines:
        if instruction := _INSTRUCTION.search(line):
            result, kind = instruction[1], instruction[2].removesuffix("-done")
            if kind in _COLLECTIVES:
                counts[kind, " ".join(_ARRAY.findall(result))] += 1
            elif kind == "while":
                loops += re.findall(r'op_name="([^"]*)"', line) or ["unnamed"]
    return Contents(
        [Collective(*key, count) for key, count in counts.most_common()],
        loops,
        sum(bool(_TO_THE_HOST.search(line)) for line in lines),
    )
