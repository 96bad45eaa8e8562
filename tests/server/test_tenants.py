"""Limits, models and refusals as a tenant sees them, and what the operator's log says of them."""

import hashlib
import json
import re
from dataclasses import replace

import anthropic
import pytest

from kvgate.telemetry.log import LineFormat
from kvgate_policies.request import Priority
from tests.server.client import CHAT, begin, chat, completion, generations, hog, ids, queued, send
from tests.support.gate import eventually, gate_config

KEYS = {"TEAM_KEYS": "first second", "OTHER_KEYS": "other"}
FIRST, SECOND, OTHER = ({"Authorization": f"Bearer {key}"} for key in ("first", "second", "other"))


def tenants(**team):
    return {"team": {"key_env": "TEAM_KEYS", **team}, "others": {"key_env": "OTHER_KEYS"}}


async def line(gate, number):
    await eventually(lambda: len(gate.records) > number)
    return json.loads(LineFormat().line(replace(gate.records[number], arrived_at=1_798_380_119.5), None))


@pytest.mark.also_with_workers
async def test_a_rate_is_shared_by_a_tenants_keys_and_outlasts_a_reload(start_gate, engine):
    gate = await start_gate(engine, environ=KEYS, tenants=tenants(requests_per_minute=2))
    assert (await send(gate, headers=FIRST)).headers["x-ratelimit-remaining-requests"] == "1"
    assert (await send(gate, headers=SECOND)).status == 200
    await gate.reload(gate_config(engine, tenants=tenants(requests_per_minute=2)))
    refused = await send(gate, headers=FIRST | {"x-session-id": "task"})
    assert (refused.status, refused.code, len(generations(engine))) == (429, "request_rate_limit", 2)
    assert (await line(gate, 2))["session_id"] == hashlib.sha256(b"task").hexdigest()[:12]
    assert 20 < int(refused.headers["Retry-After"]) <= 30
    assert refused.headers["x-ratelimit-limit-requests"] == "2"
    assert re.fullmatch(r"[56]\d(\.\d+)?s", refused.headers["x-ratelimit-reset-requests"])
    assert "x-ratelimit-limit-requests" not in (await send(gate, headers=OTHER)).headers

    labels = {"tenant": "team", "model": "simulated", "code": "request_rate_limit"}
    assert gate.telemetry.registry.get_sample_value("kvgate_tenant_refusals_total", labels) == 1
    assert gate.records[2].was_on_time() is None
    await gate.reload(gate_config(engine, tenants=tenants(requests_per_minute=600)))
    assert (await send(gate, headers=FIRST)).status == 200


@pytest.mark.also_with_workers
async def test_a_place_is_given_back_when_its_client_hangs_up(start_gate, engine):
    gate = await start_gate(engine, environ=KEYS, tenants=tenants(max_concurrent=1))
    engine.pause()
    running = begin(gate, body=hog(), headers=FIRST)
    await engine.until(lambda: engine.waiting == 1)
    assert (await send(gate, headers=SECOND)).code == "concurrency_limit"
    running.cancel()
    await eventually(lambda: len(gate.records) == 2)
    engine.resume()
    assert (await send(gate, headers=SECOND)).status == 200


@pytest.mark.also_with_workers
async def test_a_debt_of_tokens_is_told_in_full(start_gate, engine):
    gate = await start_gate(engine, environ=KEYS, tenants=tenants(tokens_per_minute=600))
    assert (await send(gate, body=completion(200, ids(1600)), headers=FIRST)).status == 200
    refused = await send(gate, headers=FIRST)
    assert (refused.code, refused.headers["x-ratelimit-remaining-tokens"]) == ("token_rate_limit", "0")
    assert (refused.headers["Retry-After"], refused.headers["Retry-After-Ms"]) == ("60", "60000")


async def test_a_tenants_balance_shows_its_own_cache_hits_and_not_anothers(start_gate, engine):
    gate = await start_gate(engine, environ=KEYS, tenants=tenants(tokens_per_minute=12_000))
    body = completion(1, ids(3201))
    await send(gate, body=body, headers=OTHER)
    replies = [await send(gate, body=body, headers=FIRST) for _ in range(3)]
    remaining = [int(reply.headers["x-ratelimit-remaining-tokens"]) for reply in replies]
    assert remaining == pytest.approx([8800] * 3, abs=900)


async def test_observe_reports_a_limit_and_does_not_enforce_it(start_gate, engine):
    gate = await start_gate(engine, environ=KEYS, policy="observe", tenants=tenants(requests_per_minute=1))
    await send(gate, headers=FIRST)
    reply = await send(gate, headers=FIRST)
    assert (reply.status, reply.headers["x-kvgate-would"]) == (200, "request_rate_limit")


