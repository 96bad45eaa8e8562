"""A web page can read the gate's own replies just where it could read the engine's."""

import pytest

from tests.backends import servers
from tests.server.client import COMPLETIONS, get, send

ALLOWED = "http://allowed.example"
GRANT = "Access-Control-Allow-Origin"


class WithCors(servers.Stub):
    async def _handle(self, request):
        if request.method == "OPTIONS":
            request = request.clone(rel_url="/health")
        response = await super()._handle(request)
        if request.headers.get("Origin") == ALLOWED:
            response.headers[GRANT] = ALLOWED
        return response


@pytest.fixture
async def gate(start_gate):
    async with WithCors(servers.sglang().pages) as one, WithCors(servers.sglang().pages) as other:
        yield await start_gate(one, other)


@pytest.mark.parametrize(("origin", "granted"), [(ALLOWED, ALLOWED), ("http://other.example", None)])
async def test_the_merged_model_list(gate, origin, granted):
    answer = await get(gate, "/v1/models", headers={"Origin": origin})
    assert (answer.status, answer.headers.get(GRANT)) == (200, granted)


@pytest.mark.parametrize(("origin", "granted"), [(ALLOWED, ALLOWED), ("http://other.example", None)])
async def test_a_refusal(gate, origin, granted):
    await send(gate, method="OPTIONS", headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
    answer = await send(gate, COMPLETIONS, b"{", headers={"Origin": origin})
    assert (answer.code, answer.headers.get(GRANT)) == ("invalid_json", granted)
