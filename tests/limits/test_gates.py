"""`kvgate serve` with a real Valkey."""

import asyncio
import json
import os
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from tests.deployment.stack import until
from tests.server.client import begin, completion, generations, get, ids, send
from tests.support.gate import eventually, gate_process

pytestmark = pytest.mark.system


@pytest.fixture
async def serve(engine, valkey, tmp_path):
    """`await serve(**limits)` starts a gate whose one tenant has them."""
    async with AsyncExitStack() as stack:

        async def serve(**limits):
            config = {"backends": [engine.url], "tenants": {"default": limits}}
            (path := tmp_path / "gate.yaml").write_text(json.dumps(config))
            environ = os.environ | {"KVGATE_LIMITS_STORE": valkey.url}
            gate = await stack.enter_async_context(gate_process("--config", path, env=environ))
            await gate.until_it_says("is up")
            await until_store_is(gate, 1)
            return gate

        yield serve


async def until_store_is(gate, up):
    async def shown():
        return f"kvgate_limit_store_up {up}".encode() in (await get(gate.admin_url, "/metrics")).body

    await until(shown)


async def statuses(gates, each):
    answers = await asyncio.gather(*(send(gate) for gate in gates for _ in range(each)))
    return Counter(answer.status for answer in answers)


async def test_two_gates_and_a_restart_pass_five_of_five_a_minute(serve):
    first, second = await serve(requests_per_minute=5), await serve(requests_per_minute=5)
    clock = asyncio.get_running_loop().time
    began_s = clock()
    assert await statuses([first, second], 5) == {200: 5, 429: 5}
    first.process.terminate()
    await first.process.wait()
    passed = (await statuses([await serve(requests_per_minute=5), second], 5))[200]
    assert passed <= (clock() - began_s) // 12  # None, unless the restart took long enough to earn one.


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_store_that_stops_or_freezes_fails_no_request(serve, valkey, fault):
    gate = await serve(max_concurrent=20, requests_per_minute=10_000, tokens_per_minute=10**7)
    assert await statuses([gate], 10) == {200: 10}
    under_way = asyncio.create_task(statuses([gate], 10))
    valkey.process.send_signal(fault)
    assert await under_way + await statuses([gate], 10) == {200: 20}
    await gate.until_it_says("keeps to the limits alone")
    await until_store_is(gate, 0)

    await valkey.stop()
    await valkey.start()
    await gate.until_it_says("limits are shared")
    await until_store_is(gate, 1)


async def test_a_killed_gates_places_come_back(serve, engine):
    doomed, other = await serve(max_concurrent=1), await serve(max_concurrent=1)
    engine.pause()
    held = begin(doomed, body=completion(user="held"))
    await eventually(lambda: any(b"held" in seen.body for seen in generations(engine)))
    assert (await send(other)).code == "concurrency_limit"
    doomed.process.kill()
    await asyncio.gather(held, return_exceptions=True)
    engine.resume()

    async def is_served():
        return (await send(other)).status == 200

    await until(is_served)


async def test_tokens_used_at_one_gate_are_missing_at_another(serve):
    first, second = await serve(tokens_per_minute=1000), await serve(tokens_per_minute=1000)
    assert (await send(first, body=completion(prompt=ids(900)))).status == 200
    assert (await send(second, body=completion(prompt=ids(900, seed=1)))).code == "token_rate_limit"


async def test_check_fails_while_the_store_is_down(engine, valkey, tmp_path):
    (path := tmp_path / "gate.yaml").write_text(f"backends: [{engine.url}]\nlimits:\n  store: {valkey.url}\n")
    await valkey.stop()
    command = [sys.executable, "-m", "kvgate", "check", "--config", path, "--json"]
    check = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    finding = json.loads((await check.communicate())[0])["findings"][-1]
    assert (check.returncode, finding["name"], finding["level"]) == (1, "limit_store", "failed")
