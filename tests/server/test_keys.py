"""Keys that pass through to the backend, and keys that the gate holds."""

import logging
import ssl
from types import SimpleNamespace

import aiohttp
import pytest
import trustme

from kvgate.config.errors import ConfigError
from kvgate.config.server import TenantSettings
from kvgate.protocol.errors import GateError
from kvgate.worker.keys import Accounts, BackendKeys
from kvgate_policies.request import Priority, Tenant
from tests.server.client import begin, completion, generations, get, head, raw, send
from tests.support.gate import eventually, gate_config

ENVIRON = {"ACME_KEYS": "acme-1 acme-2", "LAB_KEY": "lab-1"}
TENANTS = {
    "acme": {"key_env": "ACME_KEYS", "weight": 3},
    "lab": {"key_env": "LAB_KEY", "max_priority": "batch", "pool_share": 0.5},
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def key_checks(engine, key):
    return [seen for seen in engine.requests if seen.headers.get("Authorization") == f"Bearer {key}"]


@pytest.fixture
async def locked(start_engine):
    return await start_engine(api_key="engine-secret")


@pytest.fixture
async def holding_gate(start_gate, locked):
    return await start_gate(locked, tenants=TENANTS, environ=ENVIRON, backend_api_key="engine-secret")


@pytest.mark.parametrize("own_key", [None, "engine-secret"])
async def test_a_stranger_reaches_neither_queue_nor_tokenizer(start_gate, locked, own_key):
    gate = await start_gate(locked, backend_api_key=own_key)
    for _ in range(2):
        for headers in ({}, bearer("wrong"), {"x-api-key": "engine-secret"}):
            for path in ("/v1/completions", "/tokenize", "/score"):
                answer = await send(gate, path, headers=headers)
                assert (answer.status, answer.code) == (401, "invalid_api_key")
            assert (await get(gate, "/v1/models", headers=headers)).status == 401
        assert not [seen for seen in locked.requests if b"Hello" in seen.body]
        assert (await send(gate, body=completion(prompt=[1]), headers=bearer("engine-secret"))).status == 200
        assert len(key_checks(locked, "wrong")) <= 1
        locked.requests.clear()


async def test_a_key_for_one_model_is_no_key_for_another(start_engine, start_gate):
    free, paid = await start_engine(model="free"), await start_engine(model="paid", api_key="k")
    gate = await start_gate(free, {"url": paid.url, "api_key": "k"})
    assert (await send(gate, body=completion(model="free"))).status == 200
    for path in ("/v1/completions", "/tokenize"):
        assert (await send(gate, path, completion(model="paid"))).status == 401
    assert not [seen for seen in paid.requests if seen.method == "POST"]
    assert (await send(gate, body=completion(model="paid"), headers=bearer("k"))).status == 200


@pytest.mark.also_with_workers
async def test_a_borrowed_key_reaches_replicas_and_no_other_backend(start_engine, start_gate):
    first, replica = [await start_engine(model="one", api_key="k1") for _ in range(2)]
    other = await start_engine(model="other", api_key="k2")
    gate = await start_gate(first, replica, other)
    assert (await send(gate, body=completion(model="one"), headers=bearer("k1"))).status == 200
    await gate.fleet.refresh_models()
    assert [backend.view().awaits_key for backend in gate.fleet.configured] == [False, False, True]
    assert not key_checks(other, "k1")
    assert (await send(gate, body=completion(model="other"), headers=bearer("k2"))).status == 200


async def test_the_model_list_holds_only_what_the_key_opens(start_engine, start_gate):
    gate = await start_gate(await start_engine(model="free"), await start_engine(model="paid", api_key="k"))
    for headers, names in ((bearer("k"), ["free", "paid"]), (bearer("wrong"), ["free"]), ({}, ["free"])):
        assert [card["id"] for card in (await get(gate, "/v1/models", headers=headers)).json["data"]] == names


async def test_held_keys_are_checked_before_the_body_is_read(holding_gate):
    for key in ("", "acme", "acme-1 acme-2", "engine-secret"):
        async with raw(holding_gate, head(1000, "/v1/completions", f"x-api-key: {key}")) as (reader, _):
            assert (await reader.readline()).startswith(b"HTTP/1.1 401")
    assert (await get(holding_gate, "/ready")).status == 200


@pytest.mark.parametrize("headers", [bearer("acme-1"), {"x-api-key": "acme-2"}])
async def test_a_held_key_is_swapped_for_the_backends(holding_gate, locked, headers):
    assert (await send(holding_gate, headers=headers)).status == 200
    assert holding_gate.records[0].tenant == "acme"
    assert not [seen for seen in locked.requests if "acme-" in str(seen.headers)]


async def test_nothing_claims_more_than_a_held_key_allows(holding_gate, locked):
    await send(holding_gate, headers=bearer("acme-1") | {"x-priority": "batch"})
    as_batch = generations(locked)[-1].headers["x-vllm-priority"]
    locked.pause()
    claims = {"x-tenant": "acme", "x-priority": "interactive", "x-vllm-priority": "-9"}
    request = begin(holding_gate, body=completion(priority=-9), headers=bearer("lab-1") | claims)
    await locked.until(lambda: locked.waiting)

    (admitted,) = holding_gate.driver.senders
    assert (admitted.tenant[:3], admitted.priority) == (("lab", 1.0, 0.5), Priority.BATCH)
    assert generations(locked)[-1].headers.getall("x-vllm-priority") == [as_batch]
    assert generations(locked)[-1].json == completion(priority=0)
    locked.resume()
    assert (await request).status == 200


async def test_no_key_is_ever_shown(start_gate, locked, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    log = {"file": str(tmp_path / "log")}
    gate = await start_gate(
        locked, tenants=TENANTS, environ=ENVIRON, backend_api_key="engine-secret", log=log
    )
    answers = [await send(gate, headers=bearer(key)) for key in ("acme-1", "acme-wrong")]
    answers += [await get(gate.admin_url, path) for path in ("/status", "/metrics")]
    await eventually(lambda: (tmp_path / "log").read_text().count("\n") == 2)

    shown = caplog.text + (tmp_path / "log").read_text() + repr(answers)
    assert not [key for key in ("engine-secret", "acme-1", "acme-wrong") if key in shown]


async def test_a_reload_rotates_and_revokes_keys(start_gate, engine, tmp_path):
    keys = tmp_path / "keys"
    tenants = {"acme": {"key_file": str(keys)}}

    async def statuses():
        return [(await send(gate, headers=bearer(key))).status for key in ("old", "new", "")]

    keys.write_text("# for the web app\nold\n")
    gate = await start_gate(engine, tenants=tenants)
    assert await statuses() == [200, 401, 401]
    for text, expected in (("\ufeffnew\r\n", [401, 200, 401]), ("", [401, 401, 401])):
        keys.write_text(text)
        await gate.reload(gate_config(engine, tenants=tenants))
        assert await statuses() == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        ("secret".encode("utf-16"), "not UTF-8"),
        ("secret".encode("utf-16-le"), "printable ASCII"),
        (b"secret  # mine", "one key on each line"),
        (b"lab-1", "lab has too"),
    ],
)
def test_a_bad_key_file_is_named_but_not_quoted(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "keys").write_bytes(content)
    tenants = {
        "lab": TenantSettings(key_env="LAB_KEY"),
        "acme": TenantSettings(key_file=str(tmp_path / "keys")),
    }
    with pytest.raises(ConfigError, match=rf"tenants\.acme.*{cause}") as caught:
        Accounts(tenants, ENVIRON)
    assert "secret" not in str(caught.value)


