"""Several gates' limits on one real Valkey, without HTTP."""

import asyncio
import logging
import time
from itertools import count

import pytest
import trustme

from kvgate.check.config_checks import limit_store
from kvgate.limits.settings import LimitSettings
from kvgate.telemetry.record import RequestRecord
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.request import Limits, Outcome, Tenant, Usage
from tests.support.gate import eventually
from tests.support.vllm import free_port

pytestmark = pytest.mark.system

ONE_PLACE = Tenant("team", limits=Limits(max_concurrent=1))
FIVE_A_MINUTE = Tenant("team", limits=Limits(requests_per_minute=5))
_tickets = count()


async def passes(gate, tenant, ticket=None):
    return not (await gate.enter_request(ticket or next(_tickets), tenant, observing=False)).refusal


async def how_many_pass(gates, tenant, each):
    return sum(await asyncio.gather(*(passes(gate, tenant) for _ in range(each) for gate in gates)))


async def reported(gate):
    """Reports go in order, so a later request's verdict comes after all that the gate had to say."""
    await passes(gate, Tenant("another", limits=Limits(requests_per_minute=1)))


async def enter_tokens(gate, ticket, tenant, prompt_tokens):
    assert await passes(gate, tenant, ticket)
    return await gate.enter_tokens(ticket, Cost([Prompt(prompt_tokens)], 0), observing=False)


@pytest.mark.parametrize("limits", [Limits(max_concurrent=5), Limits(requests_per_minute=5)])
async def test_a_burst_over_three_gates_gets_the_limit_exactly(join, limits):
    gates = [await join() for _ in range(3)]
    assert await how_many_pass(gates, Tenant("team", limits=limits), 50) == 5
    assert await how_many_pass(gates, Tenant("other", limits=limits), 1) == 3


async def test_a_new_url_of_the_same_store_counts_no_place_twice(join, valkey):
    gate, tenant = await join(), Tenant("team", limits=Limits(max_concurrent=2))
    assert await passes(gate, tenant, "held")
    await gate.configure(LimitSettings(f"{valkey.url}/0"))
    assert await passes(gate, tenant)


async def test_a_place_that_one_gate_frees_is_free_at_another(join):
    first, second = await join(), await join()
    assert await passes(first, ONE_PLACE, "held")
    assert not await passes(second, ONE_PLACE)
    first.leave("held", None)
    await reported(first)
    assert await passes(second, ONE_PLACE)


@pytest.mark.parametrize("turns", range(1, 6))
@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_a_request_that_leaves_while_it_enters_holds_nothing(join, turns, is_cancelled):
    first, second = await join(), await join()
    entering = asyncio.create_task(passes(first, ONE_PLACE, "gone"))
    for _ in range(turns):
        await asyncio.sleep(0)
    if is_cancelled:
        entering.cancel()
    first.leave("gone", None)
    await reported(first)
    await reported(first)
    assert await passes(second, ONE_PLACE)


async def test_tokens_are_set_aside_and_settled_for_every_gate(join):
    tenant = Tenant("team", limits=Limits(requests_per_minute=3, tokens_per_minute=1000))
    first, second = await join(), await join()
    assert not (await enter_tokens(first, "large", tenant, 900)).refusal
    refused = await enter_tokens(second, "early", tenant, 900)
    assert refused.refusal.reason == "token_rate_limit"
    assert refused.headers["x-ratelimit-remaining-requests"] == "2"

    first.leave("large", RequestRecord("", "", outcome=Outcome.COMPLETED, usage=Usage(50, 10)))
    await reported(first)
    await reported(second)
    passed = await enter_tokens(first, "late", tenant, 900)
    assert (passed.refusal, passed.headers["x-ratelimit-remaining-requests"]) == (None, "1")
    assert (await enter_tokens(second, "last", tenant, 900)).refusal


async def test_an_allowance_comes_back_at_the_time_given(join):
    tenant = Tenant("team", limits=Limits(tokens_per_minute=60_000))
    first, second = await join(), await join()
    await enter_tokens(first, "all", tenant, 60_000)
    await asyncio.sleep((await enter_tokens(second, "early", tenant, 2000)).refusal.retry_after_s + 0.01)
    assert not (await enter_tokens(second, "due", tenant, 2000)).refusal


async def test_a_gate_that_stops_reports_its_last_requests(join):
    first, second = await join(), await join()
    await passes(first, ONE_PLACE, "last")
    first.leave("last", None)
    await first.close()
    assert await passes(second, ONE_PLACE)