async def test_a_tenants_default_class_yields_to_the_header_within_its_highest(start_gate, engine):
    team = tenants(default_priority="interactive", max_priority="standard")
    gate = await start_gate(engine, environ=KEYS, tenants=team)
    await send(gate, headers=FIRST)
    await send(gate, headers=FIRST | {"x-priority": "batch"})
    await gate.reload(gate_config(engine, tenants=tenants(default_priority="interactive")))
    await send(gate, headers=FIRST)
    await eventually(lambda: len(gate.records) == 3)
    assert [each.priority for each in gate.records] == [
        Priority.STANDARD,
        Priority.BATCH,
        Priority.INTERACTIVE,
    ]


async def test_the_log_names_a_key_without_holding_it(start_gate, engine):
    gate = await start_gate(engine, environ=KEYS, tenants=tenants())
    await send(gate, headers=SECOND)
    logged = await line(gate, 0)
    assert logged["key_id"] == hashlib.sha256(b"second").hexdigest()[:12]
    assert "second" not in json.dumps(logged)


@pytest.mark.also_with_workers
async def test_a_refusals_line_says_why_and_the_client_is_told_nothing_of_others(start_full_gate):
    gate, _, _ = await start_full_gate(classes={"interactive": {"slo": {"ttft_s": 0.3}}})
    waiting = begin(gate, body=hog(), headers={"x-priority": "batch"})
    await eventually(lambda: queued(gate) == 1)
    refused = await send(gate, body=hog(), headers={"x-priority": "interactive"})
    logged = await line(gate, 0)
    waiting.cancel()
    assert (logged["code"], logged["ttft_slo_s"]) == ("deadline_unreachable", 0.3)
    assert logged["time"] == "2026-12-27T14:01:59.500+00:00"
    assert (logged["queued_ahead"], logged["running"]) == (0, 1)
    assert logged["pool_usage"] > 0
    assert logged["predicted_wait_s"] >= 0
    assert logged["retry_after_s"] == pytest.approx(int(refused.headers["Retry-After-Ms"]) / 1e3, abs=0.002)
    assert set(refused.json["error"]["figures"]) == {"waited_s", "deadline_s"}


async def test_the_javascript_sdks_timeout_is_honoured(start_full_gate):
    gate, _, _ = await start_full_gate()
    assert (await send(gate, body=hog(), headers={"X-Stainless-Timeout": "1"})).code == "queue_timeout"


async def test_the_anthropic_sdk_has_the_request_id_of_a_refusal(start_gate, engine):
    gate = await start_gate(engine, environ=KEYS, tenants=tenants(models=["another"]))
    async with anthropic.AsyncAnthropic(base_url=gate.url, api_key="first") as client:
        with pytest.raises(anthropic.NotFoundError) as raised:
            await client.messages.create(model="simulated", **chat())
    assert raised.value.request_id == (await line(gate, 0))["request_id"]
    assert (await send(gate, CHAT, chat(), headers=FIRST)).status == 404


async def test_an_outage_gets_a_503_by_the_deadline(start_gate, engine):
    gate = await start_gate(engine, slo={"ttft_s": 1})
    await engine.stop()
    await eventually(lambda: not gate.fleet.ready)
    refused = await send(gate)
    assert (refused.status, refused.code) == (503, "no_backend")


@pytest.mark.also_with_workers
async def test_waiters_get_what_a_new_request_would_when_another_model_comes_up(start_gate, engine):
    gate = await start_gate(engine)
    await engine.stop()
    await eventually(lambda: not gate.fleet.ready)
    named, nameless = begin(gate, body=completion(model="simulated")), begin(gate)
    await eventually(lambda: queued(gate) == 2)
    engine.model = "another"
    await engine.start()
    assert ((await named).status, (await named).code) == (404, "model_not_found")
    assert (await nameless).json["model"] == "another"


async def test_rejected_prompts_are_neither_believed_cached_nor_timed(start_gate, engine):
    gate = await start_gate(engine)
    for seed in range(7):
        body = completion(prompt=ids(2500, seed), stream=True)
        rejected = [begin(gate, body=body | {"max_tokens": -1}) for _ in range(2)]
        assert [(await each).status for each in rejected] == [400, 400]
        assert (await send(gate, body=body)).status == 200
    await eventually(lambda: len(gate.records) == 21)
    assert [record.cached_tokens for record in gate.records if record.was_served] == [0] * 7
