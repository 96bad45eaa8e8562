from dataclasses import replace
from unittest import mock

import pytest

from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Reason
from kvgate_policies.endpoint.forecast import Forecast
from kvgate_policies.request import Outcome, Priority, Tenant, Wait
from kvgate_policies.settings import Policy, Slo
from tests.scheduler.rig import A, B, Rig, new_request, pool, prompt


def test_a_request_waits_for_memory_and_starts_when_it_is_freed():
    rig = Rig()
    holder, waiter = rig.submit(4000), rig.submit(4000)
    assert (waiter in rig.started, waiter.waits_for) == (False, Wait.MEMORY)
    rig.finish(holder)
    assert waiter in rig.started


def test_growth_is_counted_at_its_peak_and_not_as_a_sum():
    for policy, admitted in ((Policy.FORECAST, True), (Policy.STRICT, False)):
        rig = Rig(policy=policy)
        rig.submit(100, 4000)
        assert (rig.submit(4000, 100) in rig.started) is admitted  # gone before the first has grown
        assert rig.submit(100, 4000) not in rig.started


def test_a_small_request_passes_a_big_one():
    rig = Rig()
    rig.submit(4000, 500)
    big, small = rig.submit(4000), rig.submit(200)
    assert small in rig.started
    assert big not in rig.started


def test_a_big_request_that_has_waited_has_room_made_but_what_will_be_gone_by_then_still_passes():
    rig = Rig()
    rig.submit(3000, 500)
    big = rig.submit(6000, 10)
    rig.wait(60)
    lasting, brief = rig.submit(200, 1500), rig.submit(200, 20)
    assert (lasting.waits_for, lasting in rig.started, brief in rig.started) == (Wait.DRAIN, False, True)
    assert big not in rig.started


def test_one_tenant_cannot_follow_one_drain_with_another():
    rig = Rig()
    holder = rig.submit(3000, 500)
    first, second = (rig.submit(4000, 500, tenant=Tenant("greedy")) for _ in range(2))
    rig.wait(60)
    rig.finish(holder)
    assert (first in rig.started, second in rig.started) == (True, False)
    assert rig.submit(200, 1300, tenant=Tenant("greedy")) in rig.started


def test_a_big_request_for_a_model_that_is_down_does_not_take_the_turn_of_another():
    rig = Rig({A: pool(), B: pool(models=frozenset({"n"}))})
    for model in "nm":
        rig.submit(3000, 500, model=model)
        rig.submit(6000, 10, model=model)
    rig.scheduler.close_endpoint(B, 0)
    rig.wait(60)
    assert rig.submit(200, 1500).waits_for is Wait.DRAIN


def test_classes_go_in_order():
    rig = Rig()
    running = rig.submit(6000)
    waiters = {priority: rig.submit(6000, priority=priority) for priority in reversed(Priority)}
    for priority in Priority:
        rig.finish(running)
        running = list(rig.started)[-1]
        assert running is waiters[priority]


def test_batch_leaves_room_only_while_there_is_other_traffic():
    rig = Rig()
    rig.submit(3000, priority=Priority.BATCH)
    second = rig.submit(3000, priority=Priority.BATCH)
    assert second in rig.started
    rig.finish(second)
    rig.finish(rig.submit(100))
    assert rig.submit(3000, priority=Priority.BATCH) not in rig.started


def test_tenants_share_by_weighted_tokens_and_not_by_requests():
    rig = Rig({A: pool(max_num_seqs=1)})
    running = [rig.submit(64), rig.submit(64)]
    sizes = {Tenant("small"): 500, Tenant("large"): 1000, Tenant("paying", weight=2): 1000}
    for tenant, size in sizes.items():
        for _ in range(200):
            rig.scheduler.submit(new_request(size, 10, tenant=tenant), 0)
    served = dict.fromkeys(sizes, 0)
    for _ in range(300):
        rig.finish(running.pop(0))
        running.append(list(rig.started)[-1])
        served[running[-1].tenant] += running[-1].cost.prompt_tokens
    small, large, paying = served.values()
    assert large == pytest.approx(small, rel=0.2)
    assert paying == pytest.approx(2 * small, rel=0.2)


