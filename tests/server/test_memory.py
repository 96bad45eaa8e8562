"""A request's body is freed as it ends, however it ends, and does not wait for the cycle collector."""

import gc

import pytest

from kvgate.worker.context import RequestContext
from tests.server.client import CHAT, begin, chat, completion, hog, ids, queued, send, until_empty
from tests.support.gate import eventually


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.freeze()  # Leaves out what earlier tests still hold.
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


async def until_freed(gate):
    await until_empty(gate)
    await eventually(lambda: not any(type(each) is RequestContext for each in gc.get_objects()), 5)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (chat(), 200),
        (chat(stream=True), 200),
        (chat(1 << 20), 400),
        (chat(model="another"), 404),
        (b"{", 400),
    ],
)
async def test_when_it_is_answered(gate, body, status):
    assert (await send(gate, CHAT, body)).status == status
    await until_freed(gate)


async def test_when_it_is_sent_in_parts(start_full_gate):
    gate, engine, running = await start_full_gate()
    running.cancel()
    engine.resume()
    assert (await send(gate, body=completion(prompt=[ids(1500, n) for n in range(6)]))).status == 200
    assert gate.records[-1].parts > 1
    await until_freed(gate)


async def test_when_it_is_refused(start_full_gate):
    gate, _, running = await start_full_gate(queue={"max_wait_s": 0.05})
    assert (await send(gate, body=hog())).status == 429
    running.cancel()
    await until_freed(gate)


async def test_when_its_client_hangs_up(start_full_gate):
    gate, _, running = await start_full_gate()
    waiting = begin(gate, body=hog())
    await eventually(lambda: queued(gate))
    waiting.cancel()
    running.cancel()
    await until_freed(gate)


async def test_when_its_engine_breaks(start_full_gate):
    gate, engine, running = await start_full_gate()
    await engine.stop()
    assert b"backend_failed" in (await running).body
    await until_freed(gate)
