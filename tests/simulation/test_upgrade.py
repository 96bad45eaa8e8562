"""One gate takes over from another, under agents that outgrow two engines. It is told nothing."""

from dataclasses import replace
from functools import cache, partial

import pytest

from kvgate_loadtest.agent import Agent, Turn
from kvgate_loadtest.call import Call
from kvgate_loadtest.simulation.gate import Gate
from kvgate_policies.settings import Settings
from tests.simulation.test_session_admission import CARD, agents, play

SWAP_S, END_S = 200, 400
SMALL = replace(CARD, pool_tokens=90_000)
"""It holds six of these agents."""


class Pair:
    """A balancer that sends everything to the newest gate, and with it whatever the old one gives up."""

    waiting = None

    def __init__(self, clock, backends, *, crashes=False):
        self.gates, self._gate_of = [Gate(clock, backends, Settings())], {}
        self._clock, self._backends = clock, backends
        clock.at(SWAP_S, partial(self._swap, crashes))

    def submit(self, visit):
        self._gate_of[visit] = self.gates[-1]
        self.gates[-1].submit(visit)

    def hang_up(self, visit):
        self._gate_of[visit].hang_up(visit)

    def _swap(self, crashes):
        old = self.gates[-1]
        self.gates.append(Gate(self._clock, self._backends, Settings()))
        old.scheduler.hand_over(self._clock.now_s, 600)
        for visit, request in list(old._requests.items()):
            if crashes or (request.is_queued and not request.is_promised):
                old.hang_up(visit)
                visit.result.received_tokens = 0
                self._clock.after(0.5, partial(self.submit, visit))


def crowd(number):
    return [replace(agent, until_s=END_S) for agent in agents(number)]


def after_the_swap(arrivals, front, cards):
    return play(arrivals, front, cards, warm_up_s=SWAP_S)


@cache
def undisturbed_turns(card):
    return after_the_swap(crowd(18), partial(Gate, settings=Settings()), [card] * 2).sessions.turns


@pytest.mark.parametrize(
    ("card", "crashes", "share"),
    [(SMALL, False, 0.85), (SMALL, True, 0.8), (replace(SMALL, host_tier_tokens=270_000), False, 0.97)],
    ids=["stop", "crash", "stop with a tier"],
)
def test_the_sessions_keep_their_engines_and_their_room(card, crashes, share):
    swapped = after_the_swap(crowd(18), partial(Pair, crashes=crashes), [card] * 2).sessions
    assert swapped.turns >= share * undisturbed_turns(card)
    assert swapped.refused_later == 0


def test_a_new_gate_starts_from_the_speed_that_the_engine_has_shown():
    slow, gates = replace(SMALL, prefill_token_s=2e-3), []

    def front(clock, backends):
        gates.append(pair := Pair(clock, backends))
        return pair

    after_the_swap([Call(10 * n, 2000, 20) for n in range(5)], front, [slow])
    (endpoint,) = gates[0].gates[-1].scheduler._endpoints
    assert endpoint.latency.token_s == pytest.approx(slow.prefill_token_s, rel=0.15)
    assert endpoint.latency.bare_step_s == pytest.approx(slow.step_s, rel=0.15)


def test_a_lone_session_that_is_cached_nowhere_hardly_waits():
    def first_token_s(front):
        earlier = Agent(0, [[Turn(1, 5000 + 100 * n, 10) for n in range(3)]])
        resumed = Agent(SWAP_S + 10, [[Turn(0, 1100, 10), Turn(1, 12_000, 10)]], trunk_id=1)
        result = after_the_swap([earlier, resumed], front, [CARD] * 2).results.items[-1]
        return result.first_token_s - result.call.at_s

    assert first_token_s(Pair) <= 1.6 * first_token_s(partial(Gate, settings=Settings()))
