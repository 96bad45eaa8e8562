"""vLLM, from 0.35 back to the metric names of V0."""

import math
from collections.abc import Mapping
from dataclasses import replace

from msgspec import Struct

from kvgate.backends.adapter import (
    CANNOT_COUNT,
    DRY_RUN_MARK,
    OUT_OF_RANGE_TOP_P,
    Adapter,
    Card,
    DryRun,
    Load,
    ServerInfo,
    context_on,
    is_older,
    model_path_on,
    names_on,
    positive,
)
from kvgate.backends.control import BackendError, ControlReply
from kvgate.backends.exposition import Exposition
from kvgate.backends.settings import EngineKind
from kvgate.backends.vllm_tiers import host_hits, host_tokens, rank_of
from kvgate_policies.admission.scratch import ScratchLimits, is_current_vllm, vllm_logits
from kvgate_policies.endpoint.info import CacheConfig, EndpointMetrics, Means
from kvgate_policies.request import Priority

_RUNNING = "vllm:num_requests_running"
_HISTOGRAMS_OF_MEANS = (
    "vllm:inter_token_latency_seconds",
    "vllm:request_prefill_time_seconds",
    "vllm:request_prefill_kv_computed_tokens",
    "vllm:request_prompt_tokens",
)
# The oldest releases that are known to do so.
_COUNTS_TOOLS = (0, 10)
_PINS_RANKS = (0, 13)
_USUAL_STATE_BLOCKS = 3
"""A first guess, for a release that does not say what recurrent layers take. The usage gauge corrects it."""
_NOMINAL_POOL_CONTEXTS = 1 << 16
"""The pool of a model with no KV cache, in full-length inputs. That is more than a queue ever holds."""


class _Version(Struct):
    version: str


class _Limit(Struct):
    max_model_len: int


class VllmAdapter(Adapter):
    kind = EngineKind.VLLM

    async def discover(self) -> ServerInfo:
        reply = await self.control.get("/metrics")
        page = Exposition(reply.body if reply.status == 200 else b"")
        cards = await self._cards_if_allowed(page)
        models = names_on(cards) or _labelled_models(page)
        configs = page.samples("vllm:cache_config_info")
        config = configs[0].labels if configs else {}
        ranks = sorted({rank_of(sample) for sample in configs + page.samples(_RUNNING)}) or [0]
        context_tokens = context_on(cards) or self.engine.context_tokens or await self._ask_context()
        if reply.status != 200:
            why_no_pool = f"/metrics answered {reply.status}"
        elif not config:
            why_no_pool = "/metrics has no vllm:cache_config_info, as when --disable-log-stats is on"
        else:
            why_no_pool = "vllm:cache_config_info has no num_gpu_blocks or block_size"
        # An encoder's attention keeps nothing between steps, so each engine has only its null block.
        has_kv_cache = positive(config.get("num_gpu_blocks")) != len(ranks)
        if has_kv_cache:
            pool = self._pool(config, len(ranks), models, context_tokens, why_no_pool)
        else:
            pool = self._nominal_pool(models, context_tokens)
        version = await self._version()
        if len(ranks) > 1 and is_older(version, _PINS_RANKS):
            pool = replace(pool, prefix_caching=False)  # the next request may land on any engine's cache
        tiers = host_tokens(page)
        return ServerInfo(
            self.kind,
            {rank: replace(pool, host_tokens=tiers.get(rank)) for rank in ranks},
            cards,
            version,
            model_path=model_path_on(cards) or min(models),
            scratch=ScratchLimits(logits=vllm_logits(version)),
            cache_config=config,
            has_kv_cache=has_kv_cache,
            probes_by_responses=is_current_vllm(version),
            open_ended=frozenset() if is_current_vllm(version) else frozenset({"null"}),
        )

    async def read_load(self) -> Load:
        page = Exposition((await self.control.get("/metrics")).checked())
        usage = _by_rank(page, "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")
        running = _counts(page, _RUNNING)
        waiting = _counts(page, "vllm:num_requests_waiting")
        deferred = {
            rank_of(sample): int(sample.value)
            for sample in page.samples("vllm:num_requests_waiting_by_reason")
            if sample.labels.get("reason") == "deferred"
        }
        preemptions = _counts(page, "vllm:num_preemptions_total")
        generated = _counts(page, "vllm:generation_tokens_total")
        prompt = _counts(page, "vllm:prompt_tokens_total")
        hits = _counts(page, "vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total")
        tier_hits = host_hits(page)
        load_s = _by_rank(page, "vllm:kv_offload_load_time_total")
        means = _means(page)
        readings = {
            rank: EndpointMetrics(
                share,
                running[rank],
                max(waiting.get(rank, 0) - deferred.get(rank, 0), 0),
                preemptions.get(rank),
                generated.get(rank),
                prompt.get(rank),
                hits.get(rank),
                deferred=deferred.get(rank, 0),
                host_hit_tokens=None if tier_hits is None else tier_hits.get(rank, 0),
                host_load_s=load_s.get(rank),
                means=means.get(rank),
            )
            for rank, share in usage.items()
            if share <= 1 and rank in running
        }
        if not readings:
            raise BackendError("/metrics has no usable vllm:kv_cache_usage_perc and num_requests_running")
        started = page.samples("process_start_time_seconds")
        return Load(readings, started[0].value if started else None, host_tokens=host_tokens(page))

    def headers(self, info: ServerInfo, rank: int, priority: Priority) -> dict[str, str]:
        # Older versions answer 400 to a priority unless they schedule by it, which they do not reveal.
        headers = {"X-Vllm-Priority": str(priority.value)} if is_current_vllm(info.version) else {}
        if rank not in info.pools:
            headers["X-data-parallel-rank"] = str(rank)
        elif len(info.pools) > 1:
            # Metrics carry the rank over all nodes, and the header is an index into this server's engines.
            headers["X-data-parallel-rank"] = str(sorted(info.pools).index(rank))
        return headers

    def dry_run(self, info: ServerInfo) -> DryRun:
        # The rank is the very last thing that it checks, but older releases ignore it on some routes.
        return DryRun(rank=DRY_RUN_MARK) if is_current_vllm(info.version) else OUT_OF_RANGE_TOP_P

    async def tokenize(self, info: ServerInfo, body: bytes, authorization: str | None) -> ControlReply:
        if is_older(info.version, _COUNTS_TOOLS) and b'"tools":' in body:
            return CANNOT_COUNT  # it would leave them out without a word
        return await super().tokenize(info, body, authorization)

    def _nominal_pool(self, models: frozenset[str], context: int | None) -> CacheConfig:
        return self.pool(
            models=models,
            tokens=_NOMINAL_POOL_CONTEXTS * (context or 512),
            block_tokens=None,
            context_tokens=context,
            why_no_pool="it is smaller than a block",
            prefix_caching=False,
        )

    def _pool(
        self, config: Mapping[str, str], ranks: int, models: frozenset[str], context: int | None, why: str
    ) -> CacheConfig:
        # Every engine's line repeats the sum over all of them.
        blocks = (positive(config.get("num_gpu_blocks")) or 0) // ranks
        block_tokens = positive(config.get("effective_attention_block_size"))
        block_tokens = block_tokens or positive(config.get("block_size")) or 0
        null_blocks = 1 if "engine" in config else 0  # V0 has neither the label nor the null block
        typed_in = self.engine.pool_tokens or self.engine.block_tokens
        return self.pool(
            models=models,
            tokens=(blocks - null_blocks) * block_tokens,
            block_tokens=block_tokens,
            context_tokens=context,
            why_no_pool=why,
            prefix_caching=config.get("enable_prefix_caching") == "True",
            full_context_blocks=None if typed_in else _nonlinear_cost(config, ranks, block_tokens, context),
        )

    async def _cards_if_allowed(self, page: Exposition) -> list[Card]:
        """`--api-key` leaves /metrics open, and that names the main model."""
        try:
            return await self.model_cards()
        except BackendError as error:
            if error.is_key_refusal and _labelled_models(page):
                return []
            raise

    async def _ask_context(self) -> int | None:
        """`/tokenize` needs no key either, and states the limit in each reply."""
        reply = await self.control.post("/tokenize", {"prompt": "."})
        return positive(reply.decoded(_Limit).max_model_len) if reply.status == 200 else None

    async def _version(self) -> str | None:
        reply = await self.control.get("/version")
        try:
            return reply.decoded(_Version).version[:64]
        except BackendError:
            return None


