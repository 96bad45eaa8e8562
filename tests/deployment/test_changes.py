"""Engines and gates come and go under load, as processes."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import takewhile

import aiohttp
import pytest

from kvgate.backends.exposition import Exposition
from kvgate_loadtest.agent import Agent, Turn
from kvgate_loadtest.call import Call
from tests.deployment.stack import Gate, envoy, offer, until, vllm_router
from tests.server.client import begin, completion, generations, get, ids

pytestmark = pytest.mark.system

TAKEOVER_S = 2


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
def config(tmp_path):
    """With so few slots, a gate has waiters to hand over as well as answers to finish."""
    (path := tmp_path / "kvgate.yaml").write_text("engine: {max_num_seqs: 2, hang_s: 600}")
    return path


@asynccontextmanager
async def load_that_never_fails(url):
    """Agents, streamed and not, work for as long as the block lasts."""
    is_over = False

    def session():
        return takewhile(lambda _: not is_over, (Turn(0.05, 500 + 100 * turn, 15) for turn in range(6)))

    def sessions():
        return takewhile(lambda _: not is_over, (session() for _ in range(1000)))

    load = asyncio.create_task(offer([Agent(0, sessions(), streamed=n % 3 > 0) for n in range(12)], url))
    try:
        yield
        assert not load.done(), "the load ended early"
    finally:
        is_over = True
        run = await load
    assert (run.all.errors, run.all.refusals) == ({}, {}), run.warnings
    assert run.all.answered == run.all.offered


async def requests_on(gate):
    """How many have ended there since it started."""
    page = Exposition((await get(gate.admin_url, "/metrics")).body)
    return sum(sample.value for sample in page.samples("kvgate_requests_total"))


async def until_serving(gate):
    enough = await requests_on(gate) + 10

    async def has_served():
        return await requests_on(gate) >= enough

    await until(has_served)


async def test_going_from_two_backends_to_four_to_one_by_dns_fails_no_request(start, start_engine, config):
    engines = [await start_engine(speed=2)]
    engines += [await start_engine(speed=2, host=f"127.0.0.{n}", port=engines[0].port) for n in (2, 3, 4)]
    hosts = config.with_name("hosts")

    def publish(named):
        config.with_name("next").write_text("".join(f"{each.host} engines.test\n" for each in named))
        config.with_name("next").replace(hosts)

    async def until_only(named):
        async def is_so():
            return {each["name"] for each in (await gate.status())["backends"]} == {
                each.url for each in named
            }

        await until(is_so)
        for each in named:
            enough = len(generations(each)) + 5
            await each.until(lambda each=each, enough=enough: len(generations(each)) >= enough)

    publish(engines[:2])
    own_names = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(hosts)}
    gate = await start(Gate(f"dns+http://engines.test:{engines[0].port}", config, own_names))
    async with load_that_never_fails(gate.url):
        await until_only(engines[:2])
        publish(engines)
        await until_only(engines)
        publish(engines[3:])
        await until_only(engines[3:])
        for engine in engines[:3]:
            assert engine.running == engine.waiting == 0
            await engine.stop()
        await until_only(engines[3:])


@pytest.fixture
async def pair(start, start_engine, config, tmp_path):
    """An engine, its active and standby gates, and Envoy."""
    engine = await start_engine(speed=4)
    active, standby = await start(Gate(engine.url, config)), await start(Gate(engine.url, config))
    return engine, active, standby, await start(envoy("pair", [active.url, standby.url], tmp_path))


async def test_a_planned_swap_of_the_pair_fails_no_request(pair):
    _, active, standby, front = pair
    async with load_that_never_fails(front.url):
        await until_serving(active)
        assert await requests_on(standby) == 0
        for stopping, other in (active, standby), (standby, active):
            assert await stopping.stop() == 0
            await until_serving(other)
            await stopping.start()
            await until_serving(active)


async def test_the_standby_counts_what_is_still_running_as_taken(pair):
    engine, active, standby, front = pair
    old = begin(front, body=completion(2000, ids(30_000), stream=True))
    await engine.until(lambda: engine.usage > 0.6)
    stopped = asyncio.create_task(active.stop())

    async def knows_of_it():
        return (await standby.status())["backends"][0]["pools"][0]["unexplained_tokens"] >= 30_000

    async def holds_the_next():
        return [waiter["waits_for"] for waiter in (await standby.status())["waiters"]] == ["memory"]

    await until(knows_of_it)
    new = begin(front, body=completion(2, ids(30_000, seed=1)))
    await until(holds_the_next)
    assert (engine.running, engine.waiting) == (1, 0)
    old.cancel()
    assert (await new).status == 200
    assert await stopped == 0


async def test_requests_sent_two_seconds_after_the_active_gate_is_killed_succeed(pair):
    _, active, _, front = pair
    cut = asyncio.create_task(offer([Call(n / 10, 500, 15) for n in range(50)], front.url))
    await until_serving(active)
    active.process.kill()
    later = await offer([Call(TAKEOVER_S + n / 10, 500, 15) for n in range(10)], front.url)
    assert later.all.answered == 10
    await cut


@pytest.mark.parametrize("router", ["envoy", "vllm-router"])
async def test_a_rolling_restart_of_sidecars_fails_no_request(start, start_engine, config, tmp_path, router):
    gates = [await start(Gate((await start_engine(speed=2)).url, config)) for _ in range(3)]
    in_front_of = partial(envoy, "sidecars", folder=tmp_path) if router == "envoy" else vllm_router
    front = await start(in_front_of([gate.url for gate in gates]))
    async with load_that_never_fails(front.url):
        for gate in gates:
            await until_serving(gate)
            assert await gate.stop() == 0
            await gate.start()
            await until_serving(gate)


async def test_no_request_meets_a_stopping_gates_closed_connection_or_is_retried_there(
    start, engine, config, tmp_path
):
    gates = [await start(Gate(engine.url, config)) for _ in range(2)]
    front = await start(envoy("sidecars", [gate.url for gate in gates], folder=tmp_path))
    async with load_that_never_fails(front.url):
        for gate in gates:
            await until_serving(gate)
    client, statuses = await start(aiohttp.ClientSession()), set()
    stopping = asyncio.create_task(gates[0].stop())

    async def ask_without_pause():
        while not stopping.done():
            async with client.get(f"{front.url}/v1/models") as reply:
                await reply.read()
                statuses.add(reply.status)

    await asyncio.gather(*(ask_without_pause() for _ in range(8)))
    assert (await stopping, statuses) == (0, {200})
