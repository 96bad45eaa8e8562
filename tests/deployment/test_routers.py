"""Sidecars behind real Envoy and real vllm-router."""

import asyncio
import secrets
from contextlib import AsyncExitStack
from functools import partial
from itertools import chain, count

import pytest

from kvgate.routes.session_ids import SESSION_HEADERS
from tests.deployment.stack import Gate, envoy, vllm_router
from tests.server.client import CHAT, begin, chat, completion, generations, get, send
from tests.support.gate import eventually, running_gate

pytestmark = pytest.mark.system

ONE_SLOT = {"max_num_seqs": 1, "hang_s": 600}
SYSTEM_PROMPT = {"role": "system", "content": " rule" * 200}
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {}}}]
"""With tools, vllm-router takes a prompt's token ids only from the render route."""


@pytest.fixture
async def start_pods(start_engine):
    """`await start_pods(front, **settings)` gives three engines, their gates, and what is in front."""
    async with AsyncExitStack() as stack:

        async def start(front, **settings):
            engines = [await start_engine(speed=20) for _ in range(3)]
            gates = [await stack.enter_async_context(running_gate(each, **settings)) for each in engines]
            return engines, gates, await stack.enter_async_context(front([gate.url for gate in gates]))

        yield start


@pytest.fixture
def by_header(tmp_path):
    return partial(envoy, "sidecars", folder=tmp_path)


class Conversation:
    def __init__(self, name, tokens=500, headers=None):
        self.name, self.headers = name, headers
        self.history = [SYSTEM_PROMPT, {"role": "user", "content": f"<{name}>" + " word" * tokens}]

    async def take_turn(self, server):
        self.history += [{"role": "assistant", "content": "ok"}, {"role": "user", "content": " more" * 100}]
        body = {
            "model": "simulated",
            "messages": self.history,
            "tools": TOOLS,
            "max_tokens": 2,
            "stream": True,
        }
        return await send(server, CHAT, body, headers=self.headers)

    def turns_on(self, engines):
        mark = f"<{self.name}>".encode()
        return [
            sum(seen.path == CHAT and mark in seen.body for seen in generations(each)) for each in engines
        ]


async def occupy(engine, server):
    """Take an engine's one slot until it resumes."""
    engine.pause()
    task = begin(server, body=completion(n=2))
    await engine.until(lambda: engine.running + engine.waiting > 0)
    return task


async def release(engines, *tasks):
    for engine in engines:
        engine.resume()
    assert [answer.status for answer in await asyncio.gather(*tasks)] == [200] * len(tasks)


async def id_that_hashes_to(engine, front):
    while not any("x-session-id" in seen.headers for seen in engine.requests):
        await get(front, "/version", headers=(headers := {"x-session-id": secrets.token_hex()}))
    return headers


async def test_a_sub_agent_goes_to_its_parents_gate(start_pods, by_header):
    engines, _, front = await start_pods(by_header)
    for n in range(8):
        parent = Conversation(f"parent-{n}", headers={"x-session-id": f"p{n}"})
        child = Conversation(f"child-{n}", headers={"x-session-id": f"c{n}", "x-parent-session-id": f"p{n}"})
        await asyncio.gather(parent.take_turn(front), child.take_turn(front))
        assert parent.turns_on(engines) == child.turns_on(engines)


async def test_what_a_killed_gate_had_begun_is_not_run_again(start_engine, by_header, tmp_path):
    (config := tmp_path / "kvgate.yaml").write_text("engine: {hang_s: 600}")
    engine = await start_engine()
    async with (
        Gate(engine.url, config) as one,
        Gate(engine.url, config) as other,
        by_header([one.url, other.url]) as front,
    ):
        engine.pause()
        request = begin(front, CHAT, chat())
        await engine.until(lambda: engine.waiting)
        has_it = (await one.status())["backends"][0]["pools"][0]["running_requests"]
        (killed := one if has_it else other).process.kill()
        await killed.process.wait()
        engine.resume()
        assert (await request).status in (502, 503)
        assert sum(seen.path == CHAT for seen in generations(engine)) == 1
        assert [(await send(front)).status for _ in range(4)] == [200] * 4


