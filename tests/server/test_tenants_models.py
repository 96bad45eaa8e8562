"""A tenant that may use only some models cannot see or reach another by any route."""

import pytest

from tests.server.client import completion, get, send

KEY = {"Authorization": "Bearer a-key-of-the-team"}


@pytest.fixture
async def gate(start_engine, start_gate):
    engine = await start_engine(adapters=["ours", "theirs"])
    tenants = {"team": {"key_env": "KEYS", "models": ["simulated", "ours"]}}
    return await start_gate(engine, tenants=tenants, environ={"KEYS": "a-key-of-the-team"})


async def test_only_its_own_are_listed_and_described(gate):
    listed = (await get(gate, "/v1/models", headers=KEY)).json["data"]
    assert [card["id"] for card in listed] == ["simulated", "ours"]
    assert (await get(gate, "/v1/models/ours", headers=KEY)).status == 200
    assert (await get(gate, "/v1/models/theirs", headers=KEY)).code == "model_not_found"


async def test_a_route_that_is_not_priced_is_checked_too(gate):
    bodies = [{"prompt": "a"} | named for named in ({}, {"model": "ours"}, {"model": "theirs"})]
    assert [(await send(gate, "/tokenize", body, headers=KEY)).status for body in bodies] == [200, 200, 404]


@pytest.mark.parametrize(("adapter", "status"), [("ours", 200), ("theirs", 404)])
async def test_an_adapter_that_is_named_beside_the_model(gate, adapter, status):
    answers = [
        await send(gate, body=completion(lora_path=adapter), headers=KEY),
        await send(gate, body=completion(lora_path=[None, adapter]), headers=KEY),
        await send(gate, headers=KEY | {"X-Amzn-SageMaker-Adapter-Identifier": adapter}),
    ]
    assert [answer.status for answer in answers] == [status] * 3
