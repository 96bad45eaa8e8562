"""The routes beside generation: uploads, information, and those that an operator opens."""

import asyncio

import msgspec
import pytest

from kvgate.routes.settings import RouteSettings
from tests.backends import servers
from tests.server.client import SMALL_CARD, begin, completion, generations, get, ids, send
from tests.support.gate import eventually, gate_config

MINE = {"pass_through": ["POST /v1/mine"]}


@pytest.fixture
async def stub():
    async with servers.sglang("right") as stub:
        stub.pages |= {"/v1/mine": stub.pages["/v1/completions"], "/model_info": {"is_generation": True}}
        yield stub


def keyed(key="right"):
    return {"headers": {"Authorization": f"Bearer {key}"}}


async def test_a_closed_route_names_the_key_that_opens_it(start_gate, stub):
    gate = await start_gate(stub)
    answer = await send(gate, "/v1/mine", **keyed())
    assert (answer.code, "routes.pass_through" in answer.json["error"]["message"]) == ("route_closed", True)

    await gate.reload(gate_config(stub, routes=MINE))
    assert (await send(gate, "/v1/mine", **keyed())).status == 200
    assert (await get(gate, "/v1/mine", **keyed())).code == "route_closed"


@pytest.mark.also_with_workers
async def test_an_opened_route_is_keyed_bounded_and_logged(start_gate, stub):
    gate = await start_gate(stub, routes=MINE | {"max_in_flight": 2}, server={"max_body_bytes": 4096})
    assert (await send(gate, "/v1/mine", **keyed("wrong"))).status == 401
    assert (await send(gate, "/v1/mine", b" " * 5000, **keyed())).status == 413
    stub.may_finish.clear()
    running = [begin(gate, "/v1/mine", **keyed()) for _ in range(2)]
    await eventually(lambda: stub.running == 2)
    busy = await send(gate, "/v1/mine", **keyed())
    assert (busy.status, busy.code, "Retry-After" in busy.headers) == (429, "route_busy", True)
    stub.may_finish.set()
    await asyncio.gather(*running)
    assert (await send(gate, "/v1/mine", **keyed())).status == 200
    assert [(each.route, each.status) for each in gate.records] == [
        ("pass_through", status) for status in (401, 413, 429, 200, 200, 200)
    ]


@pytest.mark.parametrize(
    "line",
    ["/v1/mine", "post /a", "POST /v1/*", "POST /a?b", "POST /v1/completions", "POST /v1/completions/"],
)
def test_only_an_exact_route_that_is_closed_can_be_opened(line):
    with pytest.raises(msgspec.ValidationError, match="pass_through"):
        msgspec.convert({"pass_through": [line]}, RouteSettings)


async def test_information_is_passed_on_but_not_what_can_hold_keys(start_gate, stub):
    gate = await start_gate(stub)
    assert (await get(gate, "/model_info", **keyed())).json == {"is_generation": True}
    assert (await get(gate, "/model_info")).status == 401
    assert (await get(gate, "/server_info", **keyed())).code == "route_closed"
    assert [(await send(gate, "/ping", b"", method=method)).status for method in ("GET", "POST")] == [
        200,
        200,
    ]


async def test_one_model_is_described(start_gate, stub):
    gate = await start_gate(stub)
    for spelling in ("org/model", "org%2Fmodel"):
        card = await get(gate, f"/v1/models/{spelling}", **keyed())
        assert card.json == stub.pages["/v1/models"]["data"][0]
    assert (await get(gate, "/v1/models/other", **keyed())).code == "model_not_found"
    assert (await get(gate, "/v1/models/org/model")).status == 401


@pytest.fixture
async def vllm():
    page = 'vllm:cache_config_info{engine="0",block_size="16",num_gpu_blocks="1000"} 1\n'
    async with servers.vllm(page) as stub:
        yield stub


@pytest.mark.also_with_workers
async def test_an_adapter_that_loads_on_demand_is_served(start_gate, vllm):
    async def resolve(stub, body):
        if body.get("model") != "tuned":
            return 404 if "model" in body else {"tokens": [1]}
        stub.pages["/v1/models"]["data"][1:] = [{"id": "tuned", "parent": servers.MODEL}]
        return {"tokens": [1]}

    vllm.pages["/tokenize"] = resolve
    gate = await start_gate(vllm)
    assert (await send(gate, body=completion(model="tuned"))).status == 200
    assert (await send(gate, body=completion(model="typo"))).code == "model_not_found"
    assert gate.records[0].model == "tuned"


async def test_a_name_that_vllm_takes_and_does_not_list_stands_for_its_model(start_gate, vllm):
    vllm.pages["/tokenize"] = {"tokens": [1]}
    gate = await start_gate(vllm)
    for _ in range(2):
        assert (await send(gate, body=completion(prompt=[1], model="gpt-4o"))).status == 200
    assert [record.model for record in gate.records] == [servers.MODEL] * 2
    assert [body["model"] for body in vllm.bodies("/v1/completions")] == ["gpt-4o"] * 2
    assert len(vllm.bodies("/tokenize")) == 1


async def test_the_parts_of_a_list_do_not_share_a_request_id(start_engine, start_gate):
    engine = await start_engine(SMALL_CARD, speed=2000)
    body = completion(6, [ids(500, seed) for seed in range(20)])
    answer = await send(await start_gate(engine), body=body, headers={"X-Request-Id": "mine"})
    sent = [seen.headers["x-request-id"] for seen in generations(engine)]
    assert len(set(sent)) == len(sent) > 2
    assert (answer.json["id"], answer.headers["x-request-id"]) == ("cmpl-mine", "mine")
