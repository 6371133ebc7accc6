"""Converts the runs and the distilled data of earlier releases into today's form.

Importing this module imports no JAX.
"""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from specdec_jax.drafters.card import Card, holds_drafter
from specdec_jax.errors import warn
from specdec_jax.files.examples import Example
from specdec_jax.files.paths import Path
from specdec_jax.files.stored import read_record

_LAST_OLD_RUN_VERSION = 3
_VERSION_2_LIMIT = 1024  # That version cut sources here if the model had no position table.
# Distilled data before version 4 has none of these settings, and was made with their defaults.
DEFAULT_RULES: dict[str, Any] = {
    "task": None,
    "min_new_tokens": None,
    "no_repeat_ngram_size": None,
    "repetition_penalty": None,
    "early_stopping": None,
    "bad_words": (),
}


def upgraded_run(values: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns the contents of a `run.json` as today's version would hold them."""
    upgraded = dict(values)
    if version == 2:
        upgraded["truncate"] = True  # That version cut long sources without being asked.
        if values["kind"] == "attached":
            upgraded.setdefault("tree_depth", 0)
    if version <= 3:
        upgraded.pop("trains", None)
    return upgraded


def recorded_source_limit(manifest: dict[str, Any], max_positions: int | None) -> int | None:
    """Returns where distilled data cuts its sources. Version 2 always cut, and did not say so."""
    return manifest.get("max_source_tokens", max_positions or _VERSION_2_LIMIT)


def stripped(examples: Iterable[Example]) -> Iterator[Example]:
    """Yields the examples as earlier releases read them, with no white space at a source's ends.

    No record says that it was made so. It was if its digest is that of these examples.
    """
    return (dataclasses.replace(each, source=str(each.source).strip()) for each in examples)


def _old_run(path: Path) -> dict[str, Any]:
    """Returns a `run.json` as it is stored if it is of an earlier version, or else nothing."""
    if not path.exists() or json.loads(path.read_bytes())["format_version"] > _LAST_OLD_RUN_VERSION:
        return {}
    return read_record(path, _LAST_OLD_RUN_VERSION)[0]


def upgrade_tree_run(run_record: Path) -> None:
    """Prepares a run that began with `--trains tree` to go on as an ordinary run.

    Its drafter was measured with a tree, and chains cannot match that figure. The figure is
    cleared, so that the drafter is measured again before any candidate is compared with it.
    """
    folder = run_record.parent
    if _old_run(run_record).get("trains") != "tree":
        return
    warn(
        f"the run in {folder} began with `--trains tree`; from now on it trains the whole drafter",
        stacklevel=2,
    )
    if holds_drafter(folder):
        dataclasses.replace(Card.read(folder), tokens_per_step=None).write(folder)


def checkpoint_sources(wanted: Collection[str], stored: Collection[str]) -> dict[str, str | None]:
    """Returns the stored name of each wanted array, or None for an array that starts at zero.

    A run that began with `--trains tree` stored its other weights as frozen, and had no optimiser
    moments and no average for them.
    """
    sources: dict[str, str | None] = {name: name for name in wanted}
    for name in wanted:
        group, _, weight = name.partition(".")
        if name not in stored and group in ("trained", "average") and f"frozen.{weight}" in stored:
            sources[name] = f"frozen.{weight}"
    if any(name != source for name, source in sources.items()):
        for name in wanted:
            if name.startswith("moments.") and name not in stored:
                sources[name] = None
    return sources


def is_old_run_on(run_record: Path, distilled: Path) -> bool:
    """Returns whether this is an earlier release's verifier run on this distilled data.

    Those releases took their digest over the text without its unknown tokens.
    """
    from specdec_jax.training.verifier.pairs import distilled_ids, distilled_tokenizer

    recorded_digest = _old_run(run_record).get("input")
    if recorded_digest is None:
        return False
    (tokenizer, prefix), digest = distilled_tokenizer(distilled), hashlib.sha256()
    for source_ids, output_ids in distilled_ids(distilled):
        source = tokenizer.decode_known(source_ids).removeprefix(prefix).strip()
        output = tokenizer.decode_known(output_ids).strip()
        if source and output:
            digest.update(json.dumps([source, output]).encode())
    return digest.hexdigest()[:16] == recorded_digest
