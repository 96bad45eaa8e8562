"""How many engines are needed, a decision at a time."""

import pytest

from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.request import Priority
from kvgate_policies.settings import QueueLimits, Slo
from tests.scheduler.agents import Client, full_pool, work
from tests.scheduler.rig import A, B, Rig, pool


def needed(rig):
    (model,) = rig.scheduler.report(rig.now_s).models
    return model.engines_needed


def with_agents(number, pools, **facts):
    rig, residents = full_pool(pools, facts=facts)
    work(rig, residents + [Client(rig, **facts) for _ in range(number - len(residents))], 3)
    return rig


@pytest.mark.parametrize(
    ("pools", "engines"),
    [
        ({A: pool(60_000)}, 2.6),
        ({EndpointId(name): pool(60_000) for name in "abcd"}, 2.6),
        ({A: pool(60_000, host_tokens=120_000)}, 1.3),
        ({EndpointId("a", rank): pool(60_000) for rank in range(2)}, 1.3),
    ],
    ids=["too few", "enough", "with a host tier", "two ranks in one"],
)
def test_fifteen_histories_need_the_same_cache_however_much_there_is(pools, engines):
    assert needed(with_agents(15, pools)) == pytest.approx(engines, rel=0.12)


def test_an_offline_job_needs_no_engine():
    rig = with_agents(15, {A: pool(60_000)}, priority=Priority.BATCH)
    assert needed(rig) < 0.1


def test_a_session_that_was_turned_away_counts_until_it_is_due_back():
    rig, clients = full_pool(slo=Slo(ttft_s=10), slices=False)
    work(rig, clients, 60)
    late = Client(rig).send()
    while late.is_queued:
        work(rig, clients, 1)
    assert (late in rig.refused, needed(rig) > 1) == (True, True)
    work(rig, clients, 2 + int(rig.refused[late].retry_after_s))
    assert needed(rig) < 1


def test_no_room_is_free_while_a_session_waits_for_it():
    rig, _ = full_pool()
    assert 0 < rig.stats.free_tokens < 15_000
    Client(rig).send()
    assert rig.stats.free_tokens == 0


def test_a_retry_is_no_more_work_but_the_same_prompt_from_others_is():
    rig = Rig(queue=QueueLimits(max_requests=1))
    rig.submit(6000, 100)
    rig.submit(5000, 100)
    refused = rig.submit(6000, 100, text="again")
    rig.wait(rig.refused[refused].retry_after_s)
    before = needed(rig)
    rig.submit(6000, 100, text="again")
    assert needed(rig) == before
    rig.submit(6000, 100, text="again")
    assert needed(rig) > before


def test_it_is_unknown_in_an_outage_and_the_queue_that_is_left_counts_afterwards():
    rig = Rig()
    rig.scheduler.close_endpoint(A, rig.now_s)
    for _ in range(26):
        rig.submit(6000, 100)
    rig.wait(120)
    assert needed(rig) is None
    rig.scheduler.open_endpoint(A, pool(), rig.now_s)
    rig.settle()
    assert 1 < needed(rig) < 2


def test_a_queue_for_one_engine_does_not_make_the_others_seem_full():
    rig = Rig({A: pool(), B: pool()})
    for _ in range(5):
        rig.submit(6000, 100, backend="a")
    rig.wait(120)
    assert 1 < needed(rig) < 1.2