def _nonlinear_cost(
    config: Mapping[str, str], ranks: int, block_tokens: int, context: int | None
) -> int | None:
    """The blocks of one full-context sequence over all cache groups, unless that is just its length."""
    if not (context and block_tokens):
        return None
    linear, needed = math.ceil(context / block_tokens), _full_context_blocks(config, ranks)
    if positive(config.get("mamba_block_size")):
        # Its state is a few blocks: little beside a full context, and most of what a short chat takes.
        return needed or linear + _USUAL_STATE_BLOCKS
    # The concurrency is the first engine's, and its peers' pools may differ from it by a little.
    slack = max(1, 0.02 * linear) if ranks > 1 else 1
    return needed if needed and abs(needed - linear) > slack else None


def _full_context_blocks(config: Mapping[str, str], ranks: int) -> int | None:
    try:
        concurrency = float(config.get("kv_cache_max_concurrency", "None"))
    except ValueError:
        return None
    blocks = (positive(config.get("num_gpu_blocks")) or 0) // ranks
    return round(blocks / concurrency) if 1e-9 < concurrency < math.inf else None


def _labelled_models(page: Exposition) -> frozenset[str]:
    return frozenset(name for sample in page.samples(_RUNNING) if (name := sample.labels.get("model_name")))


def _means(page: Exposition) -> dict[int, Means]:
    histograms = []
    for name in _HISTOGRAMS_OF_MEANS:
        sums, counts = _by_rank(page, f"{name}_sum"), _by_rank(page, f"{name}_count")
        histograms.append({rank: total / counts[rank] for rank, total in sums.items() if counts.get(rank)})
    by_rank = {rank: Means(*(each.get(rank, 0.0) for each in histograms)) for rank in histograms[0]}
    return {rank: means for rank, means in by_rank.items() if all(means)}


def _by_rank(page: Exposition, *spellings: str) -> dict[int, float]:
    return {rank_of(sample): sample.value for sample in page.samples(*spellings)}


def _counts(page: Exposition, *spellings: str) -> dict[int, int]:
    return {rank: int(value) for rank, value in _by_rank(page, *spellings).items()}
