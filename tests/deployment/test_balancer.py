import asyncio
from contextlib import AsyncExitStack
from itertools import takewhile

import aiohttp
import pytest

from kvgate_loadtest.call import Call
from tests.deployment.stack import Gate, balancer, offer, until

pytestmark = pytest.mark.system

ONE_SLOT = "engine: {max_num_seqs: 1, hang_s: 600}\n"
REFUSES_AFTER_A_SECOND = "queue: {max_wait_s: 1}\n"


@pytest.fixture
async def start_pods(start_engine, tmp_path):
    """`await start_pods(config)` gives three engines, their gates, and the balancer's URL."""
    async with AsyncExitStack() as stack:

        async def start(config, retry_window=None):
            (path := tmp_path / "kvgate.yaml").write_text(config)
            engines = [await start_engine(speed=2) for _ in range(3)]
            gates = [await stack.enter_async_context(Gate(engine.url, path)) for engine in engines]
            front = balancer([gate.url for gate in gates], tmp_path, retry_window)
            await stack.enter_async_context(front)
            return engines, gates, front.url

        yield start


async def ask(url, answers=1):
    body = {"model": "simulated", "prompt": "Hello", "max_tokens": 2, "n": answers}
    async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as reply:
        await reply.read()
        return reply


async def occupy(engine, gate):
    """Fill a gate until its engine resumes."""
    engine.pause()
    task = asyncio.create_task(ask(gate.url, answers=2))  # more than its sequence slots
    await engine.until(lambda: engine.running + engine.waiting > 0)
    return task


async def test_a_429_moves_to_another_gate_until_none_is_left(start_pods):
    engines, gates, url = await start_pods(ONE_SLOT + REFUSES_AFTER_A_SECOND, retry_window="1m")
    occupants = [await occupy(engines[0], gates[0]), await occupy(engines[1], gates[1])]
    for _ in range(3):
        assert (await ask(url)).status == 200
    assert (await gates[0].status())["refusals"] or (await gates[1].status())["refusals"]

    occupants.append(await occupy(engines[2], gates[2]))
    reply = await ask(url)
    assert reply.status == 429
    assert int(reply.headers["Retry-After"]) >= 1

    engines[0].resume()
    await occupants[0]
    assert (await ask(url)).status == 200, "a gate that had been full was left out of service"
    for engine in engines:
        engine.resume()
    await asyncio.gather(*occupants)


async def test_a_429_that_comes_late_is_not_retried(start_pods):
    engines, gates, url = await start_pods(ONE_SLOT + REFUSES_AFTER_A_SECOND)
    occupants = await asyncio.gather(*map(occupy, engines, gates))
    assert (await ask(url)).status == 429
    assert sum([len((await gate.status())["refusals"]) for gate in gates]) == 1
    for engine in engines:
        engine.resume()
    await asyncio.gather(*occupants)


async def test_a_stopping_gate_hands_over_a_request_that_has_waited_long(start_pods):
    engines, gates, url = await start_pods(ONE_SLOT)
    occupants = await asyncio.gather(*map(occupy, engines, gates))
    waiter = asyncio.create_task(ask(url))

    async def where_it_has_waited():
        waits_s = [(await gate.status())["queue"]["standard"]["oldest_wait_s"] for gate in gates]
        return gates[waits_s.index(max(waits_s))] if max(waits_s) > 1 else None

    first = await until(where_it_has_waited)
    stopped = asyncio.create_task(first.stop())

    async def has_moved():
        others = [await gate.status() for gate in gates if gate is not first]
        return waiter.done() or any(status["waiters"] for status in others)

    await until(has_moved)
    for engine in engines:
        engine.resume()
    assert [reply.status for reply in await asyncio.gather(waiter, *occupants)] == [200] * 4
    await stopped


@pytest.mark.timeout(300)
async def test_a_rolling_restart_fails_no_request(start_pods):
    # With one sequence slot each, a stopping gate has waiters to hand over as well as answers to finish.
    _, gates, url = await start_pods(ONE_SLOT)
    restarted = []
    calls = (Call(number / 6, 200, 15, streamed=number % 3 > 0) for number in range(1500))
    load = asyncio.create_task(offer(takewhile(lambda _: len(restarted) < len(gates), calls), url))

    async def is_serving(gate):
        assert not load.done(), load.result().warnings
        status = await gate.status()
        assert not status["recent"]["failed"], status
        return status["backends"][0]["pools"][0]["running_requests"]

    for gate in gates:
        await until(lambda gate=gate: is_serving(gate))
        assert await gate.stop() == 0
        await gate.start()
        await until(lambda gate=gate: is_serving(gate))
        restarted.append(gate)
    run = await load
    assert (run.all.errors, run.all.refusals) == ({}, {})
    assert run.all.answered == run.all.offered > len(gates)
