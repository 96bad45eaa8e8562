"""The KV blocks that one request takes in one pool."""

import math
from collections.abc import Sequence

from msgspec import Struct

from kvgate_policies.cache.prefix_cache import Holder
from kvgate_policies.cache.tree import PrefixTree
from kvgate_policies.cost import Cost
from kvgate_policies.endpoint.info import CacheConfig
from kvgate_policies.predictors.latency import Work


class Uncached(Struct):
    """What is left to compute, and to copy from host memory, as of one version of the prefix cache."""

    work: Work
    host_tokens: int
    version: object


class Allocation(Holder):
    """Its sequences are taken to grow together, each from the fullest last block among its prompts."""

    def __init__(self, cost: Cost, config: CacheConfig) -> None:
        self.cost, self.config = cost, config
        self.sequences = cost.sequences or 1
        self.uses_cache = config.prefix_caching and cost.reads_cache
        blocks_per_hash, misaligned = divmod(cost.hash_block_tokens, config.block_tokens)
        super().__init__([], blocks_per_hash)
        self.private_blocks = self.hash_count = 0
        self.tail_tokens = 1
        for prompt in cost.prompts:
            # vLLM recomputes a prompt's last token, so the block that holds it is never shared.
            whole, tail = divmod((prompt.tokens or 1) - 1, config.block_tokens)
            self.tail_tokens = max(self.tail_tokens, tail + 1)
            if not self.uses_cache:
                whole *= cost.n
            elif not misaligned and (hashes := prompt.block_hashes[: whole // self.blocks_per_hash]):
                self.prompts.append(hashes)
                self.hash_count += len(hashes)
                whole -= len(hashes) * self.blocks_per_hash
            self.private_blocks += whole
        self.repeated_hashes = _repeated(self.prompts) if len(self.prompts) > 1 else {}
        """How many of each one's hashes an earlier prompt of the list has too."""
        self.hash_count -= sum(self.repeated_hashes.values())

        sizes = [prompt.tokens for prompt in cost.prompts] or [0]
        self.prompt_tokens = sum(sizes)
        self.longest_prompt_tokens = max(sizes)
        self.context_tokens = self.prompt_tokens * cost.n
        room = max(config.max_model_len - min(sizes), 0) if cost.exact else config.max_model_len
        self.max_tokens = room if cost.max_tokens is None else min(cost.max_tokens, room)
        self.min_tokens = min(cost.min_tokens, self.max_tokens)
        self.own_blocks_at_start = self.own_blocks(0)
        self.own_blocks_at_most = self.own_blocks(self.max_tokens)

        self.uncached: Uncached | None = None
        self.reserved_from_step = math.inf
        """While it waits, the step by which room is being made for it."""
        self.chunked_tokens = 0
        self.chunk_sent_s = math.inf

    def own_blocks(self, generated: float) -> int:
        """Those that no other request can share."""
        growth = self.config.blocks_for(self.tail_tokens + int(generated)) if generated else 1
        return self.private_blocks + self.sequences * growth

    def blocks(self, generated: float = 0) -> int:
        """What it would take alone in the pool."""
        return self.hash_count * self.blocks_per_hash + self.own_blocks(generated)


def _repeated(prompts: list[Sequence[int]]) -> dict[int, int]:
    seen: PrefixTree[None] = PrefixTree()
    counts = {}
    for index, hashes in enumerate(prompts):
        counts[index] = count = sum(length for _, length in seen.path(hashes))
        if count < len(hashes):
            seen.add(hashes[count:], None)
    return counts
