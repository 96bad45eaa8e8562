"""How results are handed back and printed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    what: str
    measured: float
    most: float
    unit: str

    def row(self) -> list[str]:
        verdict = "met" if self.measured <= self.most else "MISSED"
        return [self.what, f"{self.measured:.3g} {self.unit}", f"{self.most:g} {self.unit}", verdict]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """As Markdown, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
