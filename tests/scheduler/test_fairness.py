"""No tenant can hurt another through the scheduler."""

from collections import Counter

import pytest

from kvgate_policies.decisions import Reason
from kvgate_policies.request import Outcome, Priority, Tenant, Wait
from kvgate_policies.settings import QueueLimits, SessionSettings
from tests.scheduler.agents import Client, full_pool, work
from tests.scheduler.rig import A, B, Rig, pool

ONE, OTHER = Tenant("one"), Tenant("other")


def serve(rig, starts):
    """One at a time. Return whose they were."""
    tenants = Counter()
    for _ in range(starts):
        running = next(reversed(rig.started))
        tenants[running.tenant.name] += 1
        rig.finish(running)
    return tenants


@pytest.mark.parametrize("models", [["m"], ["x"], ["x", "y", "z"]])
def test_adapters_do_not_multiply_a_tenants_share(models):
    rig = Rig({A: pool(models=frozenset("mxyz"))})
    for n in range(60):
        for k in range(3):
            rig.submit(4000, tenant=ONE, model=models[(n + k) % len(models)])
        rig.submit(4000, tenant=OTHER)
    assert 27 <= serve(rig, 60)["other"] <= 33


def test_use_of_one_pool_does_not_count_against_a_tenant_in_another():
    rig = Rig({A: pool(), B: pool(models=frozenset("n"))})
    for _ in range(100):
        rig.finish(rig.submit(4000, tenant=ONE, model="n"))
    for tenant in [ONE, OTHER] * 30:
        rig.submit(4000, tenant=tenant)
    assert 12 <= serve(rig, 30)["one"] <= 18


def test_cached_tokens_cost_a_tenant_next_to_nothing():
    rig = Rig({A: pool(60_000)})
    rig.teach_speed()
    rig.finish(cold := rig.submit(10_000, text="history"))
    warm = rig.submit(10_064, text="history")
    assert warm.estimate.engine_s < cold.estimate.engine_s / 50


def test_a_queue_that_overflows_in_bytes_sheds_the_tenant_that_has_the_bytes():
    rig = Rig(queue=QueueLimits(max_bytes=20_000_000))
    rig.submit(6000)
    for _ in range(100):
        rig.submit(1000, tenant=ONE, body_bytes=1000)
    large = [rig.submit(1000, tenant=OTHER, body_bytes=3_900_000) for _ in range(6)]
    assert list(rig.refused) == large[-1:]


def queue_of_opened_streams(count, **facts):
    rig = Rig(queue=QueueLimits(max_requests=6))
    rig.submit(6000)
    opened = [rig.submit(4000, tenant=ONE, **facts) for _ in range(count)]
    assert not any(rig.scheduler.promise(each, rig.now_s) for each in opened)
    return rig, opened


@pytest.mark.parametrize("priority", [Priority.STANDARD, Priority.BATCH])
def test_opened_streams_cannot_keep_another_tenant_from_its_share_of_the_queue(priority):
    rig, opened = queue_of_opened_streams(6, priority=priority)
    others = [rig.submit(4000, tenant=OTHER) for _ in range(5)]
    assert list(rig.refused) == [*reversed(opened[3:]), *others[3:]]


def test_a_flood_breaks_no_opened_stream_of_a_smaller_tenant_in_any_class():
    rig, _ = queue_of_opened_streams(2, priority=Priority.BATCH)
    flood = [rig.submit(4000, tenant=OTHER) for _ in range(6)]
    assert list(rig.refused) == flood[4:]


