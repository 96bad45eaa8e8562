"""One engine's cache in all its tiers: what a prompt would find there, and whether it then did."""

from kvgate_policies.cache.audit import Expected, HitAudit, Use
from kvgate_policies.cache.host_tier import HostTier
from kvgate_policies.cache.leases import Leases
from kvgate_policies.cache.prefix_cache import Hit, Holder, PrefixCache
from kvgate_policies.cache.takeover import Takeover
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.endpoint.allocation import Allocation, Uncached
from kvgate_policies.endpoint.info import CacheConfig, EndpointId
from kvgate_policies.predictors.latency import Work
from kvgate_policies.request import Request

_MISS = Hit()


class EngineCache:
    def __init__(self, id: EndpointId, config: CacheConfig) -> None:
        self.prefixes = PrefixCache()
        self.leases = Leases(id, self.prefixes)
        self.host = HostTier(config)
        self.audit = HitAudit(self.host)
        self.takeover = Takeover()
        self._config = config

    @property
    def blocks(self) -> float:
        """In its largest tier."""
        return max(self._config.blocks, self.host.blocks)

    def hit(self, cost: Cost, prompt: Prompt, chunked_tokens: int = 0) -> Hit:
        """In tokens."""
        if not (self._config.prefix_caching and cost.reads_cache):
            return _MISS
        gpu, host = self.prefixes.lookup(prompt.block_hashes) if prompt.block_hashes else _MISS
        if not (gpu or host or chunked_tokens):
            return _MISS
        hash_tokens = cost.hash_block_tokens
        most = (prompt.tokens - 1) // hash_tokens
        gpu_tokens = max(min(gpu, most) * hash_tokens, chunked_tokens - 1, 0)
        return Hit(gpu_tokens, max(min(gpu + host, most) * hash_tokens - gpu_tokens, 0))

    def uncached(self, allocation: Allocation) -> Uncached:
        if allocation.uncached is None or allocation.uncached.version is not self.prefixes.version:
            cost, tokens, pairs, host_tokens = allocation.cost, 0.0, 0.0, 0
            for prompt in cost.prompts:
                gpu, host = self.hit(cost, prompt, allocation.chunked_tokens)
                work = Work.between(gpu + host, prompt.tokens)
                tokens, pairs, host_tokens = tokens + work.tokens, pairs + work.pairs, host_tokens + host
            n = 1 if allocation.uses_cache else cost.n
            allocation.uncached = Uncached(Work(tokens * n, pairs * n), host_tokens, self.prefixes.version)
        return allocation.uncached

    def admit(self, request: Request, allocation: Allocation) -> None:
        """Note what it should find, before it takes hold of that and its lease moves on."""
        uncached, cost, tokens = self.uncached(allocation), request.cost, allocation.prompt_tokens
        request.host_tokens = uncached.host_tokens
        request.cached_tokens = hit_tokens = max(tokens - int(uncached.work.tokens), 0)
        kept_tokens = self.leases.kept_for(request.session, cost) if request.session else 0
        if not (hit_tokens or kept_tokens):
            return
        # A history that was leased in advance has been moved up in the gate's order, but not in the engine's.
        depth = 0
        if self.host.is_learned and not request.was_leased_early and 2 * request.host_tokens > hit_tokens:
            depth = self.prefixes.host_depth(cost.prompts[0].block_hashes)
        use: Use | None = "leases" if kept_tokens else None
        self.audit.expect(request, Expected(request.tenant.name, hit_tokens, use, kept_tokens, tokens, depth))

    def take_in(self, allocation: Allocation, tokens: int) -> None:
        """A probe has left so much of a prompt on the GPU."""
        hashes = allocation.prompts[0][: tokens // allocation.cost.hash_block_tokens]
        self.prefixes.hold(holder := Holder([hashes], allocation.blocks_per_hash))
        self.prefixes.send(holder.prompts)
        self.prefixes.confirm(holder.prompts)
        self.prefixes.release(holder)

    def evict(self, free_blocks: float) -> None:
        self.prefixes.evict(free_blocks, self.host.blocks_beyond_gpu)
