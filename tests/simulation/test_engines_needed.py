"""The figure for an autoscaler, against what more engines really give."""

from dataclasses import replace
from statistics import fmean

import pytest

from kvgate_loadtest.simulation.clock import Ticker
from tests.simulation.test_session_admission import CARD, GATE, agents, play

ROOMY = replace(CARD, host_tier_tokens=8 * CARD.pool_tokens)
WARM_UP_S, END_S = 180, 280


def needed_and_turns(engines):
    needs = []

    def watched(clock, backends):
        gate = GATE(clock, backends)

        def look():
            (model,) = gate.scheduler.report(clock.now_s).models
            if clock.now_s > WARM_UP_S:
                needs.append(model.engines_needed)
            return clock.now_s < END_S

        Ticker(clock, 2, look).start()
        return gate

    crowd = [replace(agent, until_s=END_S) for agent in agents(26)]
    turns = play(crowd, watched, [ROOMY] * engines, WARM_UP_S).sessions.turns
    return fmean(needs), turns


def test_agents_that_fit_a_tier_but_queue_for_the_gpu_ask_for_the_engines_that_they_would_fill():
    (short, few_turns), (ample, all_turns) = needed_and_turns(1), needed_and_turns(3)
    assert all_turns > 1.5 * few_turns
    assert short == pytest.approx(all_turns / few_turns, rel=0.25)
    assert short == pytest.approx(ample, rel=0.25)
