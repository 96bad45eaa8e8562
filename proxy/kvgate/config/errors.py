"""The one error that a bad setting raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class ConfigError(Exception):
    """Says where the fault is, which key it concerns, and what would be right."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}")


def nearest(word: str, valid: Iterable[str], likeness: float = 0.0) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in valid}
    matches = get_close_matches(word[:200].casefold(), by_folded, n=1, cutoff=likeness)
    return by_folded[matches[0]] if matches else None
