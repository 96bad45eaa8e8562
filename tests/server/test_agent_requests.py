"""What the scheduler is told of a request from an agent tool, or from a disaggregating router."""

import json

import pytest

from tests.backends import servers
from tests.server.client import CHAT, begin, chat, generations, hog, ids, is_dry_run, queued, send
from tests.support.gate import eventually

ASKED = {"role": "user", "content": "Fix the build"}
REMOTE_PREFILL = {"do_remote_prefill": True, "remote_block_ids": [1, 2]}


@pytest.fixture
def submitted(gate, engine):
    async def submit(path, body, headers=None):
        engine.pause()
        sending = begin(gate, path, body, headers=headers)
        await eventually(lambda: gate.driver.senders)
        (request,) = gate.driver.senders
        engine.resume()
        await sending
        return request

    return submit


@pytest.mark.parametrize(
    ("headers", "fields", "names"),
    [
        ({"X-Claude-Code-Session-Id": "s", "x-claude-code-agent-id": "a"}, {}, "sa"),
        ({}, {"metadata": {"user_id": json.dumps({"device_id": "d", "session_id": "s"})}}, "s"),
        ({}, {"metadata": {"user_id": "user_d_account__session_s"}}, "s"),
        ({}, {"metadata": {"user_id": "someone"}}, ""),
        (
            {"session-id": "s", "thread-id": "t", "x-codex-parent-thread-id": "p"},
            {"prompt_cache_key": "s"},
            "spt",
        ),
        ({"x-session-id": "s", "x-session-affinity": "s", "x-parent-session-id": "p"}, {}, "ps"),
        ({}, {"session_id": "s", "prompt_cache_key": "k", "padding": [0] * 200_000}, "sk"),
        ({"x-session-id": ""}, {"session_id": 7, "prompt_cache_key": ["s"], "metadata": "m"}, ""),
    ],
    ids=[
        "Claude Code",
        "its field",
        "its older field",
        "a user",
        "Codex",
        "opencode",
        "in a worker",
        "not text",
    ],
)
async def test_every_id_of_a_session_and_its_parent_is_read(submitted, headers, fields, names):
    assert (await submitted(CHAT, chat(**fields), headers)).session_ids == tuple(map(hash, names))


@pytest.mark.parametrize(
    ("path", "key", "call", "result"),
    [
        (
            CHAT,
            "messages",
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "ls", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "src"},
        ),
        (
            "/v1/messages",
            "messages",
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "ls", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "src"}]},
        ),
        (
            "/v1/responses",
            "input",
            {"type": "function_call", "call_id": "1", "name": "ls", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "src"},
        ),
    ],
)
async def test_a_history_with_a_tools_result_is_marked(submitted, path, key, call, result):
    assert not (await submitted(path, {key: [ASKED], "max_tokens": 4})).has_tool_results
    assert (await submitted(path, {key: [ASKED, call, result], "max_tokens": 4})).has_tool_results


async def test_a_disaggregated_request_has_no_dry_run_and_no_prefix(start_full_gate):
    gate, engine, running = await start_full_gate()
    waiting = begin(gate, body=hog(prompt=ids(1000), kv_transfer_params=REMOTE_PREFILL))
    await eventually(lambda: queued(gate))
    cost = list(gate.driver.senders)[-1].cost
    running.cancel()
    engine.resume()
    assert (await waiting).status == 200
    assert (cost.sliceable, cost.prompts[0].block_hashes) == (False, ())
    assert [is_dry_run(seen) for seen in engine.requests if b"remote_block_ids" in seen.body] == [False]


async def test_a_remote_prefill_is_refused_before_its_lease_ends(start_full_gate, monkeypatch):
    monkeypatch.setattr("kvgate.worker.deadline._REMOTE_PREFILL_WAIT_S", 0.05)
    gate, engine, _ = await start_full_gate()
    answer = await send(gate, body=hog(kv_transfer_params=REMOTE_PREFILL))
    assert (answer.status, answer.code, queued(gate), len(generations(engine))) == (
        429,
        "queue_timeout",
        0,
        1,
    )


async def test_a_message_is_priced_as_sglang_builds_its_prompt(start_gate):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    thought = [{"type": "thinking", "thinking": " hm" * 6000}]
    messages = [ASKED, {"role": "assistant", "content": thought}, ASKED]
    async with servers.sglang() as stub:
        stub.pages["/v1/messages"] = stub.pages["/v1/completions"]
        gate = await start_gate(stub)
        await send(gate, "/v1/messages", {"system": system, "messages": messages, "max_tokens": 4})
        (record,) = gate.records
        await eventually(lambda: record.cost.exact)
    counted = stub.bodies("/tokenize")[-1]["messages"]
    assert counted[0]["content"] == "x-anthropic-billing-header: cch=1;\nBe brief."
    assert (record.cost.prompt_tokens > 6000, record.cost.sliceable) == (True, False)
