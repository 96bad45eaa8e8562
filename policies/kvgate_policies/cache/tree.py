"""A radix tree of block hashes, so that a prompt costs a few steps however long it is.

A hash covers every block before it. So a run of blocks is known by its first hash alone, and needs no
link to its parent; and two prompts agree up to a point and never after it, which bisection finds.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Generic, TypeVar

from msgspec import Struct

State = TypeVar("State")


class Run(Struct, Generic[State], eq=False):
    """Consecutive blocks that are all in one state."""

    hashes: list[int]
    state: State


class PrefixTree(Generic[State]):
    def __init__(self) -> None:
        self._runs: dict[int, Run[State]] = {}

    def __iter__(self) -> Iterator[Run[State]]:
        return iter(self._runs.values())

    def path(self, hashes: Sequence[int]) -> list[tuple[Run[State], int]]:
        """The runs that a prompt begins with, each with how many of its leading hashes are the prompt's."""
        path, depth, end = [], 0, len(hashes)
        while depth < end and (run := self._runs.get(hashes[depth])):
            length = common_length(run.hashes, hashes, depth)
            path.append((run, length))
            depth += length
        return path

    def add(self, hashes: Sequence[int], state: State) -> Run[State]:
        run = self._runs[hashes[0]] = Run(list(hashes), state)
        return run

    def remove(self, run: Run[State]) -> None:
        del self._runs[run.hashes[0]]

    def head(self, run: Run[State], length: int) -> Run[State]:
        """Its first hashes as a run of their own. If there are more, `run` is left with those."""
        if length == len(run.hashes):
            return run
        head = self.add(run.hashes[:length], copy(run.state))
        del run.hashes[:length]
        self._runs[run.hashes[0]] = run
        return head

    def join(self, run: Run[State], following: Run[State]) -> None:
        self.remove(following)
        run.hashes += following.hashes


def common_length(run: Sequence[int], hashes: Sequence[int], depth: int = 0) -> int:
    most = min(len(run), len(hashes) - depth)
    if run[most - 1] == hashes[depth + most - 1]:
        return most
    return bisect_left(range(most), True, key=lambda index: run[index] != hashes[depth + index])
