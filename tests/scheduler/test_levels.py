"""Chat, agents and batch on one engine, each with service levels of its own."""

from functools import partial

import pytest

from bench.compare import cases
from kvgate_loadtest.call import Call
from kvgate_loadtest.caller import Caller
from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.levels import Levels
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation import gate
from kvgate_loadtest.simulation.driver import simulate
from kvgate_loadtest.simulation.gate import Gate
from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Reason
from kvgate_policies.endpoint.levels import ProtectedLevels, slo_for
from kvgate_policies.request import Priority, Tenant
from kvgate_policies.settings import Classes, OwnLevels, Settings, Slo, SloOverrides
from tests.scheduler.rig import A, B, Rig, pool

INTERACTIVE, STANDARD, BATCH = Priority
AGENTS = Tenant("agents", slo=SloOverrides(ttft_s=120))
CHAT_LEVELS = Classes(interactive=OwnLevels(SloOverrides(ttft_s=2, tpot_s=0.1)))
SETTINGS = Settings(
    slo=Slo(ttft_s=5), models={"big": OwnLevels(SloOverrides(tpot_s=0.15, stall_s=3))}, classes=CHAT_LEVELS
)


@pytest.mark.parametrize(
    ("model", "priority", "tenant", "slo"),
    [
        ("other", STANDARD, Tenant(), Slo(5)),
        ("big", STANDARD, Tenant(), Slo(5, 0, 0.15, 3)),
        ("big", INTERACTIVE, Tenant(), Slo(2, 0, 0.1, 3)),
        ("big", INTERACTIVE, AGENTS, Slo(120, 0, 0.1, 3)),
        ("big", STANDARD, Tenant(slo=SloOverrides(ttft_s=None)), Slo(None, 0, 0.15, 3)),
        ("big", BATCH, Tenant(), Slo()),
        ("big", BATCH, AGENTS, Slo(120)),
    ],
)
def test_levels_resolve_key_by_key(model, priority, tenant, slo):
    assert slo_for(SETTINGS, model, priority, tenant) == slo


def test_a_level_is_protected_until_a_minute_of_other_traffic_has_gone_by_with_none_of_it_running():
    protected, running = (
        ProtectedLevels(SETTINGS, ["other"]),
        Rig(classes=CHAT_LEVELS).submit(1, priority=INTERACTIVE),
    )
    protected.note_arrival(Slo(), [], 3600)
    assert (protected.ttft_s, protected.tpot_s) == (2, 0.1)
    for now_s in range(3601, 3800):
        protected.note_arrival(Slo(120), [running], now_s)
    assert protected.ttft_s == 2
    for now_s in range(3800, 3870):
        protected.note_arrival(Slo(120), [], now_s)
    assert (protected.ttft_s, protected.tpot_s) == (120, None)
    protected.note_arrival(Slo(1), [], 3870)
    assert protected.ttft_s == 1


def test_a_reload_goes_on_protecting_the_levels_of_those_that_run():
    running = Rig().submit(1, tenant=Tenant(slo=SloOverrides(tpot_s=0.05)))
    assert ProtectedLevels(Settings(), ["m"], [running]).tpot_s == 0.05


def played(arrivals, settings=SETTINGS, card=None):
    run = Run("gate", settings.slo, levels=Levels(settings, [AGENTS]))
    front = partial(Gate, settings=settings, tenants=[AGENTS])
    simulate(sorted(arrivals, key=lambda each: each.at_s), run, [card or Card()], front)
    return run


@pytest.mark.parametrize("answer_tokens", [8, 100])
@pytest.mark.parametrize("at_s", [0, 0.6, 10.2])
def test_a_long_patient_prompt_and_a_chat_each_second_are_both_served(at_s, answer_tokens):
    chats = [Call(0.1 + second, 330, answer_tokens, priority=INTERACTIVE) for second in range(150)]
    run = played([*chats, Call(at_s, 24_000, 50, tenant="agents")])
    assert run.tenants["agents"].good == 1
    assert run.priorities[INTERACTIVE].good == 150


def test_a_patient_prompt_spends_nothing_that_chats_of_known_length_have_yet_to_earn(monkeypatch):
    monkeypatch.setattr(gate, "Cost", partial(Cost, min_tokens=100))
    chats = [Call(0.1 + second, 330, 100, max_tokens=100, priority=INTERACTIVE) for second in range(150)]
    run = played([*chats, Call(0, 24_000, 100, max_tokens=100, tenant="agents")])
    assert (run.tenants["agents"].good, run.priorities[INTERACTIVE].good) == (1, 150)


def test_a_tenants_tight_level_is_protected_from_a_patient_one_in_its_own_class():
    chats = [Call(0.1 + second, 330, 100) for second in range(120)]
    agents = [Call(5 + 10 * turn, 6000, 20, tenant="agents") for turn in range(10)]
    run = played([*chats, *agents], Settings(slo=Slo(ttft_s=2, tpot_s=0.1)))
    assert run.tenants["agents"].answered == 10
    assert run.tenants["default"].goodput >= 0.97


