from contextlib import AsyncExitStack

import pytest

from tests.server.client import SMALL_CARD, begin, hog
from tests.support.gate import running_gate


@pytest.fixture
def workers(request):
    """A test that is marked `also_with_workers` runs with one and with two."""
    return getattr(request, "param", 1)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("also_with_workers") and "workers" in metafunc.fixturenames:
        metafunc.parametrize("workers", [1, 2], indirect=True, ids=["alone", "two workers"])


@pytest.fixture
async def start_gate(start_engine, caplog, workers, request):
    """`await start_gate(*backends, **settings)`. Its `records` are what it told its telemetry."""
    async with AsyncExitStack() as stack:

        async def start(*backends, **settings):
            settings["server"] = {"workers": workers} | settings.get("server", {})
            gate = await stack.enter_async_context(running_gate(*backends, **settings))
            gate.is_awaited = workers > 1 and request.node.get_closest_marker("also_with_workers")
            gate.records, finish = [], gate.telemetry.finish
            gate.telemetry.finish = lambda record: (gate.records.append(record), finish(record))
            return gate

        yield start
    assert not [line.getMessage() for line in caplog.get_records("call") if line.exc_info]


@pytest.fixture
async def gate(start_gate, engine):
    return await start_gate(engine)


@pytest.fixture
async def start_full_gate(start_engine, start_gate):
    """Gives a gate, its paused engine, and the request that leaves no room for another `hog`."""
    hogs = []

    async def start(**settings):
        engine = await start_engine(SMALL_CARD, speed=5000)
        gate = await start_gate(engine, **{"policy": "strict"} | settings)
        engine.pause()
        hogs.append(begin(gate, body=hog()))
        await engine.until(lambda: engine.waiting == 1)
        await engine.step(2)
        return gate, engine, hogs[-1]

    yield start
    for each in hogs:
        each.cancel()