def test_a_tenant_is_held_to_its_share_of_the_pool():
    rig, capped = Rig(), Tenant("capped", pool_share=0.5)
    rig.submit(2000, tenant=capped)
    assert rig.submit(2000, tenant=capped).waits_for is Wait.SHARE
    assert rig.submit(2000) in rig.started


def test_observe_admits_everything_and_says_what_it_would_have_done():
    rig = Rig({A: pool(max_model_len=32_000)}, policy=Policy.OBSERVE)
    requests = [rig.submit(4000), rig.submit(4000), rig.submit(7000)]
    assert [rig.started[t].would for t in requests] == [None, Wait.MEMORY, Reason.NEVER_FITS]


def test_load_that_bypasses_the_gate_counts_as_taken_until_its_reading_is_stale():
    rig = Rig()
    rig.read(0.9, 10, generated_tokens=5)
    waiter = rig.submit(2000)
    assert (waiter in rig.started, rig.stats.unexplained_tokens) == (False, 5760)
    for _ in range(10):
        rig.wait(1)
        rig.read(0.9, 10, generated_tokens=5)
    assert waiter in rig.started


def test_a_limit_on_sequences_is_inferred_and_dropped_when_proved_wrong():
    rig = Rig()
    for _ in range(6):
        rig.submit(10, 100)
    for scrape in range(3):
        rig.read(0.04, 4, 2, generated_tokens=100 * scrape)
    assert (rig.stats.sequence_limit, rig.submit(10, 100).waits_for) == (4, Wait.SLOTS)
    rig.read(0.06, 6, 0, generated_tokens=400)
    assert (rig.stats.sequence_limit, len(rig.started)) == (None, 7)


def test_a_request_goes_where_its_prefix_is_warm_and_otherwise_to_the_emptier_pool():
    rig = Rig({A: pool(), B: pool()})
    home = rig.started[rig.submit(2000, text="system")].endpoint
    assert rig.started[rig.submit(2100, text="system")].endpoint == home
    assert rig.started[rig.submit(2000)].endpoint != home
    assert rig.started[rig.submit(100, backend="b")].endpoint == B


def test_a_request_that_never_reached_its_engine_moves_to_another():
    rig = Rig({A: pool(), B: pool()})
    moved = rig.submit(1000, streamed=False)
    lost = rig.started[moved].endpoint
    rig.scheduler.remove_endpoint(lost, 0)
    rig.scheduler.not_sent(moved, 0)
    rig.settle()
    assert [stats.pool for stats in rig.scheduler.report(0).pools] == [rig.started[moved].endpoint] != [lost]


def test_a_grant_is_taken_back_if_its_pool_closes_before_it_is_handed_out():
    rig, granted = Rig({A: pool()}), new_request(1000)
    rig.scheduler.submit(granted, 0)
    rig.scheduler.open_endpoint(B, pool(), 0)
    rig.scheduler.close_endpoint(A, 0)
    rig.settle()
    assert rig.started[granted].endpoint == B


def test_a_waiter_that_hangs_up_just_after_its_grant_is_never_started():
    rig = Rig()
    gone = new_request(1000)
    rig.scheduler.submit(gone, 0)
    rig.finish(gone, Outcome.CANCELLED)
    assert (rig.started, rig.stats.reserved_tokens) == ({}, 0)


def test_a_list_is_split_only_when_it_cannot_run_at_once():
    rig = Rig()

    def runs(count):
        return rig.scheduler.partition(
            replace(new_request(1), cost=Cost([prompt(1000) for _ in range(count)], 0))
        )

    assert runs(6) == [range(6)]
    assert runs(8) == [range(3), range(3, 6), range(6, 8)]


