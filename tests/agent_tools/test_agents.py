"""Real coding agents wait at a full gate, and then finish a task that has a sub-agent."""

import asyncio
import json
from collections import defaultdict

import aiohttp
import pytest

from kvgate.worker.context import RequestContext
from kvgate_loadtest.engine.api import Api
from kvgate_loadtest.engine.card import Card
from tests.agent_tools import script, tools
from tests.deployment.stack import Program
from tests.server.client import begin, completion
from tests.support.gate import eventually
from tests.support.vllm import free_port

CARD = Card(pool_tokens=400_000, context_tokens=tools.CONTEXT_TOKENS)
HOLD_S = 410
PLAIN_NGINX = """
daemon off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
    server { listen %s; client_body_buffer_size 1m; location / { proxy_pass %s; } }
}
"""


@pytest.fixture
def turns(monkeypatch):
    """The contexts of the requests that reach the scheduler, by their role in the script."""
    by_role, scheduler_request = defaultdict(dict), RequestContext.scheduler_request

    def noted(context, *arguments, **options):
        request = scheduler_request(context, *arguments, **options)
        by_role[script.role_in(json.loads(context.body))][context] = request
        return request

    monkeypatch.setattr(RequestContext, "scheduler_request", noted)
    return by_role


@pytest.fixture
async def start_busy_gate(start_engine, start_gate, monkeypatch):
    """Gives a gate, and its engine, whose one slot is taken until it resumes."""
    tools.installed()
    monkeypatch.setattr(Api, "_generate", script.scripted(Api._generate))
    occupants = []

    async def start(**settings):
        engine = await start_engine(CARD, speed=500)
        one_slot = {"max_num_seqs": 1, "hang_s": 900}
        gate = await start_gate(engine, engine=one_slot, queue={"max_wait_s": 900}, **settings)
        engine.pause()
        occupants.append(begin(gate, body=completion(n=2), timeout=aiohttp.ClientTimeout()))
        await engine.until(lambda: engine.waiting)
        return gate, engine

    yield start
    for each in occupants:
        each.cancel()


def start_task(tool, url, tmp_path):
    home = tmp_path / tool.__name__
    return asyncio.create_task(tools.run(*tool(url, home, script.task_in(home / "project")), home))


@pytest.mark.agents
@pytest.mark.timeout(900)
@pytest.mark.parametrize("tool", [tools.claude_code, tools.codex, tools.opencode])
async def test_an_agent_finishes_its_task_and_is_recognised(
    start_busy_gate, turns, keep_alives, tmp_path, tool
):
    gate, engine = await start_busy_gate(timeouts={"keep_alive_s": 0.2})
    task = start_task(tool, gate.url, tmp_path)
    await eventually(lambda: turns["main"] or task.done(), timeout_s=300)
    assert turns["main"], task.result()
    await keep_alives.until_sent(streams=len(gate.driver.senders) - 1)
    engine.resume()
    assert script.DONE in await task

    main, sub = list(turns["main"].values()), list(turns["sub"].values())
    assert {context.record.ending for role in ("main", "sub") for context in turns[role]} == {"completed"}
    assert b"The text of sub1." in list(turns["sub"])[-1].body
    assert [turn.has_tool_results for turn in sub] == [False, True, True]
    assert [turn.has_tool_results for turn in main] == [False] + [True] * (len(main) - 1)
    assert set(main[0].session_ids) & set(sub[0].session_ids)
    assert len({turn.session_serial for turn in main}) == len({turn.session_serial for turn in sub}) == 1


@pytest.mark.long_wait
@pytest.mark.timeout(1500)
async def test_four_agents_wait_behind_a_plain_nginx_with_no_retry(start_busy_gate, turns, tmp_path):
    gate, engine = await start_busy_gate()
    address = f"127.0.0.1:{free_port()}"
    (tmp_path / "nginx.conf").write_text(PLAIN_NGINX % (address, gate.url))
    command = ["nginx", "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]
    async with Program(command, f"http://{address}", "/health") as nginx:
        agents = (tools.claude_code, tools.codex, tools.opencode, tools.qwen_code)
        tasks = [start_task(tool, nginx.url, tmp_path) for tool in agents]
        await eventually(lambda: len(turns["main"]) == len(agents), timeout_s=300)
        first_turns = list(turns["main"])
        await asyncio.sleep(HOLD_S)
        engine.resume()
        assert all(script.DONE in printed for printed in await asyncio.gather(*tasks))
    for turn in first_turns:
        print(f"{turn.http.headers['User-Agent']}: {turn.record.ending} after {turn.record.wait_s:.0f} s")
    assert all(turn.record.wait_s > HOLD_S for turn in first_turns)
    assert {context.record.ending for role in ("main", "sub") for context in turns[role]} == {"completed"}
    assert sum(not turn.has_tool_results for turn in turns["main"].values()) == len(agents)