def test_a_full_queue_sheds_a_chat_before_an_opened_stream_or_a_session_under_way():
    rig, (resident, *_) = full_pool(queue=QueueLimits(max_requests=3))
    rig.submit(59_000, cost={"reads_cache": False})
    chat, opened = rig.submit(3000), rig.submit(3000)
    assert rig.scheduler.promise(opened, rig.now_s) == []
    turn = resident.send()
    rig.wait(1)
    later = rig.submit(3000)
    assert (list(rig.refused), turn.is_queued) == ([later], True)
    for waiting in chat, turn:
        rig.scheduler.promise(newest := rig.submit(3000, committed=True), rig.now_s)
        assert (next(reversed(rig.refused)), opened.is_queued, newest.is_queued) == (waiting, True, True)
    assert {each.reason for each in rig.refused.values()} == {Reason.QUEUE_FULL}


def test_turns_that_the_engine_rejects_do_not_switch_sessions_off():
    rig, clients = full_pool(residents=4, facts={"tenant": ONE})
    stray = Client(rig, tenant=OTHER)
    work(rig, [*clients, stray], 5)
    for _ in range(2):
        rig.read(0, 0)
    for _ in range(120):
        rig.scheduler.submit(turn := stray.next_turn(0), rig.now_s)
        assert rig.scheduler.schedule(rig.now_s)
        rig.finish(turn, Outcome.CANCELLED)
        rig.read(0, 0, cache_hit_tokens=0)
    assert rig.stats.sessions_off_for == []
    late = Client(rig, tenant=ONE)
    late.send()
    assert late.is_held


def test_a_short_timeout_takes_no_other_tenants_leases():
    rig, few = full_pool(residents=2, facts={"tenant": ONE}, sessions=SessionSettings())
    crowd = [Client(rig, tenant=OTHER, client_timeout_s=5) for _ in range(13)]
    work(rig, crowd[:2] + few, 4)
    for _ in range(40):
        work(rig, crowd + few, 1)
        assert [client.turn.cached_tokens > 9000 for client in few] == [True, True]
    assert sum(client.turn in rig.started for client in crowd) >= 2


def test_a_lease_whose_turn_waits_on_its_tenants_share_does_not_stall_the_others():
    rig, clients = full_pool(residents=4, facts={"tenant": ONE})
    stuck = Client(rig, tenant=Tenant("other", pool_share=0.17))
    work(rig, [*clients, stuck], 5)
    rig.submit(500, 100, tenant=stuck.facts["tenant"])
    assert stuck.send().waits_for is Wait.SHARE
    (late := Client(rig, tenant=ONE)).send()
    work(rig, clients, 100)
    assert late.turn in rig.started


def test_a_lower_class_is_let_in_by_its_bound_whoever_has_the_leases():
    rig, clients = full_pool(facts={"tenant": ONE, "priority": Priority.INTERACTIVE})
    late = Client(rig, tenant=ONE)
    work(rig, [*clients, late], 1)
    first_turn = late.turn
    work(rig, clients, 90)
    assert first_turn.is_queued
    work(rig, clients, 10)
    assert first_turn in rig.started


def test_a_due_turn_is_seen_however_many_other_tenants_are_held():
    rig, _ = full_pool(facts={"tenant": ONE, "has_tool_results": True})
    others = [Client(rig, 50_000, tenant=Tenant(f"a{n}")) for n in range(12)]
    for other in others:
        rig.scheduler.submit(other.next_turn(), rig.now_s)
        other.turn.was_let_in = True
        rig.scheduler._ledger.requeue(other.turn, rig.now_s, lacks_room=True)
    late = Client(rig, tenant=ONE, has_tool_results=True, client_timeout_s=20)
    rig.scheduler.submit(late.next_turn(), rig.now_s)
    queue = rig.scheduler._ledger.queues[late.turn.pool]
    assert [late.turn in dict(queue.front(rig.now_s + after_s, {None})) for after_s in (0, 18)] == [
        False,
        True,
    ]


def test_a_flood_of_one_off_prompts_does_not_take_the_lease_of_a_session_that_needs_little():
    rig, (resting, busy) = full_pool(residents=2)
    for _ in range(4):
        rig.finish(rig.submit(9900, tenant=OTHER))
    rig.finish(busy.send())
    assert resting.turn.session.leased_on == A
