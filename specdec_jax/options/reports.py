"""The options of a command that can save its measurements."""

import dataclasses

from specdec_jax.files.paths import Path
from specdec_jax.options.checks import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    json: Path | None = None
    """Save every measurement to this file."""
    overwrite: bool = False
    """Replace a report or plots that a run with other settings made."""
