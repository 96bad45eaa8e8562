import pytest

from kvgate_policies.request import Wait
from kvgate_policies.settings import Slo
from tests.scheduler.rig import A, B, Rig, pool


def streaming(**settings):
    """An engine that prefills 10,000 tokens a second, with one stream running."""
    rig = Rig({A: pool(640_000)}, **settings)
    rig.teach_speed()
    rig.prefill(100, 0.02, 5000)
    return rig


@pytest.mark.parametrize(
    ("slo", "least_s", "most_s"),
    [(Slo(), 0.3, 0.6), (Slo(stall_s=3), 1, 2), (Slo(ttft_s=30, stall_s=0.01), 0.02, 0.1)],
    ids=["no levels", "half a stall", "worth its lead"],
)
def test_a_long_prompt_goes_in_chunks_that_suit_the_service_levels(slo, least_s, most_s):
    rig = streaming(slo=slo)
    rig.submit(40_000, cost={"sliceable": True})
    assert rig.warms
    assert least_s < rig.warms[0].end_token / 10_000 < most_s


def test_the_time_of_a_slice_is_told_from_the_time_between_slices():
    rig = streaming()
    long = rig.submit(40_000, cost={"sliceable": True})
    rig.now_s += 0.5
    rig.scheduler.chunk_ended(long, rig.now_s, ok=True)
    rig.wait(0.25)
    assert long.waits.until(rig.now_s) == pytest.approx({Wait.SLICES: 0.5, Wait.PREFILL: 0.25})


@pytest.mark.parametrize(
    ("slo", "is_chunked"), [(Slo(), False), (Slo(stall_s=3), True), (Slo(tpot_s=1), True)]
)
def test_a_hybrid_cache_is_given_chunks_only_for_the_sake_of_a_level(slo, is_chunked):
    rig = Rig({A: pool(640_000, full_context_blocks=5000)}, slo=slo)
    rig.teach_speed()
    rig.prefill(100, 0.02, 5000)
    long = rig.submit(40_000, cost={"sliceable": True})
    assert (bool(rig.warms), long in rig.started) == (is_chunked, not is_chunked)


def test_the_next_prefill_is_sent_just_before_the_last_one_ends():
    rig = streaming(slo=Slo(stall_s=3))
    rig.send(10_000)
    waiter = rig.submit(10_000, streamed=False)
    while waiter not in rig.started:
        rig.wait(rig.scheduler.wake_s - rig.now_s)
    assert 10_100 < rig.stats.prefill_backlog_tokens < 11_000


def test_a_pinned_prefill_goes_on_time_though_passes_for_other_engines_come_between():
    rig = streaming(slo=Slo(stall_s=3))
    rig.scheduler.open_endpoint(B, pool(640_000), rig.now_s)
    rig.send(10_000, backend="a")
    waiter = rig.submit(10_000, streamed=False, backend="a")
    while waiter not in rig.started:
        rig.submit(10, backend="b")
        rig.wait(rig.scheduler.wake_s - rig.now_s)
        assert rig.now_s < waiter.arrived_s + 2
    assert 10_100 < rig.stats.prefill_backlog_tokens < 11_000


def test_an_offline_job_keeps_the_engine_well_supplied():
    rig = Rig({A: pool(640_000)})
    rig.teach_speed()
    assert 10 < sum(rig.submit(1000, streamed=False) in rig.started for _ in range(100)) < 100


def test_a_prefill_that_is_stuck_holds_others_up_only_for_a_while():
    rig = streaming(slo=Slo(stall_s=3))
    rig.send(5000)
    rig.now_s += 2
    waiter = rig.submit(100)
    assert waiter not in rig.started
    rig.wait(30)
    assert waiter in rig.started


def test_prefills_that_share_a_step_are_not_late_until_all_of_them_are_due():
    rig = Rig({A: pool(640_000)})
    rig.teach_speed()
    for _ in range(4):
        rig.send(2000)
    rig.now_s += 0.7
    assert rig.scheduler._endpoints.by_id[A].prefills.backlog_s(rig.now_s) < 0.2
