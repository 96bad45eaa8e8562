"""A gate beside engines whose caches it did not fill."""

from itertools import count

import pytest

from kvgate_policies.decisions import SendChunk, Start
from kvgate_policies.endpoint.info import EndpointMetrics
from kvgate_policies.request import Outcome, Wait
from kvgate_policies.settings import Policy
from tests.scheduler.rig import A, B, Rig, new_request, pool

TRUNK_TOKENS = 2560
_texts = count(10_000)


class Successor(Rig):
    def __init__(self, hits_so_far=1000, running=0, **settings):
        super().__init__({each: pool(200_000, max_model_len=64_000) for each in (A, B)}, **settings)
        for each in (A, B):
            self.scheduler.observe(each, EndpointMetrics(0, running, 0, cache_hit_tokens=hits_so_far), 0.0)

    def turn(self, tokens=30_000, has_answers=True):
        """Each is of a session of its own, and all open with one trunk."""
        request = new_request(
            tokens, text=next(_texts), at_s=self.now_s, cost={"sliceable": True}, has_answers=has_answers
        )
        request.cost.prompts[0].block_hashes[: TRUNK_TOKENS // 64] = range(TRUNK_TOKENS // 64)
        self.scheduler.submit(request, self.now_s)
        self.settle()
        return request

    def answer_probes(self, cached_tokens, *, ok=True):
        """`cached_tokens` gives what an engine has of a request. Returns the tokens that were computed."""
        computed = 0
        while self.warms:
            request, endpoint, end_token, is_probe = self.warms.pop(0)
            assert is_probe
            hit = (cached := cached_tokens(request, endpoint)) and min(cached, end_token - 1)
            computed += end_token - (hit or 0)
            self.scheduler.chunk_ended(request, self.now_s, ok=ok, cached_tokens=hit)
            self.settle()
        return computed


@pytest.mark.parametrize("home", [A, B])
def test_each_turn_goes_to_the_engine_that_has_its_history(home):
    rig = Successor()
    turns = [rig.turn() for _ in range(4)]
    rig.answer_probes(lambda request, endpoint: 29_000 if endpoint == home else TRUNK_TOKENS)
    assert [rig.started[turn] for turn in turns] == [Start(turn, home) for turn in turns]


def test_only_the_first_of_a_crowd_pays_to_find_where_their_trunk_ends():
    def computed(turns):
        rig = Successor()
        for _ in range(turns):
            rig.turn()
        return rig.answer_probes(lambda request, endpoint: TRUNK_TOKENS)

    assert computed(11) - computed(1) == 10 * 2 * 257


def test_a_history_that_is_cached_nowhere_waits_for_the_others_to_come_back():
    rig = Successor()
    cold, warm = rig.turn(), rig.turn()
    rig.answer_probes(lambda request, endpoint: 29_000 if request is warm else TRUNK_TOKENS)
    assert list(rig.started) == [warm]
    rig.wait(60)
    assert cold in rig.started
    assert cold.waits.until(rig.now_s) == {Wait.SESSION: 60}


def test_a_first_turn_that_the_old_gate_gave_up_does_not_start_for_having_come_first():
    rig = Successor(running=5)
    first, warm = rig.turn(has_answers=False), rig.turn()
    rig.answer_probes(lambda request, endpoint: 29_000 if request is warm else TRUNK_TOKENS)
    assert list(rig.started) == [warm]
    assert first.is_queued


@pytest.mark.parametrize(
    ("rig", "facts"),
    [
        (lambda: Successor(hits_so_far=0), {}),
        (lambda: Successor(policy=Policy.OBSERVE), {}),
        (lambda: Successor(slices=False), {}),
        (Successor, {"has_answers": False}),
        (Successor, {"tokens": 200}),
    ],
    ids=["unused engines", "observe", "no slices", "a first turn", "a short history"],
)
def test_nothing_is_probed_in_vain(rig, facts):
    rig = rig()
    assert rig.turn(**facts) in rig.started
    assert not rig.warms


def test_a_standby_takes_over_however_long_it_has_waited():
    rig = Successor(hits_so_far=0)
    rig.wait(10)
    rig.read(0.5, 4, cache_hit_tokens=5000)
    rig.wait(86_400)
    rig.turn()
    assert rig.warms == [SendChunk(rig.warms[0].request, A, 257, is_probe=True)]


def test_engines_that_do_not_tell_their_hits_are_soon_left_alone():
    rig = Successor()
    turns = [rig.turn() for _ in range(4)]
    rig.answer_probes(lambda request, endpoint: None)
    assert turns[0] in rig.started
    rig.turn()
    assert not any(chunk.is_probe for chunk in rig.warms)


def test_a_turn_whose_probes_fail_is_served_all_the_same():
    rig = Successor()
    turn = rig.turn()
    rig.answer_probes(lambda request, endpoint: None, ok=False)
    rig.wait(60)
    assert turn in rig.started


def test_a_client_that_hangs_up_on_a_probe_holds_up_no_other_search():
    rig = Successor()
    turns = [rig.turn() for _ in range(3)]
    for chunk in rig.warms[:2]:
        rig.warms.remove(chunk)
        turns.remove(chunk.request)
        rig.finish(chunk.request, Outcome.CANCELLED)
    rig.answer_probes(lambda request, endpoint: 29_000)
    assert list(rig.started) == turns
