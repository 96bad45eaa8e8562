"""The gate's memory while big bodies wait in its queue, and once their clients have gone."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from bench.proxy.backend import CONTEXT_TOKENS
from bench.proxy.figures import Target
from bench.proxy.servers import BenchError, Rig, Server, free_port
from bench.proxy.traffic import CHAT, Tally, chat, post, settle_counting
from kvgate.transport.upstream import Upstream
from kvgate_policies.settings import QueueLimits

_BODY_BYTES = 2_000_000
_FEW = 100
_POD_LIMIT_BYTES = 2 << 30
_SETTLE_S = 3
_QUEUED = re.compile(rb"^kvgate_queued_(requests|bytes)\{.*\} (\S+)$", re.MULTILINE)


async def measure(rig: Rig, rounds: int) -> list[Target]:
    (config := rig.folder / "small.yaml").write_text(
        f"policy: strict\nengine: {{pool_tokens: {CONTEXT_TOKENS}}}"
    )
    port = free_port()
    async with (
        rig.backend(1) as backend,
        rig.gate(backend, "--config", str(config), "--admin-port", port) as gate,
    ):
        await settle_counting(gate, backend)
        with (
            closing(Upstream(f"http://127.0.0.1:{port}")) as admin,
            await post(gate, chat(100, CONTEXT_TOKENS - 1000, stream=True)) as takes_the_pool,
        ):
            takes_the_pool.set_sink(Tally().note)
            start_bytes = gate.resident_bytes()
            async with _waiting(gate, admin, _FEW) as body_bytes:
                ratio = (gate.resident_bytes() - start_bytes) / body_bytes
            left_bytes = gate.resident_bytes() - start_bytes
            limit_bytes = QueueLimits().max_bytes
            async with _waiting(gate, admin, int(1.2 * limit_bytes / _BODY_BYTES)) as body_bytes:
                if body_bytes < 0.99 * limit_bytes:
                    raise BenchError("the queue did not fill")
            peak_bytes = gate.peak_resident_bytes()
    return [
        Target(f"Resident memory for {_FEW} queued bodies of 2 MB, against their size", ratio, 1.5, "x"),
        Target("What stays once they have gone", left_bytes / 1e6, 100, "MB"),
        Target(
            "Peak memory with the default queue overfull", peak_bytes / 2**30, _POD_LIMIT_BYTES / 2**30, "GiB"
        ),
    ]


@asynccontextmanager
async def _waiting(gate: Server, admin: Upstream, requests: int) -> AsyncIterator[float]:
    """Send them all at once. Gives the bytes that are queued when each is either queued or refused."""

    async def send(body: bytes) -> None:
        with await gate.client.send("POST", CHAT, {}, body) as reply:
            if reply.status not in (429, 503):
                raise BenchError(f"a request that should have waited got {reply.status}")

    sends = [asyncio.create_task(send(chat(_BODY_BYTES, 1))) for _ in range(requests)]
    try:
        while (queued := await _queued(admin))[b"requests"] < sum(not each.done() for each in sends):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        await asyncio.gather(*(each for each in sends if each.done()))
        await asyncio.sleep(_SETTLE_S)
        yield queued[b"bytes"]
    finally:
        for each in sends:
            each.cancel()
        await asyncio.wait(sends)
    await asyncio.sleep(_SETTLE_S)


async def _queued(admin: Upstream) -> dict[bytes, float]:
    totals = {b"requests": 0.0, b"bytes": 0.0}
    with await admin.send("GET", "/metrics", {}) as reply:
        for name, value in _QUEUED.findall(await reply.read()):
            totals[name] += float(value)
    return totals
