import asyncio
from random import Random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvgate_loadtest.call import Call
from tests.deployment.stack import Gate, offer

_GPUS = """
DCGM_FI_DEV_FB_FREE{gpu="0",UUID="GPU-00000000",modelName="Simulated"} 4300
DCGM_FI_DEV_FB_USED{gpu="0",UUID="GPU-00000000",modelName="Simulated"} 77620
DCGM_FI_DEV_FB_FREE{gpu="1",UUID="GPU-11111111",modelName="Simulated"} 5100
DCGM_FI_DEV_FB_USED{gpu="1",UUID="GPU-11111111",modelName="Simulated"} 76820
"""


@pytest.fixture
async def gate(start_engine, valkey):
    """A gate with service levels and a limit store. Its engine has the card's own speed, and DCGM."""

    async def gpus(request):
        return web.Response(text=_GPUS)

    exporter = web.Application()
    exporter.router.add_get("/metrics", gpus)
    engine = await start_engine(speed=1)
    async with TestServer(exporter) as dcgm:
        env = {"KVGATE_ENGINE_DCGM_URL": str(dcgm.make_url("/metrics")), "KVGATE_LIMITS_STORE": valkey.url}
        async with Gate(engine.url, env=env) as gate:
            yield gate


@pytest.fixture
async def send():
    """`send(arrivals, url)` plays them until the test ends."""
    tasks = []
    yield lambda arrivals, url: tasks.append(asyncio.create_task(offer(arrivals, url)))
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def overload(gate, send):
    """`overload(*tenants)` offers the gate about four times what it can serve."""

    def start(*tenants):
        rng = Random(0)
        calls = (
            Call(number / 5, rng.randint(300, 3500), rng.randint(5, 30), tenant=rng.choice(tenants))
            for number in range(600)
        )
        send(calls, gate.url)

    return start
