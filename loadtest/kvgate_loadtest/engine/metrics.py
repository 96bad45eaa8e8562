"""The series of vLLM 0.35's `/metrics` that describe load and the KV pool."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.engine.core import Engine
from kvgate_loadtest.engine.process import Process

_GAUGES: dict[str, Callable[[Engine[Any]], float]] = {
    "num_requests_running": lambda engine: engine.gauges.running,
    "num_requests_waiting": lambda engine: engine.gauges.waiting,
    "kv_cache_usage_perc": lambda engine: engine.gauges.usage,
}
_COUNTERS: dict[str, Callable[[Engine[Any]], float]] = {
    "prefix_cache_queries": lambda engine: engine.counters.cache_query_tokens,
    "prefix_cache_hits": lambda engine: engine.counters.cache_hit_tokens,
    "num_preemptions": lambda engine: engine.counters.preemptions,
    "prompt_tokens": lambda engine: engine.counters.prompt_tokens,
    "prompt_tokens_cached": lambda engine: engine.counters.cached_prompt_tokens,
    "generation_tokens": lambda engine: engine.counters.generated_tokens,
}


class Metrics(Collector):
    def __init__(self, process: Process, model: str) -> None:
        self._process, self._model = process, model

    def text(self) -> str:
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        process = self._process
        yield GaugeMetricFamily("process_start_time_seconds", "Simulated.", process.started_at_s)
        for kind, readers in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, read in readers.items():
                family = kind(f"vllm:{name}", "Simulated.", labels=["engine", "model_name"])
                for index, rank in enumerate(process.ranks):
                    family.add_metric([str(index), self._model], read(rank.engine))
                yield family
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
        "mamba_block_size": None,
        "num_gpu_blocks": card.blocks * ranks,  # vLLM repeats the sum over its ranks on each rank's line.
        "sliding_window": None,
    }
