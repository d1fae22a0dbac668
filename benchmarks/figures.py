"""What a benchmark found, and the table of it."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    ours: float
    unit: str = "s"
    peer: str = ""
    theirs: float | None = None
    at_most: float | None = None  # the ratio where there is a peer, else our own value

    @property
    def is_missed(self) -> bool:
        judged = self.ours / self.theirs if self.theirs else self.ours
        return self.at_most is not None and judged > self.at_most

    def _amount(self, value: float) -> str:
        is_whole = self.unit in ("MB", "streams", "requests", "%")
        digits = 0 if is_whole or value >= 100 else 1 if value >= 10 else 2
        return f"{value:.{digits}f}{'' if self.unit == '%' else ' '}{self.unit}"

    def cells(self) -> list[str]:
        beside = ratio = target = ""
        if self.theirs:
            beside = f"{self.peer}: {self._amount(self.theirs)}"
            ratio = f"{self.ours / self.theirs:.2f}"
        if self.at_most is not None:
            limit = f"{self.at_most:.3g}" if self.theirs else self._amount(self.at_most)
            target = f"{limit}: {'**missed**' if self.is_missed else 'met'}"
        return [self.what, self._amount(self.ours), beside, ratio, target]


def table(figures: Iterable[Figure]) -> str:
    rows = [["Benchmark", "gpunode", "Beside", "Ratio", "At most"], *(f.cells() for f in figures)]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---|---:|---|---:|---|", *lines[1:]])
