"""A request for the scheduler, and a metrics page for a stub."""

from time import monotonic

from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.request import Request


def request(tokens=10, **fields):
    return Request("simulated", "completions", Cost([Prompt(tokens)], **fields), monotonic())


def page(blocks, ranks=1, generated=0, extra=""):
    series = {"kv_cache_usage_perc": 0, "num_requests_running": 0, "generation_tokens_total": generated}
    lines = [
        f'vllm:{name}{{engine="{rank}"}} {value}' for name, value in series.items() for rank in range(ranks)
    ]
    return "\n".join(
        [*lines, f'vllm:cache_config_info{{engine="0",block_size="16",num_gpu_blocks="{blocks}"}} 1', extra]
    )
