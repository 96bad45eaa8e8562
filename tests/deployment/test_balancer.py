import asyncio
from contextlib import AsyncExitStack
from itertools import takewhile

import aiohttp
import pytest

from kvgate_loadtest.call import Call
from tests.deployment.stack import Gate, balancer, offer, until

pytestmark = pytest.mark.system


@pytest.fixture
async def start_pods(start_engine, tmp_path):
    """`await start_pods(config)` gives three engines, their gates, and the balancer's URL."""
    async with AsyncExitStack() as stack:

        async def start(config):
            (path := tmp_path / "kvgate.yaml").write_text(config)
            engines = [await start_engine(speed=2) for _ in range(3)]
            gates = [await stack.enter_async_context(Gate(engine.url, path)) for engine in engines]
            front = await stack.enter_async_context(balancer([gate.url for gate in gates], tmp_path))
            return engines, gates, front.url

        yield start


async def ask(url, answers=1):
    body = {"model": "simulated", "prompt": "Hello", "max_tokens": 2, "n": answers}
    async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as reply:
        await reply.read()
        return reply


async def test_a_429_moves_to_another_gate_until_none_is_left(start_pods):
    engines, gates, url = await start_pods("{queue: {max_wait_s: 1}, engine: {max_num_seqs: 1, hang_s: 600}}")

    async def occupy(engine, gate):
        engine.pause()
        task = asyncio.create_task(ask(gate.url, answers=2))  # more than its sequence slots
        await engine.until(lambda: engine.running + engine.waiting > 0)
        return task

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


async def test_a_rolling_restart_fails_no_request(start_pods):
    # With one sequence slot each, a stopping gate has waiters to hand over as well as answers to finish.
    _, gates, url = await start_pods("engine: {max_num_seqs: 1}")
    restarted = []
    calls = (Call(number / 6, 200, 15, streamed=number % 3 > 0) for number in range(600))
    load = asyncio.create_task(offer(takewhile(lambda _: len(restarted) < len(gates), calls), url))

    async def is_serving(gate):
        return (await gate.status())["backends"][0]["pools"][0]["running_requests"]

    for gate in gates:
        await until(lambda gate=gate: is_serving(gate))
        assert await gate.stop() == 0
        await gate.start()
        await until(lambda gate=gate: is_serving(gate))
        restarted.append(gate)
    run = await load
    assert (run.all.errors, run.all.refusals) == ({}, {})
    assert run.all.answered == run.all.offered > len(gates)
