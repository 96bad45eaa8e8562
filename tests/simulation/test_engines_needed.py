"""The figure for an autoscaler, against what more engines really give."""

from dataclasses import replace
from statistics import fmean

import pytest

from kvgate_loadtest.simulation.clock import Ticker
from kvgate_policies.settings import SessionSettings, Settings
from tests.deployment import crowd
from tests.simulation.test_session_admission import CARD, GATE, agents, play

ROOMY = replace(CARD, host_tier_tokens=8 * CARD.pool_tokens)


def needed_and_turns(team, cards, warm_up_s, end_s, **settings):
    needs = []

    def watched(clock, backends):
        gate = GATE(clock, backends, settings=Settings(**settings))

        def look():
            (model,) = gate.scheduler.report(clock.now_s).models
            if clock.now_s > warm_up_s:
                needs.append(model.engines_needed)
            return clock.now_s < end_s

        Ticker(clock, 2, look).start()
        return gate

    turns = play([replace(agent, until_s=end_s) for agent in team], watched, cards, warm_up_s).sessions.turns
    return fmean(needs), turns


def test_agents_that_fit_a_tier_but_queue_for_the_gpu_ask_for_the_engines_that_they_would_fill():
    short, few_turns = needed_and_turns(agents(26), [ROOMY], 180, 280)
    ample, all_turns = needed_and_turns(agents(26), [ROOMY] * 3, 180, 280)
    assert all_turns > 1.5 * few_turns
    assert short == pytest.approx(all_turns / few_turns, rel=0.25)
    assert short == pytest.approx(ample, rel=0.25)


def test_a_new_gate_that_still_expects_long_answers_asks_for_no_more_than_a_larger_fleet_does():
    team = crowd.agents(2) + [replace(agent, at_s=10) for agent in crowd.agents(12, tenant="late")]
    patient = SessionSettings(max_wait_s=300)
    short, ample = (needed_and_turns(team, [crowd.CARD] * n, 60, 90, sessions=patient)[0] for n in (1, 4))
    assert short == pytest.approx(ample, rel=0.15)
