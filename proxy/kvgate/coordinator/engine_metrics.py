"""The engine's `/metrics` on the main port, for routers that steer by it.

The engine sees neither the gate's queue nor the room that the gate keeps for sessions between their turns,
so a full pair would look idle. Those two gauges are corrected, and every other byte is the engine's.
"""

import re
from collections.abc import Mapping

from kvgate.backends.control import BackendError
from kvgate.backends.fleet import Fleet
from kvgate.protocol.refusals import no_backend
from kvgate.telemetry.hub import Telemetry

_GAUGE = re.compile(
    rb"(?P<series>\n(?:(?P<waiting>vllm:num_requests_waiting|sglang:num_queue_reqs|sglang:num_requests_waiting)"
    rb"|vllm:kv_cache_usage_perc|vllm:gpu_cache_usage_perc|sglang:token_usage)(?:\{.*\})?[ \t]+)"
    rb"(?P<value>\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)(?!\S)"
)
_RANK = re.compile(rb'[{,](?:engine|dp_rank)="(\d{1,9})"')
_ONE_PRIORITY = re.compile(rb'[{,]priority="[^"]')
"""SGLang's line for one priority is part of a total that has a line of its own."""


async def engine_metrics(fleet: Fleet, telemetry: Telemetry) -> tuple[int, bytes]:
    """The status and the page. The config allows this only with one backend."""
    (backend,) = fleet.configured
    try:
        if not (backend.up and (adapter := backend.monitor.adapter)):
            raise BackendError("it cannot serve")
        reply = await adapter.control.get("/metrics")
    except BackendError:
        raise no_backend() from None
    report = telemetry.snapshot().report
    usage = {
        pool.pool.engine: pool.committed_tokens / pool.pool_tokens
        for pool in report.pools
        if pool.pool.backend == backend.name
    }
    return reply.status, corrected(reply.body, sum(each.requests for each in report.queue.values()), usage)


def corrected(page: bytes, waiting: int, usage: Mapping[int, float]) -> bytes:
    """Share `waiting` among the data-parallel ranks, and raise each pool's use to `usage` if it is less."""
    page = b"\n" + page
    ranks = sorted({_rank(line) for line in _GAUGE.finditer(page)})

    def correct(line: re.Match[bytes]) -> bytes:
        if _ONE_PRIORITY.search(line["series"]):
            return line[0]
        rank, value = _rank(line), float(line["value"])
        if line["waiting"]:
            value += len(range(ranks.index(rank), waiting, len(ranks)))
        else:  # SGLang's ranks count as one pool
            value = max(value, min(usage.get(rank, usage.get(0, 0.0)), 1.0))
        return line["series"] + repr(value).encode()

    return _GAUGE.sub(correct, page)[1:]


def _rank(line: re.Match[bytes]) -> int:
    label = _RANK.search(line["series"])
    return int(label[1]) if label else 0
