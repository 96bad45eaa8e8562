"""What an engine reveals about its KV pool: fixed facts, and readings that change."""

from dataclasses import dataclass, field
from typing import NamedTuple


class EndpointId(NamedTuple):
    backend: str
    engine: int = 0
    """The data-parallel rank."""


@dataclass(frozen=True, slots=True)
class CacheConfig:
    models: frozenset[str]
    """Every name that it serves, adapters included."""
    blocks: int
    """Blocks that requests can use, so without vLLM's null block."""
    block_tokens: int
    max_model_len: int
    prefix_caching: bool = True
    full_context_blocks: int | None = None
    """What one full-context sequence takes, if the cache is not linear (sliding window, Mamba)."""
    max_num_seqs: int | None = None
    """Inferred from traffic when None."""
    max_num_batched_tokens: int | None = None
    """The engine's token budget for one step, if known."""
    host_tokens: int | None = None
    """The size of its cache tier in host memory, if it states one. That holds a copy of the pool too."""

    @property
    def tokens(self) -> int:
        return self.blocks * self.block_tokens

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)


class Means(NamedTuple):
    """Over all the requests that an engine has served, whoever sent them."""

    token_gap_s: float
    prefill_s: float
    """From a request's first step to its first token."""
    computed_tokens: float
    prompt_tokens: float


@dataclass(frozen=True, slots=True)
class EndpointMetrics:
    """One scrape of one engine. Counters run from its start; None is one that it does not export."""

    usage: float
    """The share of the pool that live requests hold, from 0 to 1."""
    running: int
    waiting: int
    """For room in the pool, a sequence slot or a step."""
    preemptions: int | None = None
    generated_tokens: int | None = None
    prompt_tokens: int | None = None
    cache_hit_tokens: int | None = None
    """On the GPU."""
    deferred: int = 0
    """Those that wait for a KV load or a LoRA slot, which is no sign of a full engine."""
    host_hit_tokens: int | None = None
    """In any tier below the GPU. None also if there is no sign of a tier."""
    host_load_s: float | None = None
    """The time spent on copying those to the GPU."""
    means: Means | None = field(default=None, compare=False)
