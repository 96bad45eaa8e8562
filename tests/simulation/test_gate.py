"""The real scheduler in front of simulated engines, in virtual time."""

import heapq
from functools import partial
from random import Random

import pytest

from kvgate_loadtest.call import Call
from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation.direct import Direct
from kvgate_loadtest.simulation.driver import simulate
from kvgate_loadtest.simulation.gate import Gate, scratch_of
from kvgate_policies.request import Limits, Tenant
from kvgate_policies.settings import Policy, Settings, Slo

SLO = Slo(ttft_s=5, ttft_per_prompt_token_s=0.0015, tpot_s=0.25, stall_s=3)
GATE = partial(Gate, settings=Settings(slo=SLO))


def mixed_load(seed, span_s=60):
    """Chat, agents on three shared prompts, and a few long documents: more than a card can serve."""
    rng, at_s = Random(seed), 0.0
    while (at_s := at_s + rng.expovariate(2.0)) < span_s:
        answer_tokens, kind = 1 + int(rng.lognormvariate(5, 0.7)), rng.random()
        if kind < 0.3:
            yield Call(at_s, 4096 + rng.randint(100, 500), answer_tokens, (rng.randrange(3),) * 8)
        else:
            prompt_tokens = rng.randint(8000, 20_000) if kind > 0.97 else rng.randint(100, 2000)
            yield Call(at_s, prompt_tokens, answer_tokens)


def play(calls, cards, front, run=None):
    run = run or Run("test", SLO)
    simulate(calls, run, cards, front)
    return run


def test_four_backends_under_four_times_the_load_match_one_and_beat_round_robin():
    loads = [list(mixed_load(seed)) for seed in range(4)]
    one_at_a_time = Run("one", SLO)
    for load in loads:
        play(load, [Card()], GATE, one_at_a_time)
    together = list(heapq.merge(*loads, key=lambda call: call.at_s))
    four = play(together, [Card()] * 4, GATE).all.score
    assert four >= one_at_a_time.all.score
    assert four > play(together, [Card()] * 4, Direct).all.score


def test_a_run_repeats_exactly():
    first, second = (play(mixed_load(0, span_s=20), [Card()], GATE) for _ in range(2))
    assert first.results.items == second.results.items


def test_a_gate_that_knows_the_scratch_memory_keeps_the_engine_alive():
    card = Card(vocab_size=152_064)
    calls = [Call(0, 100, 500), Call(1, 4000, 1, prompt_logprobs=0), Call(2, 1000, 1, prompt_logprobs=0)]
    assert play(calls, [card], Direct).all.answered == 0
    run = play(calls, [card], partial(GATE, scratch=scratch_of(card)))
    assert (run.all.answered, run.all.refusals) == (2, {"exceeds_scratch_memory": 1})


@pytest.mark.parametrize(
    ("limits", "code", "answered"),
    [
        (Limits(max_concurrent=2), "concurrency_limit", 2),
        (Limits(requests_per_minute=3), "request_rate_limit", 3),
        (Limits(tokens_per_minute=6000), "token_rate_limit", 4),
    ],
)
def test_a_tenant_is_held_to_its_limits_and_gets_them_back(limits, code, answered):
    calls = [Call(at_s, 1000, 10, tenant=name) for at_s in (0, 100) for name in ("held", "free") * 6]
    limited = partial(Gate, settings=Settings(), tenants=[Tenant("held", limits=limits)])
    first_wave = play(calls[:12], [Card()], limited).tenants
    assert (first_wave["held"].answered, first_wave["held"].refusals) == (answered, {code: 6 - answered})
    assert first_wave["free"].answered == 6
    assert play(calls, [Card()], limited).tenants["held"].answered >= 2 * answered
    observed = partial(limited, settings=Settings(policy=Policy.OBSERVE))
    assert play(calls, [Card()], observed).all.answered == len(calls)
