"""What the policy achieves against the simulated engine, in virtual time."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest

from bench.compare import cases
from kvgate_loadtest.call import Call
from kvgate_loadtest.engine.card import PRESETS, Card
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation import gate
from kvgate_loadtest.simulation.clients import Habits
from kvgate_loadtest.simulation.direct import Direct
from kvgate_loadtest.simulation.driver import simulate
from kvgate_loadtest.simulation.gate import Gate, pool_of
from kvgate_policies.decisions import SendChunk
from kvgate_policies.scheduler import Scheduler
from kvgate_policies.settings import Policy, Settings, Slo

SLO = Slo(ttft_s=5, ttft_per_prompt_token_s=0.0015, tpot_s=0.25, stall_s=3)
CARD, FAST = Card(), PRESETS["fast"]
UNCONFIGURED, WITH_SLO = partial(Gate, settings=Settings()), partial(Gate, settings=Settings(slo=SLO))


def chat(rate, span_s, *, seed=0, prompt=(200, 2000), answer=170, **facts):
    rng, at_s, calls = Random(seed), 0.0, []
    while (at_s := at_s + rng.expovariate(rate)) < span_s:
        calls.append(Call(at_s, rng.randint(*prompt), 1 + int(answer * rng.lognormvariate(0, 0.7)), **facts))
    return calls


def play(calls, front, card=CARD, retries=0):
    run = Run("test", SLO)
    simulate(sorted(calls, key=lambda call: call.at_s), run, [card], front, habits=Habits(retries))
    return run


def watched(settings, decisions):
    """A gate that lists its decisions, each with its time."""

    def front(clock, backends):
        def schedule(now_s):
            made = Scheduler.schedule(watched_gate.scheduler, now_s)
            decisions.extend((now_s, decision) for decision in made)
            return made

        watched_gate = Gate(clock, backends, settings)
        watched_gate.scheduler.schedule = schedule
        return watched_gate

    return front


def result_of(run, call):
    return next(result for result in run.results.items if result.call is call)


def tokens_answered_by(run, time_s):
    return sum(r.call.tokens for r in run.results.items if r.answered and r.last_token_s <= time_s)


@pytest.mark.parametrize("arrives_s", [10, 100])
def test_a_prompt_of_three_fifths_of_the_pool_starts_within_two_minutes_of_an_endless_overload(arrives_s):
    big = Call(arrives_s, 30_000, 100)
    run = play([*chat(2.5, arrives_s + 120), big], UNCONFIGURED)
    assert result_of(run, big).first_token_s - big.at_s < 120
    assert run.all.answered == run.all.offered


@pytest.mark.parametrize(("card", "rate", "span_s"), [(CARD, 0.65, 200), (FAST, 14, 20)])
def test_with_no_config_calm_traffic_loses_nothing(card, rate, span_s):
    assert play(chat(rate, span_s), UNCONFIGURED, card).all.score >= 0.99


@pytest.mark.parametrize(
    "card", [CARD, replace(CARD, max_sequences=16), FAST, replace(FAST, max_sequences=16)]
)
def test_with_no_config_an_offline_job_is_all_served_and_hardly_slower(card):
    # A little apart, so that the bare engine gets them in the same order and ends on the same answer.
    calls = [replace(call, at_s=n / 50) for n, call in enumerate(chat(1, 300, streamed=False))]
    gated = play(calls, UNCONFIGURED, card)
    assert gated.all.answered == len(calls)
    assert gated.duration_s <= 1.05 * play(calls, Direct, card).duration_s


def test_a_crowd_of_short_streams_is_served_nearly_as_fast_as_by_the_bare_engine():
    calls = [Call(n / 10_000, prompt_tokens=40, answer_tokens=10) for n in range(3000)]
    assert play(calls, UNCONFIGURED, FAST).duration_s <= 1.15 * play(calls, Direct, FAST).duration_s


def test_an_overload_is_shed_and_what_is_admitted_is_served_in_time():
    calls = chat(3, 120)
    gated, bare = play(calls, WITH_SLO), play(calls, Direct)
    assert gated.all.score > 0.55 > 0.3 > bare.all.score
    assert gated.all.good >= 0.98 * gated.all.answered
    assert tokens_answered_by(gated, 120) >= 0.9 * tokens_answered_by(bare, 120)
    assert gated.preemptions <= 0.1 * bare.preemptions


def test_clients_that_retry_cause_no_collapse():
    calls = chat(3, 120)
    retried, once = play(calls, WITH_SLO, retries=2), play(calls, WITH_SLO)
    assert retried.all.answered >= once.all.answered
    assert tokens_answered_by(retried, 120) >= 0.9 * tokens_answered_by(once, 120)
    assert retried.all.stalled <= 2


def test_a_polite_tenant_is_not_hurt_by_a_flood():
    run = play(chat(4, 100, tenant="flood") + chat(0.33, 100, seed=1, tenant="polite"), WITH_SLO)
    assert run.tenants["polite"].goodput >= 0.9


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("card", [CARD, replace(CARD, window_tokens=1024, block_tokens=16)])
def test_long_reasoning_is_forecast_from_a_cold_start(card, streamed):
    calls = chat(0.45, 300, prompt=(100, 500), answer=1500, streamed=streamed)
    gated, bare = play(calls, WITH_SLO, card), play(calls, Direct, card)
    assert gated.preemptions <= 0.1 * bare.preemptions
    assert gated.kv_peak > 0.85


def agents(rate, span_s):
    """Short questions after one of three long system prompts."""
    calls = chat(rate, span_s, prompt=(10_340, 10_740), answer=120)
    return [replace(call, spans=(n % 3,) * 20) for n, call in enumerate(calls)]


def test_with_time_for_all_neither_a_cold_prefix_nor_a_dear_request_is_refused():
    assert play(agents(1.9, 100), WITH_SLO).all.goodput >= 0.99


def test_a_batch_that_fits_the_pool_is_still_kept_from_decoding_too_slowly():
    slo = Slo(ttft_s=0.5, ttft_per_prompt_token_s=0.00015, tpot_s=0.025, stall_s=0.3)
    run = Run("test", slo)
    simulate(agents(35, 15), run, [FAST], partial(Gate, settings=Settings(slo=slo)))
    assert run.all.goodput > 0.4
    assert run.all.good >= 0.9 * run.all.answered


def test_strict_never_preempts():
    calls = [replace(call, max_tokens=call.answer_tokens) for call in chat(3, 60, answer=500)]
    assert play(calls, Direct).preemptions >= 50
    assert play(calls, partial(Gate, settings=Settings(Policy.STRICT))).preemptions == 0


def test_slices_let_short_prompts_start_during_a_long_prefill():
    long, short = Call(40, 24_000, 50), Call(41, 300, 50)
    calls = [*chat(0.5, 39), long, short]
    sliced = play(calls, WITH_SLO)
    whole = play(calls, partial(Gate, settings=Settings(slo=SLO, slices=False)))
    assert result_of(sliced, short).is_good(SLO)
    assert result_of(sliced, long).is_good(SLO)
    assert not result_of(whole, short).is_good(SLO)


def test_slices_are_given_up_where_they_miss_the_cache(monkeypatch):
    monkeypatch.setattr(gate, "pool_of", lambda card, **_: pool_of(CARD))  # which says that it caches
    decisions = []
    calls = chat(0.5, 250) + [Call(at_s, 20_000, 50) for at_s in range(40, 240, 40)]
    play(calls, watched(Settings(slo=SLO), decisions), replace(CARD, prefix_caching=False))
    assert 0 < sum(isinstance(decision, SendChunk) for _, decision in decisions) <= 8


def test_a_request_with_no_hope_is_refused_long_before_its_deadline():
    decisions, holder, hopeless = [], Call(60, 28_000, 4000), Call(170, 27_000, 10)
    run = play([*chat(0.5, 30), holder, hopeless], watched(Settings(slo=Slo(ttft_s=15)), decisions))
    assert result_of(run, hopeless).refusal == "deadline_unreachable"
    assert decisions[-1][0] < 170 + 3


def test_long_shared_prefixes_keep_hitting_in_a_sliding_window_cache():
    assert cases.play(cases.Case("prefixes", "windowed"))["score"] > 0.5