def test_a_chat_waits_out_well_under_half_its_deadline_for_a_patient_chunk():
    settings = Settings(classes=Classes(interactive=OwnLevels(SloOverrides(ttft_s=4))))
    chats = [Call(1.7 * turn, 330, 2, priority=INTERACTIVE) for turn in range(30)]
    run = played([*chats, Call(8, 30_000, 5), Call(9, 15_000, 5)], settings)
    assert max(run.priorities[INTERACTIVE].first_token_s.items) < 1.5


def test_agents_and_chats_are_both_served_where_one_slo_refused_the_agents():
    run = played([Call(4.0 * turn, 9000, 50, tenant="agents") for turn in range(29)])
    assert run.all.good == 29
    assert played([Call(4.0 * turn, 9000, 50) for turn in range(29)], Settings(slo=Slo(2))).all.good == 0


def chats_in_a_loop(until_s, callers=3, prompt_tokens=20, answer_tokens=10):
    calls = [[Call(0, prompt_tokens, answer_tokens + n % 7, priority=INTERACTIVE)] for n in range(20_000)]
    return [Caller(0.1 * n, calls, until_s) for n in range(callers)]


@pytest.mark.parametrize("settings", [Settings(), SETTINGS])
@pytest.mark.parametrize("prompt_tokens", [30_000, 35_700])
def test_a_batch_prompt_of_most_of_the_pool_starts_beside_chats_that_never_stop(settings, prompt_tokens):
    card, job = Card(pool_tokens=36_000, context_tokens=35_840), Call(5, prompt_tokens, 10, priority=BATCH)
    run = played([*chats_in_a_loop(400), job], settings, card)
    assert run.priorities[BATCH].answered == 1
    assert run.priorities[BATCH].first_token_s.items[0] < 240


def test_a_lower_class_is_not_starved_by_an_overload_above_it():
    arrivals = [*chats_in_a_loop(200, 80, 1500, 100), Call(5, 3000, 10, priority=BATCH)]
    assert played(arrivals, Settings()).priorities[BATCH].first_token_s.items[0] < 100


def test_a_tenants_small_requests_do_not_starve_its_big_one():
    rig, tenant = Rig(), Tenant("t", pool_share=0.3)
    first, big = rig.submit(300, 10, tenant=tenant), rig.submit(3000, 10, tenant=tenant)
    rig.wait(60)
    small = rig.submit(300, 10, tenant=tenant)
    rig.finish(first)
    assert (big in rig.started, small in rig.started) == (True, False)


def test_a_deadline_holds_in_an_outage_and_batch_waits_on():
    rig = Rig(slo=Slo(ttft_s=2))
    rig.scheduler.close_endpoint(A, 0)
    chat, job = rig.submit(100), rig.submit(100, priority=BATCH)
    rig.wait(1.5)
    assert not rig.refused
    assert 1.5 < rig.scheduler.wake_s < 2
    rig.wait(0.4)
    assert (rig.refused[chat].reason, job in rig.refused) == (Reason.NO_BACKEND, False)


def test_batch_has_a_deadline_if_it_is_given_one():
    rig = Rig(classes=Classes(batch=OwnLevels(SloOverrides(ttft_s=10))))
    rig.submit(6000, 300)
    job = rig.submit(6000, priority=BATCH)
    rig.wait(10)
    assert rig.refused[job].reason is Reason.DEADLINE
    assert "batch" not in rig.refused[job].message


def test_a_batch_backlog_does_not_lengthen_a_chats_retry_after():
    rig = Rig(slo=Slo(ttft_s=1))
    rig.submit(6000, 20)
    for _ in range(300):
        rig.submit(6000, 300, priority=BATCH)
    chat = rig.submit(3000)
    rig.wait(1)
    assert rig.refused[chat].retry_after_s < 3
    assert rig.refused[chat].congestion.queued_ahead == 0


def test_an_idle_model_does_not_hide_an_overloaded_one_and_an_adapter_shares_its_demand():
    rig = Rig({A: pool(models=frozenset({"m", "adapter"})), B: pool(models=frozenset({"idle"}))})
    for _ in range(30):
        rig.submit(6000, 100)
    report = rig.scheduler.report(rig.now_s)
    adapter, idle, busy = report.models
    assert report.demand_ratio == busy.demand_ratio == adapter.demand_ratio > 1
    assert (idle.demand_ratio, idle.queued_requests, busy.queued_requests) == (0, 0, 29)


@pytest.mark.parametrize(
    ("facts", "is_pressing"),
    [({}, True), ({"priority": BATCH}, False), ({"tenant": Tenant("t", pool_share=0.2)}, False)],
)
def test_only_a_wait_for_capacity_that_someone_minds_is_pressing(facts, is_pressing):
    rig = Rig()
    for _ in range(200):
        rig.submit(1000, 100, **facts)
    rig.wait(15)
    [model] = rig.scheduler.report(rig.now_s).models
    assert (model.demand_ratio > 1 and model.oldest_wait_s > 10) is is_pressing


def test_the_mixed_workload_keeps_chats_good_and_the_engine_busy():
    gate, bare = (cases.play(cases.Case("mixed", "small", front=front)) for front in ("gate", "bare"))
    assert gate["good chats"] >= 0.97 > bare["good chats"]
    assert gate["later turns refused"] == gate["timeouts"] == 0
    assert gate["work a second"] >= 0.9 * bare["work a second"]
    assert gate["batch a minute"] > 0
