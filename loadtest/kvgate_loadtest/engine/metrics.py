"""The series of vLLM 0.35's `/metrics` that describe load and the KV pool."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.engine.core import Engine
from kvgate_loadtest.engine.process import Process

_Reader = Callable[[Engine[Any]], float]

_GAUGES: dict[str, _Reader] = {
    "num_requests_running": lambda engine: engine.gauges.running,
    "num_requests_waiting": lambda engine: engine.gauges.waiting + engine.gauges.deferred,
    "kv_cache_usage_perc": lambda engine: engine.gauges.usage,
}
_COUNTERS: dict[str, _Reader] = {
    "prefix_cache_queries": lambda engine: engine.counters.cache_query_tokens,
    "prefix_cache_hits": lambda engine: engine.counters.cache_hit_tokens,
    "external_prefix_cache_queries": lambda engine: engine.counters.host_query_tokens,
    "external_prefix_cache_hits": lambda engine: engine.counters.host_hit_tokens,
    "num_preemptions": lambda engine: engine.counters.preemptions,
    "prompt_tokens": lambda engine: engine.counters.prompt_tokens,
    "prompt_tokens_cached": lambda engine: engine.counters.cached_prompt_tokens,
    "generation_tokens": lambda engine: engine.counters.generated_tokens,
}
_TOKEN_BYTES = 256
"""A card has no model, and any size will do that is the same in every series."""


class Metrics(Collector):
    def __init__(self, process: Process, model: str) -> None:
        self._process, self._model = process, model

    def text(self) -> str:
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        process = self._process
        yield GaugeMetricFamily("process_start_time_seconds", "Simulated.", process.started_at_s)
        for kind, readers in ("gauge", _GAUGES), ("counter", _COUNTERS):
            yield from (self._of_each_rank(kind, name, read) for name, read in readers.items())
        waiting = GaugeMetricFamily(
            "vllm:num_requests_waiting_by_reason", "Simulated.", labels=["engine", "model_name", "reason"]
        )
        for index, rank in enumerate(process.ranks):
            waiting.add_metric([str(index), self._model, "capacity"], rank.engine.gauges.waiting)
            waiting.add_metric([str(index), self._model, "deferred"], rank.engine.gauges.deferred)
        yield waiting
        rejections = CounterMetricFamily(
            "vllm:admission_rejections", "Simulated.", labels=["model_name", "reason"]
        )
        for reason, count in process.rejections.items():
            rejections.add_metric([self._model, reason], count)
        yield rejections
        config = _cache_config(process.card, len(process.ranks))
        info = GaugeMetricFamily("vllm:cache_config_info", "Simulated.", labels=[*config, "engine"])
        for index in range(len(process.ranks)):
            info.add_metric([*map(str, config.values()), str(index)], 1)
        yield info
        yield from self._histograms()
        if process.card.host_tier_tokens:
            yield from self._host_tier()

    def _histograms(self) -> Iterator[Metric]:
        """With their sums and counts, and no finer buckets."""
        families, speed = {}, self._process.speed
        for index, rank in enumerate(self._process.ranks):
            counters = rank.engine.counters
            computed_tokens = counters.prompt_tokens - counters.cached_prompt_tokens
            for name, count, total in [
                ("inter_token_latency_seconds", counters.token_gaps, counters.token_gaps_s / speed),
                ("request_prefill_time_seconds", counters.prefills, counters.prefill_s / speed),
                ("request_prefill_kv_computed_tokens", counters.prefills, computed_tokens),
                ("request_prompt_tokens", counters.prefills, counters.prompt_tokens),
            ]:
                if name not in families:
                    labels = ["engine", "model_name"]
                    families[name] = HistogramMetricFamily(f"vllm:{name}", "Simulated.", labels=labels)
                families[name].add_metric([str(index), self._model], [("+Inf", count)], total)
        yield from families.values()

    def _host_tier(self) -> Iterator[Metric]:
        card = self._process.card
        tokens = card.host_blocks * card.block_tokens
        yield self._of_each_rank(
            "gauge",
            "kv_offload_config_info",
            lambda engine: 1,
            cpu_blocks_per_chunk=1,
            cpu_kv_cache_size_bytes=tokens * _TOKEN_BYTES,
            cpu_kv_cache_size_tokens=tokens,
            cpu_num_chunks=card.host_blocks,
        )
        token_s = card.copy_token_s / self._process.speed
        yield self._of_each_rank(
            "counter", "kv_offload_load_time", lambda engine: engine.counters.host_loaded_tokens * token_s
        )
        yield self._of_each_rank(
            "counter",
            "kv_offload_load_bytes",
            lambda engine: engine.counters.host_loaded_tokens * _TOKEN_BYTES,
        )

    def _of_each_rank(self, kind: str, name: str, read: _Reader, **labels: int) -> Metric:
        family = (CounterMetricFamily if kind == "counter" else GaugeMetricFamily)(
            f"vllm:{name}", "Simulated.", labels=["engine", "model_name", *labels]
        )
        for index, rank in enumerate(self._process.ranks):
            family.add_metric([str(index), self._model, *map(str, labels.values())], read(rank.engine))
        return family


def _cache_config(card: Card, ranks: int) -> dict[str, object]:
    concurrency = card.blocks / card.full_context_blocks
    return {
        "block_size": card.block_tokens,
        "cache_dtype": "auto",
        "effective_attention_block_size": card.block_tokens,
        "enable_prefix_caching": card.prefix_caching,
        "gpu_memory_utilization": None,
        "is_attention_free": False,
        "kv_cache_max_concurrency": concurrency,
        "kv_cache_size_tokens": int(concurrency * card.context_tokens),
        "kv_offloading_backend": "native",
        "kv_offloading_size": round(card.host_tier_tokens * _TOKEN_BYTES / 2**30, 9) or None,
        "mamba_block_size": None,
        "num_gpu_blocks": card.blocks * ranks,  # vLLM repeats the sum over its ranks on each rank's line.
        "sliding_window": None,
    }