def test_a_list_of_more_prompts_than_an_engine_runs_at_once_is_split_even_if_it_fits():
    rig = Rig({A: pool(640_000)})
    many = replace(new_request(1), cost=Cost([prompt(10) for _ in range(2500)], 0))
    assert [len(run) for run in rig.scheduler.partition(many)] == [1024, 1024, 452]


@pytest.mark.parametrize("outcome", [Outcome.OVERLOADED, Outcome.CANCELLED, Outcome.COMPLETED])
def test_only_a_prompt_that_ran_is_believed_cached(outcome):
    rig = Rig()
    first = rig.submit(3000, text="book", streamed=False)
    cold_s = first.estimate.engine_s
    rig.finish(first, outcome)
    retry_s = rig.submit(3000, text="book").estimate.engine_s
    assert (
        retry_s < cold_s / 10 if outcome is Outcome.COMPLETED else retry_s == pytest.approx(cold_s, rel=0.1)
    )


def test_loading_an_adapter_keeps_what_was_learned_and_a_restart_does_not():
    rig = Rig()
    for _ in range(6):
        rig.submit(10, 100)
    for scrape in range(3):
        rig.read(0.04, 4, 2, generated_tokens=100 * scrape)
    rig.scheduler.open_endpoint(A, pool(models=frozenset({"m", "adapter"})), 0)
    assert rig.stats.sequence_limit == 4
    rig.scheduler.close_endpoint(A, 0)
    rig.scheduler.open_endpoint(A, pool(), 0)
    assert rig.stats.sequence_limit is None


def test_requests_for_a_backend_that_is_down_hold_up_no_others():
    rig = Rig({A: pool(), B: pool()})
    rig.scheduler.close_endpoint(B, 0)
    for _ in range(20):
        rig.submit(100, backend="b")
    assert rig.submit(100) in rig.started


def test_a_tenant_is_charged_for_what_started_at_once():
    rig, early, late = Rig({A: pool(64_000)}), Tenant("early"), Tenant("late")
    running = rig.submit(60_000, tenant=early)
    waiters = [rig.submit(40_000, tenant=tenant) for tenant in (early, late)]
    rig.finish(running)
    assert [waiter in rig.started for waiter in waiters] == [False, True]


def test_strict_leaves_a_margin_in_a_cache_whose_cost_is_only_fitted():
    rig = Rig({A: pool(full_context_blocks=100)}, policy=Policy.STRICT)
    rig.submit(3000)
    assert (rig.submit(3000) in rig.started, rig.submit(2000) in rig.started) == (False, True)


def test_under_a_deadline_a_cheap_request_goes_before_a_dear_one_that_came_first():
    rig = Rig(slo=Slo(ttft_s=30))
    holder = rig.submit(6000, 10)
    dear = rig.submit(3500, 500)
    rig.wait(1)
    cheap = rig.submit(3500, 1)
    rig.finish(holder)
    assert (cheap in rig.started, dear in rig.started) == (True, False)


def test_with_no_deadline_a_dear_request_is_passed_for_a_while_and_no_longer():
    for later_s, dear_goes_first in ((1, False), (60, True)):
        rig = Rig()
        holder, dear = rig.submit(6000, 10), rig.submit(3500, 500)
        rig.wait(later_s)
        rig.submit(3500, 1)
        rig.finish(holder)
        assert (dear in rig.started) is dear_goes_first


def test_a_limit_on_sequences_is_not_inferred_from_a_moment_or_from_a_full_pool():
    for usage, tokens_between_scrapes in ((0.04, 4), (0.95, 100)):
        rig = Rig()
        for scrape in range(3):
            rig.read(usage, 4, 2, generated_tokens=tokens_between_scrapes * scrape)
        assert rig.stats.sequence_limit is None


def test_only_a_pool_that_is_filling_is_forecast():
    rig = Rig({A: pool(200_000)})
    with mock.patch.object(Forecast, "fits", autospec=True, side_effect=Forecast.fits) as fits:
        for count, is_forecast in (30, False), (30, True):
            assert all(rig.submit(250, None) in rig.started for _ in range(count))
            assert fits.called is is_forecast
