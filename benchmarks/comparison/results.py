"""One line of the comparison: its figures, whether they meet the target, and how it is printed and saved."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

TREADLE = "Treadle"
LOWER_IS_BETTER = {"s", "MB", "perplexity"}
HEADER = "| Work | Instructions | Unit | Treadle | Against | Ratio | Target | Result | Notes |\n" + "|---" * 9 + "|"


@dataclass
class Result:
    work: str
    unit: str
    figures: dict[str, float]  # by program: Treadle's and its peers'
    target: float | None = None  # the least ratio to the best peer
    failures: dict[str, str] = field(default_factory=dict)  # by program: why it has no figure
    notes: list[str] = field(default_factory=list)
    limit: str = ""  # "read" or "multiply", where reaching `target_share` of that limit also meets the target
    share: float = 0
    target_share: float | None = None
    broken_condition: str = ""  # misses the target at any ratio, such as "fewer fields right"
    isa: str = ""

    @property
    def peers(self) -> dict[str, float]:
        """The peers' figures, the best first."""
        names = sorted(self.figures, key=self.figures.__getitem__, reverse=self.unit not in LOWER_IS_BETTER)
        return {name: self.figures[name] for name in names if name != TREADLE}

    @property
    def ratio(self) -> float | None:
        """To the best peer. Above 1 is in Treadle's favour."""
        if TREADLE not in self.figures or not self.peers:
            return None
        ours, best = self.figures[TREADLE], next(iter(self.peers.values()))
        above, below = (best, ours) if self.unit in LOWER_IS_BETTER else (ours, best)
        return above / below if below else None

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        # A share over 1 shows only that the limit was measured too low.
        near_limit = self.target_share is not None and self.target_share <= self.share <= 1
        if self.ratio is None and not near_limit:
            return "not measured"
        return "met" if (near_limit or self.ratio >= self.target) and not self.broken_condition else "MISSED"

    def line(self) -> str:
        """A row of a Markdown table under HEADER."""
        target = "" if self.target is None else f"{self.target:g}×"
        if self.target_share is not None:
            target += f", or {self.target_share:.0%} of the {self.limit} limit"
        notes = [
            self.broken_condition,
            f"{self.share:.0%} of the {self.limit} limit" if self.share else "",
            *self.notes,
            *(f"{name} did not run: {reason}" for name, reason in self.failures.items()),
        ]
        cells = (
            self.work,
            self.isa,
            self.unit,
            number(self.figures[TREADLE]) if TREADLE in self.figures else "",
            ", ".join(f"{name} {number(figure)}" for name, figure in self.peers.items()),
            "" if self.ratio is None else f"{self.ratio:.2f}×",
            target,
            self.verdict,
            "; ".join(filter(None, notes)),
        )
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.4g}" if figure >= 10 else f"{figure:.3g}"


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps(asdict(result)), file=file)


def load(path: Path) -> list[Result]:
    """The saved results. Where a line was measured again, the later result takes its place."""
    saved = (Result(**json.loads(line)) for line in path.read_text().splitlines() if line.strip())
    return list({(result.work, result.isa): result for result in saved}.values())
