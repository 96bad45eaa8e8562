"""The seconds that a request is said to have waited for each reason."""

import pytest

from kvgate_policies import tuning
from kvgate_policies.request import Names, Outcome, Tenant, Wait
from tests.scheduler.agents import Client, full_pool
from tests.scheduler.rig import A, Rig, new_request, pool

DEEP = 5 * tuning.LOOKAHEAD_REQUESTS


def waits(rig, request):
    return pytest.approx(dict(request.waits.until(rig.now_s)))


def test_one_that_starts_in_its_first_pass_has_not_waited_though_others_do():
    rig = Rig()
    rig.submit(4000, 500)
    rig.submit(4000)
    rig.scheduler.submit(small := new_request(200), 0.0)
    rig.wait(0.01)
    rig.wait(5)
    assert small in rig.started
    assert waits(rig, small) == {}


def test_every_reason_is_counted_however_deep_in_the_queue():
    rig = Rig()
    rig.scheduler.close_endpoint(A, 0.0)
    queued = [rig.submit(4000) for _ in range(DEEP)]
    rig.wait(7)
    rig.scheduler.open_endpoint(A, pool(), rig.now_s)
    rig.settle()
    rig.wait(2)
    rig.finish(queued[0])
    rig.wait(3)
    assert waits(rig, queued[0]) == {Wait.BACKEND: 7}
    assert waits(rig, queued[1]) == {Wait.BACKEND: 7, Wait.MEMORY: 2}
    assert waits(rig, queued[-1]) == {Wait.BACKEND: 7, Wait.MEMORY: 5}


def test_a_latecomer_and_one_that_leaves_count_only_their_own_stay():
    rig = Rig()
    for _ in range(DEEP):
        rig.submit(4000)
    rig.wait(4)
    late = rig.submit(4000)
    rig.wait(2)
    rig.finish(late, Outcome.CANCELLED)
    rig.wait(1)
    assert waits(rig, late) == {Wait.MEMORY: 2}


def test_each_tenants_line_has_its_own_reason():
    rig, capped = Rig(), Tenant("capped", pool_share=0.3)
    at_share = [rig.submit(1500, tenant=capped) for _ in range(DEEP)]
    others = [rig.submit(4000) for _ in range(DEEP)]
    rig.wait(1)
    assert (waits(rig, at_share[-1]), waits(rig, others[-1])) == ({Wait.SHARE: 1}, {Wait.MEMORY: 1})


def test_behind_many_other_tenants_it_waits_its_turn():
    rig = Rig()
    queued = [rig.submit(4000, tenant=Tenant(f"{number:03}")) for number in range(DEEP)]
    rig.wait(1)
    assert waits(rig, queued[-1]) == {Wait.TURN: 1}


def test_one_that_is_pushed_from_the_front_does_not_keep_its_old_reason():
    rig, capped = Rig(), Tenant("capped", pool_share=0.7)
    rig.submit(3000, tenant=capped)
    rig.submit(3000)
    passed = rig.submit(2000, tenant=capped)
    rig.now_s += 0.01
    for _ in range(DEEP):
        rig.submit(1000, tenant=capped)
    rig.wait(0.02)
    assert waits(rig, passed) == {Wait.SHARE: 0.01, Wait.MEMORY: 0.02}


def test_a_try_that_reached_no_engine_is_a_wait():
    rig = Rig()
    request = rig.send(100)
    rig.now_s += 3
    rig.scheduler.not_sent(request, rig.now_s)
    rig.settle()
    rig.wait(5)
    assert waits(rig, request) == {Wait.RETRY: 3}


def test_a_turn_that_lacks_room_waits_for_its_session():
    rig, _ = full_pool()
    held = Client(rig).send()
    rig.wait(0.5)
    assert waits(rig, held) == {Wait.SESSION: 0.5}


def test_a_waiter_is_found_by_any_of_its_names_however_many_wait():
    rig = Rig()
    for number in range(DEEP):
        rig.submit(4000, names=Names(f"request-{number}", "key", f"session-{number}"))
        rig.wait(1)

    def found(name):
        return rig.scheduler.report(rig.now_s, [name]).longest_waiters

    (last,) = found(f"request-{DEEP - 1}")
    assert (last.waits_for, last.waits_s) == (Wait.MEMORY, {Wait.MEMORY: 1})
    assert found(f"session-{DEEP - 1}") == [last]
    assert (len(found("key")), found("request")) == (20, [])