def test_an_unset_key_variable_stops_the_start():
    with pytest.raises(ConfigError, match=r"tenants\.lab\.key_env"):
        Accounts({"lab": TenantSettings(key_env="LAB_KEY")}, {})


def test_tenants_without_keys_give_weights_to_the_header():
    accounts = Accounts({"acme": TenantSettings(weight=3)}, {})
    assert accounts.identify({"x-tenant": "acme"}).tenant == Tenant("acme", 3)
    assert accounts.identify({"x-tenant": "other"}).tenant == Tenant("other")
    assert accounts.identify({}).tenant == Tenant()


async def test_a_flood_of_wrong_keys_does_not_push_out_a_right_one():
    class Backend:
        name, up, view, asked = "backend", True, SimpleNamespace(wants_key=True), 0

        async def accepts(self, authorization):
            self.asked += authorization == "right"
            return authorization == "right"

    keys, backend = BackendKeys(), Backend()
    await keys.require("right", [backend])
    for index in range(11_000):
        with pytest.raises(GateError):
            await keys.require(str(index), [backend])
    await keys.require("right", [backend])
    assert backend.asked == 1


async def test_tls_both_ways_with_a_certificate_that_reloads(start_engine, start_gate, tmp_path):
    def issue():
        authority, trusting = trustme.CA(), ssl.create_default_context()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "gate.pem")
        authority.configure_trust(trusting)
        return authority, trusting

    authority, trusting = issue()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    engine_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(engine_tls)
    backend = {"url": (await start_engine(ssl=engine_tls)).url, "ca_file": str(tmp_path / "ca.pem")}
    server = {"tls_cert_file": str(tmp_path / "gate.pem")}
    gate = await start_gate(backend, server=server)
    assert gate.url.startswith("https://")
    assert (await send(gate, body=completion(stream=True), ssl=trusting)).events[-1] == "[DONE]"

    _, trusting_the_new = issue()
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        await send(gate, ssl=trusting_the_new)
    assert await gate.reload(gate_config(backend, server=server)) == []
    assert (await send(gate, ssl=trusting_the_new)).status == 200


@pytest.mark.parametrize("own_keys", [True, False])
async def test_a_key_reaches_only_backends_of_the_model_that_it_asks_for(start_engine, start_gate, own_keys):
    engines = {name: await start_engine(model=name, api_key=f"key-{name}") for name in "ab"}
    gate = await start_gate(
        *({"url": each.url, "api_key": each.api_key if own_keys else None} for each in engines.values())
    )
    for path in ("/v1/completions", "/tokenize"):
        assert (await send(gate, path, completion(model="b"), headers=bearer("key-b"))).status == 200
        assert (await send(gate, path, completion(model="b"), headers=bearer("wrong"))).status == 401
        if own_keys:
            assert (await send(gate, path, completion(model="c"), headers=bearer("key-b"))).status == 404
    assert (await get(gate, "/v1/models/b", headers=bearer("key-b"))).status == 200
    assert not key_checks(engines["a"], "key-b") + key_checks(engines["a"], "wrong")
