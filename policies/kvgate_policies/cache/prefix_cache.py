"""Where one engine has each prefix: on the GPU, in host memory or nowhere. And who holds or leases it.

It mirrors the engine's eviction. What no request holds leaves the GPU least recently used first, and then
the host tier in the same order. A wrong guess at a place costs time, never memory or an answer.

Invariants:
- A block is counted once, however many hold or lease it.
- A run is in the eviction order of its place exactly when no request holds it.
- A run is evicted before the run that it follows.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import chain
from typing import NamedTuple

from msgspec import Struct, field

from kvgate_policies.cache.tree import PrefixTree, Run


class _Place(IntEnum):
    NOWHERE = auto()
    SENT = auto()
    """On its way to the GPU, but not yet seen to have been computed."""
    GPU = auto()
    HOST = auto()


_NOWHERE, _SENT, _GPU, _HOST = _Place


class Hit(NamedTuple):
    """How much of a prompt's start is cached. The host's part follows the GPU's."""

    gpu: int = 0
    host: int = 0


@dataclass(eq=False)
class Holder:
    prompts: list[Sequence[int]]
    """The hashes of the blocks that others can share, for each prompt that has any."""
    blocks_per_hash: int = 1
    shared_hashes: int = 0
    """How many of them others hold too."""


class _State(Struct):
    blocks_per_hash: int
    """Or all the blocks, in a run with no hashes."""
    place: _Place = _NOWHERE
    holders: set[Holder] = field(default_factory=set)
    leases: int = 0

    def __copy__(self) -> "_State":
        return _State(self.blocks_per_hash, self.place, set(self.holders), self.leases)


def _blocks(run: Run[_State]) -> int:
    return (len(run.hashes) or 1) * run.state.blocks_per_hash


