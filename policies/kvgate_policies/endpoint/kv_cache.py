"""Which requests hold how many KV blocks in one pool.

Invariant: the running totals equal the sums over the allocations, so an empty pool reads zero.
"""

from kvgate_policies.cache.prefix_cache import PrefixCache
from kvgate_policies.endpoint.allocation import Allocation
from kvgate_policies.request import Request


class KVCacheManager:
    def __init__(self, prefixes: PrefixCache) -> None:
        self.allocations: dict[Request, Allocation] = {}
        self.prefixes = prefixes
        self.sequences = 0
        self.expected_tokens = 0
        """Of the prompts, and of the outputs as they were estimated."""
        self._own_blocks_at_start = 0
        self._own_blocks_at_most = 0

    @property
    def prompt_blocks(self) -> int:
        return self.prefixes.held_blocks + self._own_blocks_at_start

    @property
    def worst_blocks(self) -> int:
        """If every request ran to its `max_tokens`."""
        return self.prefixes.held_blocks + self._own_blocks_at_most

    def hashes_held(self, newcomer: Allocation) -> int:
        held = 0
        for index, hashes in enumerate(newcomer.prompts):
            held += max(self.prefixes.held(hashes) - newcomer.repeated_hashes.get(index, 0), 0)
        return held

    def new_blocks(self, newcomer: Allocation, generated: float = 0) -> int:
        """What it would add to the pool."""
        return newcomer.blocks(generated) - self.hashes_held(newcomer) * newcomer.blocks_per_hash

    def allocate(self, request: Request, allocation: Allocation) -> None:
        self.allocations[request] = allocation
        self._count(request, allocation, 1)
        self.prefixes.hold(allocation)

    def free(self, request: Request, unhashed_blocks: int) -> None:
        """With the blocks of its own that it leaves in the engine's cache."""
        allocation = self.allocations.pop(request)
        self._count(request, allocation, -1)
        self.prefixes.release(allocation, unhashed_blocks)

    def _count(self, request: Request, allocation: Allocation, sign: int) -> None:
        self.expected_tokens += sign * int(request.estimate.tokens)
        self.sequences += sign * allocation.sequences
        self._own_blocks_at_start += sign * allocation.own_blocks_at_start
        self._own_blocks_at_most += sign * allocation.own_blocks_at_most

    def check_invariants(self) -> None:
        self.prefixes.check_invariants()
        allocations = self.allocations.values()
        held = {each: one.blocks_per_hash for one in allocations for hashes in one.prompts for each in hashes}
        assert self.prefixes.held_blocks == sum(held.values())
        assert self.expected_tokens == sum(int(request.estimate.tokens) for request in self.allocations)
        assert self.sequences == sum(each.sequences for each in allocations)
        assert self._own_blocks_at_start == sum(each.own_blocks(0) for each in allocations)
        assert self._own_blocks_at_most == sum(each.own_blocks(each.max_tokens) for each in allocations)