async def test_a_long_request_keeps_its_place_beyond_one_lease(join, monkeypatch):
    monkeypatch.setattr("kvgate.limits.store.LEASE_S", 2)
    monkeypatch.setattr("kvgate.limits.sharing._HEARTBEAT_S", 0.05)
    first, second = await join(), await join()
    await passes(first, ONE_PLACE)
    await asyncio.sleep(2.5)
    assert not await passes(second, ONE_PLACE)


async def test_a_store_that_comes_back_empty_is_told_what_was_used(join, valkey, caplog):
    gate = await join()
    assert await how_many_pass([gate], FIVE_A_MINUTE, 2) == 2
    await valkey.stop()
    assert await how_many_pass([gate], FIVE_A_MINUTE, 2) == 2
    assert not gate.store_is_up()
    await valkey.start()
    await eventually(gate.store_is_up)
    assert await how_many_pass([await join()], FIVE_A_MINUTE, 5) == 1
    assert [line.levelno for line in caplog.records if line.levelno > logging.INFO] == [logging.WARNING]


async def test_a_frozen_store_is_waited_for_once(join, valkey, monkeypatch):
    first, second = await join(), await join()
    await passes(second, ONE_PLACE)
    assert not await passes(first, ONE_PLACE)
    valkey.freeze()
    with monkeypatch.context() as impatient:
        impatient.setattr("kvgate.limits.store.TIMEOUT_S", 0.05)
        assert await how_many_pass([first], ONE_PLACE, 3) == 1
    with pytest.raises(StopIteration):  # It has its verdict without one turn of the event loop.
        passes(first, ONE_PLACE).send(None)
    valkey.thaw()
    await eventually(first.store_is_up)
    assert await how_many_pass([await join()], Tenant("team", limits=Limits(max_concurrent=3)), 3) == 1


async def test_a_stall_of_the_gates_own_is_not_held_against_the_store(join, monkeypatch):
    gate = await join()
    monkeypatch.setattr("kvgate.limits.store.TIMEOUT_S", 1)
    entering = asyncio.create_task(passes(gate, ONE_PLACE))
    for _ in range(3):
        await asyncio.sleep(0)
    time.sleep(1.1)  # noqa: ASYNC251
    assert await entering
    assert gate.store_is_up()


async def test_a_reload_adds_and_removes_the_store_and_forgives_nothing(join, valkey):
    gate = await join(None)
    assert await how_many_pass([gate], FIVE_A_MINUTE, 3) == 3
    await gate.configure(LimitSettings(valkey.url))
    assert await how_many_pass([await join()], FIVE_A_MINUTE, 5) == 2
    assert await how_many_pass([gate], Tenant("team", limits=Limits(requests_per_minute=6)), 5) == 1
    await gate.configure(LimitSettings())
    assert not await passes(gate, FIVE_A_MINUTE)
    assert gate.store_is_up() is None


@pytest.mark.parametrize(
    ("flags", "level", "said"),
    [
        (["--requirepass", "hunter2/@"], "ok", "answers"),
        (["--requirepass", "other"], "failed", "another user or password"),
        (["--rename-command", "AUTH", ""], "failed", "is down"),
        (["--requirepass", "hunter2/@", "--maxmemory", "1"], "failed", "out of memory"),
        (["--user", "default", "on", ">hunter2/@", "~kvgate:limits:*", "+@all"], "ok", "answers"),
        (["--user", "default", "on", ">hunter2/@", "~other", "+@all"], "failed", "may not run scripts"),
        (None, "failed", "connection failed"),
    ],
)
async def test_check_and_the_log_say_what_is_wrong_and_never_the_password(
    join, valkey, caplog, flags, level, said
):
    caplog.set_level(logging.DEBUG)
    await valkey.stop()
    if flags:
        await valkey.start(*flags)
    url = f"redis://:hunter2%2F%40@127.0.0.1:{valkey.port}/1"
    finding = await limit_store(LimitSettings(url))
    assert (finding.level, said in finding.message) == (level, True)
    assert (await join(url)).store_is_up() == (level == "ok")
    assert f"redis://127.0.0.1:{valkey.port}/1" in caplog.text
    assert "hunter2" not in f"{finding}{caplog.text}"


async def test_tls_needs_a_certificate_that_the_gate_trusts(valkey, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        own := tmp_path / "own.pem"
    )
    await valkey.stop()
    await valkey.start(
        "--tls-port", port, "--tls-cert-file", own, "--tls-key-file", own, "--tls-auth-clients", "no"
    )
    url = f"rediss://127.0.0.1:{port}"
    assert "certificate verify failed" in (await limit_store(LimitSettings(url))).message
    assert (await limit_store(LimitSettings(f"{url}?ssl_ca_certs={trusted}"))).level == "ok"