class PrefixCache:
    def __init__(self) -> None:
        self.version = object()
        """Replaced whenever a look-up may give another result."""
        self.held_blocks = self.shared_blocks = self.leased_blocks = self.held_unleased_blocks = 0
        self.leased_host_blocks = self.leased_absent_blocks = 0
        self.idle_blocks = {_GPU: 0, _HOST: 0}
        self._tree: PrefixTree[_State] = PrefixTree()
        self._idle: dict[_Place, OrderedDict[Run[_State], None]] = {_GPU: OrderedDict(), _HOST: OrderedDict()}

    # Questions, answered in hashes

    def lookup(self, hashes: Sequence[int]) -> Hit:
        gpu = host = 0
        for run, length in self._tree.path(hashes):
            if run.state.place is _HOST:
                host += length
            elif run.state.place is not _NOWHERE:
                gpu += length
        return Hit(gpu, host)

    def held(self, hashes: Sequence[int]) -> int:
        return sum([length for run, length in self._tree.path(hashes) if run.state.holders])

    def leases_along(self, hashes: Sequence[int]) -> list[tuple[int, int]]:
        """The stretches that a prompt begins with: the length of each, and how many lease it."""
        return [(length, run.state.leases) for run, length in self._tree.path(hashes) if run.state.leases]

    def host_depth(self, hashes: Sequence[int]) -> int:
        """The blocks that a tier must hold beyond the GPU's, to have kept this prompt's."""
        wanted = {run for run, _ in self._tree.path(hashes)}
        depth = deepest = 0
        for run in reversed(self._idle[_HOST]):
            depth += _blocks(run)
            deepest = depth if run in wanted else deepest
        return deepest

    def blocks_before_a_lease(self, most: float) -> int:
        """How many the engine can evict before it comes to a leased one. It stops counting past `most`."""
        blocks = 0
        for run in chain(self._idle[_HOST], self._idle[_GPU]):
            if run.state.leases or blocks > most:
                break
            blocks += _blocks(run)
        return blocks

    # Changes

    def hold(self, holder: Holder) -> None:
        for hashes in holder.prompts:
            for run in self._claim(hashes, holder.blocks_per_hash):
                if holder in (holders := run.state.holders):  # an earlier prompt of its list begins alike
                    continue
                if len(holders) == 1:
                    next(iter(holders)).shared_hashes += len(run.hashes)
                holder.shared_hashes += len(run.hashes) * bool(holders)
                self._count(run, -1)
                if order := self._idle.get(run.state.place):
                    order.pop(run, None)
                holders.add(holder)
                self._count(run, 1)

    def send(self, prompts: Iterable[Sequence[int]]) -> None:
        """Their holder has been sent, so the engine will compute these blocks or copy them to the GPU."""
        self.version = object()
        self._move_held(prompts, {_NOWHERE: _SENT, _HOST: _GPU})

    def confirm(self, prompts: Iterable[Sequence[int]]) -> None:
        """The engine has computed them, so they will outlast their holder."""
        self._move_held(prompts, {_SENT: _GPU})

    def release(self, holder: Holder, unhashed_blocks: int = 0) -> None:
        """Its `unhashed_blocks`, such as its answer's, take room in the cache all the same."""
        freed: list[Run[_State]] = []
        for hashes in holder.prompts:
            first = len(freed)
            for run, _ in self._tree.path(hashes):
                if holder not in (holders := run.state.holders):
                    continue
                self._count(run, -1)
                holders.remove(holder)
                if len(holders) == 1:
                    next(iter(holders)).shared_hashes -= len(run.hashes)
                if not holders and run.state.place is _SENT:
                    run.state.place, self.version = _NOWHERE, object()
                self._count(run, 1)
                if len(freed) > first and freed[-1].state == run.state:
                    self._tree.join(freed[-1], run)  # or an agent's history would gain a run with every turn
                elif not holders:
                    freed.append(run)
        holder.shared_hashes = 0
        if unhashed_blocks:
            self._count(unhashed := Run([], _State(unhashed_blocks, _GPU)), 1)
            freed.append(unhashed)
        for run in reversed(freed):
            self._put_last(run)

    def lease(self, holder: Holder) -> None:
        """Count its blocks as kept, whether or not the engine has them yet."""
        for run in reversed(self._claim(holder.prompts[0], holder.blocks_per_hash)):
            self._set_leases(run, run.state.leases + 1)
            if not run.state.holders and (order := self._idle.get(run.state.place)) is not None:
                order[run] = None  # it is about to be used
                order.move_to_end(run)

    def end_lease(self, holder: Holder) -> None:
        for run, _ in self._tree.path(holder.prompts[0]):
            self._set_leases(run, run.state.leases - 1)
            self._forget_if_unused(run)

    def evict(self, gpu_blocks: float, host_blocks: float = 0) -> None:
        """Down to so many idle blocks on the GPU, and so many more that only the host has."""
        for place, room, below in (_GPU, gpu_blocks, _HOST), (_HOST, host_blocks, _NOWHERE):
            order = self._idle[place]
            while order and (excess := self.idle_blocks[place] - room) > 0:
                run, _ = order.popitem(last=False)
                if (kept := self._cut_end(run, math.ceil(excess))) is not None:
                    order[kept] = None
                    order.move_to_end(kept, last=False)
                self._count(run, -1)
                run.state.place, self.version = below, object()
                self._count(run, 1)
                self._put_last(run)

    def check_invariants(self) -> None:
        idle = {run: place for place, order in self._idle.items() for run in order}
        recount = PrefixCache()
        for run in {*self._tree, *idle}:
            recount._count(run, 1)
            state = run.state
            assert state.holders or state.leases or run in idle
            assert idle.get(run) is (state.place if state.place in self._idle and not state.holders else None)
        assert all(vars(self)[name] == vars(recount)[name] for name in vars(self) if name.endswith("_blocks"))
        for holder in {each for run in self._tree for each in run.state.holders}:
            runs = [run for run in self._tree if holder in run.state.holders]
            assert sorted(chain(*(run.hashes for run in runs))) == sorted(set(chain(*holder.prompts)))
            assert holder.shared_hashes == sum(len(run.hashes) for run in runs if len(run.state.holders) > 1)

    def _claim(self, hashes: Sequence[int], blocks_per_hash: int) -> list[Run[_State]]:
        """Runs that cover exactly these hashes."""
        runs, depth = [], 0
        for run, length in self._tree.path(hashes):
            runs.append(self._tree.head(run, length))
            depth += length
        if depth < len(hashes):
            runs.append(self._tree.add(hashes[depth:], _State(blocks_per_hash)))
        return runs

    def _move_held(self, prompts: Iterable[Sequence[int]], moves: dict[_Place, _Place]) -> None:
        for hashes in prompts:
            for run, length in self._tree.path(hashes):
                if place := moves.get(run.state.place):
                    head = self._tree.head(run, length)
                    if head.state.place is _HOST and head.state.leases:
                        self.leased_host_blocks -= _blocks(head)
                    head.state.place = place

    def _set_leases(self, run: Run[_State], leases: int) -> None:
        if leases and run.state.leases:  # the totals count it once either way
            run.state.leases = leases
            return
        self._count(run, -1)
        run.state.leases = leases
        self._count(run, 1)

    def _cut_end(self, run: Run[_State], blocks: int) -> Run[_State] | None:
        """Leave it with its last so many blocks, and return the rest."""
        state = run.state
        if run.hashes:
            kept = len(run.hashes) - math.ceil(blocks / state.blocks_per_hash)
            return self._tree.head(run, kept) if kept > 0 else None
        kept, state.blocks_per_hash = state.blocks_per_hash - blocks, min(blocks, state.blocks_per_hash)
        return Run([], _State(kept, state.place)) if kept > 0 else None

    def _put_last(self, run: Run[_State]) -> None:
        if (order := self._idle.get(run.state.place)) is None:
            self._forget_if_unused(run)
        elif not run.hashes and order and not (last := next(reversed(order))).hashes:
            last.state.blocks_per_hash += run.state.blocks_per_hash  # or tiny requests would add up for ever
        else:
            order[run] = None

    def _forget_if_unused(self, run: Run[_State]) -> None:
        if run.hashes and run.state.place is _NOWHERE and not (run.state.holders or run.state.leases):
            self._tree.remove(run)

    def _count(self, run: Run[_State], sign: int) -> None:
        """Take it out of the totals before its state changes, and put it back afterwards."""
        state, blocks = run.state, sign * _blocks(run)
        if state.leases:
            self.leased_blocks += blocks
            self.leased_host_blocks += blocks * (state.place is _HOST)
        if state.holders:
            self.held_blocks += blocks
            self.shared_blocks += blocks * (len(state.holders) > 1)
            self.held_unleased_blocks += blocks * (not state.leases)
        elif state.place in self.idle_blocks:
            self.idle_blocks[state.place] += blocks
        elif state.leases:
            self.leased_absent_blocks += blocks