async def test_a_session_stays_on_one_engine_by_any_of_the_gates_headers(start_pods, by_header):
    engines, _, front = await start_pods(by_header)
    talks = [
        Conversation(f"{name}-{n}", headers={name: str(n)}) for name in SESSION_HEADERS for n in range(12)
    ]
    for _ in range(3):
        await asyncio.gather(*(talk.take_turn(front) for talk in talks))
    assert all(sorted(talk.turns_on(engines)) == [0, 0, 3] for talk in talks)
    for name in SESSION_HEADERS:
        assert len({tuple(talk.turns_on(engines)) for talk in talks if name in talk.headers}) > 1


async def test_envoy_steers_requests_with_no_session_away_from_a_busy_gate(start_pods, by_header):
    (busy, *_), _, front = await start_pods(by_header)
    busy.pause()
    tasks = []
    for _ in range(180):
        held = busy.running + busy.waiting
        tasks.append(begin(front, body=completion()))
        arrival = asyncio.create_task(busy.until(lambda held=held: busy.running + busy.waiting > held))
        await asyncio.wait([tasks[-1], arrival], return_when=asyncio.FIRST_COMPLETED)
        arrival.cancel()
    # It is both of Envoy's two picks for a ninth of them. A blind choice would send it a third.
    assert busy.running + busy.waiting < 42
    await release([busy], *tasks)


@pytest.mark.parametrize(("refuses_after_s", "status"), [(0.05, 200), (1, 429)])
async def test_envoy_moves_a_refusal_only_if_it_was_quick(start_pods, by_header, refuses_after_s, status):
    engines, gates, front = await start_pods(
        by_header, engine=ONE_SLOT, queue={"max_wait_s": refuses_after_s}
    )
    headers = await id_that_hashes_to(engines[0], front)
    occupant = await occupy(engines[0], gates[0])
    assert (await send(front, CHAT, chat(), headers=headers)).status == status
    await release(engines, occupant)


async def fill_with_sessions(engine, gate):
    """Two sessions take the pool and stay in the middle of a turn, and others wait until one is refused."""
    residents = [Conversation(f"resident-{n}", 20_000) for n in range(2)]
    for resident in residents * 5:
        assert (await resident.take_turn(gate)).status == 200
    engine.pause()
    turns = []
    for talk in chain(residents, (Conversation(f"waiter-{n}", 30_000) for n in count())):
        turns.append(asyncio.create_task(talk.take_turn(gate)))
        await eventually(lambda: len(gate.driver.senders) == len(turns) or turns[-1].done())
        if turns[-1].done():
            break
    assert turns[-1].result().code == "too_many_sessions"
    return turns


async def test_envoy_moves_a_refused_session_to_one_other_gate(start_pods, by_header):
    engines, gates, front = await start_pods(by_header, sessions={"max_wait_s": 30})
    newcomer = Conversation("newcomer", 30_000, await id_that_hashes_to(engines[0], front))
    turns = await fill_with_sessions(engines[0], gates[0])
    for _ in range(3):
        assert (await newcomer.take_turn(front)).status == 200
    assert newcomer.turns_on(engines) in ([0, 3, 0], [0, 0, 3])
    for turn in turns:
        turn.cancel()


async def test_vllm_router_keeps_a_session_on_one_engine_with_no_header(start_pods):
    engines, _, front = await start_pods(vllm_router, server={"engine_metrics": True})
    talks = [Conversation(f"talk-{n}", 2000) for n in range(12)]
    for _ in range(4):
        await asyncio.gather(*(talk.take_turn(front) for talk in talks))
        talks.reverse()
    assert all(sorted(talk.turns_on(engines)) == [0, 0, 4] for talk in talks)
    assert len({tuple(talk.turns_on(engines)) for talk in talks}) == 3


async def test_vllm_router_tries_a_refused_request_on_the_same_gate_only(start_pods):
    """A limit that the docs state. It takes the refused prompt to be cached where it was refused."""
    engines, gates, front = await start_pods(vllm_router, engine=ONE_SLOT, queue={"max_wait_s": 0.05})
    talk = Conversation("refused")
    await talk.take_turn(front)
    home = talk.turns_on(engines).index(1)
    occupant = await occupy(engines[home], gates[home])
    assert (await talk.take_turn(front)).status == 429
    assert sum(talk.turns_on(engines)) == 1
    await release(engines, occupant)
