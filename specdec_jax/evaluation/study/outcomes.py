"""What a study measures: a row for each method at each batch size."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Method:
    name: str  # greedy, beam, exact, relaxed, or own for the user's acceptance rule
    block_size: int | None = 0
    beta: int = 1
    tau: float = 0.0
    num_beams: int = 1
    tree_size: int | None = None

    def __str__(self) -> str:
        k = f"tree {self.tree_size}" if self.tree_size else f"k={self.block_size}"
        details = {
            "beam": self.num_beams,
            "exact": k,
            "own": k,
            "relaxed": f"{k} β={self.beta} τ={self.tau:g}",
        }
        return f"{self.name} {details.get(self.name, '')}".strip()


@dataclasses.dataclass(frozen=True)
class Outcome:
    method: Method
    batch_size: int
    scores: dict[str, float]
    tokens_per_step: float
    accepted_by_position: list[float]
    """The share of steps in which the first 1, 2, ... drafts were all accepted."""
    same_as_greedy: float
    seconds: float
    tokens_per_second: float
    latency: float
    """A source's mean seconds in a full batch."""
    over_greedy: float
    over_beam: float | None
    outputs: list[str] | None = None


@dataclasses.dataclass(frozen=True)
class Study:
    sources: int
    drafter: str
    machine: dict[str, str | int | None]
    signatures: dict[str, str]
    rows: list[Outcome]
