"""Decides whether `decode` may start over an output that has rows, or go on from them."""

import difflib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from specdec_jax.errors import SpecDecError, require
from specdec_jax.files.job_record import JobRecord, checksum_of
from specdec_jax.files.output import stored_rows
from specdec_jax.files.paths import Path, has_content
from specdec_jax.files.stored import differences

_SAMPLES = 8  # kept rows that are decoded again
# Rows count as the same when this alike, since a near tie may fall otherwise on an accelerator.
_ALIKE, _COMPARED_CHARACTERS = 0.9, 500
_AGAIN = "give --overwrite to start again, or choose another --output"


def require_replaceable(output: Path) -> None:
    """Only a finished job's output, which nobody has changed since, is replaced unasked."""
    if not has_content(output):
        return
    record = JobRecord.read(output)
    if record and record.checksum is not None:
        changed = f"{output} has been changed since its job finished; {_AGAIN}"
        require(record.checksum == checksum_of(output), changed)
        return
    state = "holds an unfinished job" if record else "is not known to be a finished job's output"
    raise SpecDecError(f"{output} {state}; give --resume to go on from its rows, or {_AGAIN}")


def require_same_job(output: Path, settings: dict[str, Any]) -> None:
    if has_content(output) and (record := JobRecord.read(output)):
        changes = differences(record.settings, settings)
        require(not changes, f"{output} holds another job's rows ({changes}); {_AGAIN}")


class KeptRows:
    """What an output holds. A piped input has no checksum, and a file may have lost its record or
    been replaced, so a few of the rows are decoded again and compared.
    """

    def __init__(self, output: Path, table: bool):
        self._output, self._table, self.count, self._tail = output, table, 0, b""
        for row in stored_rows(output, table):
            if row.endswith(b"\n"):
                self.count += 1
            else:
                self._tail = row

    def require_ours(self, rows: dict[int, list[bytes]]) -> None:
        """`rows` holds what the job may write for each of the numbers in `sampled`."""
        kept = {n: row for n, row in enumerate(stored_rows(self._output, self._table)) if n in rows}
        kept.pop(self.count, None)
        same = {
            number: any(_alike(row, ours) for ours in rows[number])
            for number, row in kept.items()
            if (row + rows[number][0]).strip()
        }
        if 2 * sum(same.values()) <= len(same) and same:
            first = next(number for number in same if not same[number])
            raise SpecDecError(
                f"row {first + 1} of {self._output} is not what this job writes, so the file is "
                f"from another input, model or options, or no job's; {_AGAIN}"
            )
        before_steps = self._tail.partition(b'], "steps": ')[0]  # another drafter takes other steps
        require(
            any(ours.startswith(before_steps) for ours in rows.get(self.count, [b""])),
            f"{self._output} ends in a line that this job did not write; remove it, or {_AGAIN}",
        )

    @property
    def has_tail(self) -> bool:
        return bool(self._tail)


def sampled(count: int, has_tail: bool) -> set[int]:
    """Evenly spaced rows of the `count` whole ones, and the part of a row after them."""
    whole = {(count - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES if count else 0)}
    return whole | ({count} if has_tail else set())


def after(
    count: int, texts: Iterator[str | None], wanted: set[int], too_few: Callable[[int], str]
) -> tuple[dict[int, str], Iterator[str | None]]:
    """Passes over `count` texts. Gives the `wanted` ones by number, and the texts after them."""
    rows = (text for text in texts if text is not None)
    found, passed = {}, 0
    for passed, text in enumerate(itertools.islice(rows, count + (count in wanted)), 1):
        if passed - 1 in wanted:
            found[passed - 1] = text
    require(passed >= count, too_few(passed))
    return found, itertools.chain([found[count]] if count in found else [], texts)


def _alike(*rows: bytes) -> bool:
    one, other = (row.decode(errors="replace")[:_COMPARED_CHARACTERS] for row in rows)
    return difflib.SequenceMatcher(None, one, other, autojunk=False).ratio() >= _ALIKE
