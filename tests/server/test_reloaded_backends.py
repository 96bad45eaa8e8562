"""What a reload does to the requests that go to a backend."""

import asyncio
import ssl

import pytest
import trustme

from tests.backends import servers
from tests.server.client import begin, send
from tests.support.gate import eventually, gate_config


async def test_pass_through_requests_are_spread_and_keep_a_backend_from_draining(start_gate, monkeypatch):
    monkeypatch.setattr("kvgate.backends.fleet.IDLE_INTERVAL_S", 0.01)
    settings = {"routes": {"pass_through": ["POST /mine"]}, "pricing": {"local_tokenizer": False}}
    async with servers.sglang() as leaving, servers.sglang() as staying:
        for stub in leaving, staying:
            stub.pages["/mine"] = stub.pages["/v1/completions"]
            stub.may_finish.clear()
        gate = await start_gate(leaving, staying, **settings)
        requests = [begin(gate, "/mine", {}) for _ in range(20)]
        await eventually(lambda: leaving.running + staying.running == 20)
        assert leaving.running == 10

        await gate.reload(gate_config(staying, **settings))
        await gate.fleet.configured[0].monitor.refresh()
        assert leaving.url in gate.fleet.backends
        for stub in leaving, staying:
            stub.may_finish.set()
        assert {answer.status for answer in await asyncio.gather(*requests)} == {200}
        await eventually(lambda: leaving.url not in gate.fleet.backends)


@pytest.mark.also_with_workers
async def test_a_ca_file_that_was_replaced_in_place_reaches_requests(start_engine, start_gate, tmp_path):
    engine_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)

    def change_authority():
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        authority.issue_cert("127.0.0.1").configure_cert(engine_tls)

    change_authority()
    engine = await start_engine(ssl=engine_tls)
    backend = {"url": engine.url, "ca_file": str(tmp_path / "ca.pem")}
    gate = await start_gate(backend)
    assert (await send(gate)).status == 200
    change_authority()
    await gate.reload(gate_config(backend))
    await engine.restart()
    assert (await send(gate)).status == 200

    (tmp_path / "ca.pem").unlink()  # With its backend, and nothing reads it again.
    await gate.reload(gate_config(await start_engine()))
    await gate.wait_ready()
    assert (await send(gate)).status == 200
