from dataclasses import replace
from functools import partial

import pytest

from kvgate_loadtest.call import Call
from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation.backend import Latency, prefix_hashes
from kvgate_loadtest.simulation.clients import HUNG_UP, Habits
from kvgate_loadtest.simulation.direct import OVER_CAP, Direct
from kvgate_loadtest.simulation.driver import simulate
from kvgate_policies.settings import Slo

ROUND = Card(step_s=0.1, prefill_token_s=0.001, attention_pair_s=0, context_token_s=0)
INSTANT = Latency(0, 0, 0)


def play(calls, cards=(ROUND,), front=Direct, **options):
    run = Run("test", Slo())
    simulate(iter(calls), run, cards, front, **{"latency": INSTANT} | options)
    return run, sorted(run.results.items, key=lambda result: result.call.at_s)


def test_a_lone_call_takes_the_latency_its_prefill_and_a_step_for_each_further_token():
    _, (streamed, whole) = play(
        [Call(0, 1000, 11), Call(10, 1000, 50, streamed=False, max_tokens=11)], latency=Latency(0.5, 1e-4)
    )
    assert (streamed.first_token_s, streamed.last_token_s) == pytest.approx((1.6, 2.6))
    assert (whole.first_token_s, whole.received_tokens) == (pytest.approx(12.6), 11)


def test_equal_spans_hit_the_cache_only_after_equal_spans():
    _, results = play([Call(0, 1124, 1, (1, 2)), Call(10, 1124, 1, (1, 2)), Call(20, 1124, 1, (3, 2))])
    assert [r.first_token_s - r.call.at_s for r in results] == pytest.approx([1.124, 0.1, 1.124])


@pytest.mark.parametrize(("unit_tokens", "shared"), [(64, 16), (400, 2), (1000, 1), (1100, 0)])
def test_a_hash_is_shared_only_if_its_whole_unit_is(unit_tokens, shared):
    first, second = (prefix_hashes(Call(0, 3000, 1, (1, 2, n)), n, unit_tokens) for n in (3, 4))
    assert len(set(first)) == 3000 // unit_tokens
    assert len(set(first) & set(second)) == shared


def test_long_answers_are_preempted_and_stall():
    run, _ = play([Call(0, 100, 6000)] * 10)
    assert run.all.answered == 10
    assert run.preemptions > 0
    assert run.kv_peak == 1
    assert run.all.worst_stall_s > 60
    assert max(sample.engine_waiting for sample in run.samples) > 0


@pytest.mark.parametrize(
    ("front", "habits", "refusals"),
    [
        (partial(Direct, cap=1), Habits(), {OVER_CAP: 1}),
        (partial(Direct, cap=1, max_wait_s=2), Habits(), {}),
        (partial(Direct, cap=1), Habits(retries=1), {OVER_CAP: 1}),
        (partial(Direct, cap=1), Habits(retries=2), {}),
    ],
)
def test_a_call_over_the_cap_is_refused_unless_it_waits_or_retries_for_long_enough(front, habits, refusals):
    run, _ = play([Call(0, 10, 10)] * 2, front=front, habits=habits)
    assert (run.all.offered, run.all.refusals) == (2, refusals)


def test_the_engines_own_limit_refuses():
    run, _ = play([Call(0, 10, 10)] * 3, [replace(ROUND, max_queued_requests=2)])
    assert run.all.refusals == {"engine_overloaded": 1}


def test_a_hang_up_stops_the_engines_work():
    run, _ = play([Call(0, 10, 30_000)], habits=Habits(hang_up_share=1, hang_up_within_s=5))
    assert run.all.errors == {HUNG_UP: 1}
    assert run.kv_peak < 0.01


def test_a_crash_fails_everything_until_the_engine_is_back():
    calls = [Call(0, 10, 1000), Call(1, 4000, 1, prompt_logprobs=0), Call(30, 10, 1), Call(100, 10, 1)]
    run, results = play(calls, [replace(ROUND, vocab_size=152_064)])
    assert [result.answered for result in results] == [False, False, False, True]
    assert run.warnings


def test_the_tightest_pool_still_ends_every_call():
    calls = [Call(0, 1000, 5000), Call(1, 2040, 1), Call(2, 5000, 1)]
    _, results = play(calls, [replace(ROUND, pool_tokens=2048, context_tokens=2048)])
    assert [result.answered for result in results] == [True, False, False]


def test_a_year_of_silence_costs_nothing():
    run, _ = play([Call(0, 10, 1), Call(3e7, 10, 1)])
    assert run.all.answered == 2
    assert len(run.samples) == 2
