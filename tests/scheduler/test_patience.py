"""Waits are bounded across a client's tries, and a stream is opened only if it will be served."""

import pytest

from kvgate_policies.decisions import Reason
from kvgate_policies.request import Line, Outcome
from kvgate_policies.settings import QueueLimits, SessionSettings, Slo
from tests.scheduler.agents import TOOLS, Client, full_pool, work
from tests.scheduler.rig import A, Rig, pool


def promise(rig, request):
    """Return the reason, if it is refused instead."""
    refusals = rig.scheduler.promise(request, rig.now_s)
    rig.settle()
    return refusals[0].refusal.reason if refusals else None


def full_door(**facts):
    rig, clients = full_pool(facts=facts)
    crowd = [Client(rig, 30_000) for _ in range(12)]
    for client in crowd:
        client.send()
    work(rig, clients, 2)
    return rig, clients, crowd


@pytest.mark.parametrize("streamed", [True, False])
def test_a_turn_that_is_given_up_at_half_the_bound_is_served_on_its_second_try(streamed):
    rig, clients = full_pool()
    late = Client(rig, streamed=streamed)
    late.send()
    work(rig, clients, 50)
    assert late.is_held
    rig.finish(late.turn, Outcome.CANCELLED)
    late.send(0)
    work(rig, clients, 45)
    assert late.turn in rig.started


def test_an_unstreamed_turn_is_let_in_before_300_s_whatever_timeout_it_states():
    rig, clients = full_pool(sessions=SessionSettings())
    plain, stream = (Client(rig, streamed=each, client_timeout_s=600) for each in (False, True))
    plain.send()
    stream.send()
    work(rig, clients, 271)
    assert (plain.turn in rig.started, stream.is_held) == (True, True)


def test_any_request_that_is_sent_again_keeps_its_place():
    rig = Rig()
    running, first = rig.submit(6000), rig.submit(4000, text="again")
    rig.wait(100)
    second = rig.submit(4000)
    rig.finish(first, Outcome.CANCELLED)
    rig.wait(1)
    again = rig.submit(4000, text="again")
    rig.finish(running)
    assert (again in rig.started, second.is_queued) == (True, True)


def test_a_wait_for_room_and_one_for_memory_share_one_limit():
    rig, clients = full_pool(queue=QueueLimits(max_wait_s=20))
    late = Client(rig, has_tool_results=True)
    late.send()
    work(rig, clients, 10)
    rig.submit(59_000, cost={"reads_cache": False})
    for _ in range(10):
        rig.wait(1)
    assert rig.refused[late.turn].reason is Reason.QUEUE_TIMEOUT


def test_a_stream_at_a_full_door_is_refused_and_not_opened_and_then_keeps_its_place():
    rig, clients, crowd = full_door()
    *_, returning, newer = crowd
    assert (promise(rig, crowd[0].turn), promise(rig, returning.turn)) == (None, Reason.TOO_MANY_SESSIONS)
    rig.finish(newer.turn, Outcome.CANCELLED)
    work(rig, clients, 1)
    (newer := Client(rig, 30_000)).send()
    work(rig, clients, 1)
    returning.send(0)
    for client in crowd[:-2]:
        rig.finish(client.turn, Outcome.CANCELLED)
    assert returning.turn.estimate.rank < newer.turn.estimate.rank


def door_that_does_not_move():
    rig, clients, crowd = full_door()
    *_, returning = at_door = [each for each in crowd if each.turn.estimate.line is Line.DOOR]
    assert promise(rig, returning.turn) is Reason.TOO_MANY_SESSIONS
    for client in at_door[:-1]:
        rig.finish(client.turn, Outcome.CANCELLED)
    returning.send(0)
    return rig, clients


def test_a_new_session_with_no_hope_of_a_place_is_told_at_once_and_may_wait_on_its_next_try():
    rig, clients = door_that_does_not_move()
    hopeless = Client(rig, 30_000, session_ids=(5,))
    refusal = rig.refused[hopeless.send()]
    assert (refusal.reason, refusal.retry_after_s >= 40) == (Reason.TOO_MANY_SESSIONS, True)
    work(rig, clients, 1)
    hopeless.send(0)
    work(rig, clients, 10)
    assert hopeless.is_held


@pytest.mark.parametrize("is_compacted", [False, True])
def test_with_no_id_it_first_waits_for_one_pause_in_case_it_is_a_compacted_history(is_compacted):
    rig, clients = door_that_does_not_move()
    work(rig, clients, 1)
    turn = Client(rig, 30_000).send()
    work(rig, clients[is_compacted:], 4)
    assert (turn in rig.refused) is not is_compacted


@pytest.mark.parametrize(
    "facts", [{"session_ids": (7,)}, {"session_ids": (8, 7)}, {"has_tool_results": True}]
)
def test_a_compacted_a_resumed_or_a_sub_agents_history_is_not_refused_as_new(facts):
    rig, _, _ = full_door(session_ids=(7,))
    assert promise(rig, Client(rig, 30_000, **facts).send()) is None


def test_nor_is_one_with_no_id_that_comes_as_another_falls_silent():
    rig, clients, _ = full_door()
    compacted = Client(rig, 30_000)
    compacted.send()
    work(rig, clients[1:], 1)
    assert promise(rig, compacted.turn) is None


def test_a_title_request_does_not_make_its_session_count_as_under_way():
    rig, _, _ = full_door()
    rig.finish(title := rig.submit(650, session_ids=(9,)))
    assert (title in rig.started, title.session_endpoint) == (True, None)
    assert promise(rig, Client(rig, 30_000, session_ids=(9,)).send()) is Reason.TOO_MANY_SESSIONS


def test_sub_agents_under_one_id_each_have_a_lease():
    rig, clients = full_pool(facts={"session_ids": (7,)})
    work(rig, clients, 3)
    assert len({client.turn.session_serial for client in clients}) == rig.stats.resident_sessions == 5


def test_a_few_shared_blocks_do_not_make_a_fork_that_may_pass_held_turns():
    rig, clients = full_pool()
    Client(rig).send()
    (newcomer := Client(rig, history=clients[0].hashes[: len(TOOLS) + 1])).send()
    assert newcomer.is_held


def test_a_stream_is_refused_and_not_opened_if_its_line_moves_too_slowly():
    rig = Rig({A: pool()}, queue=QueueLimits(max_wait_s=300))
    waiting = [rig.submit(4000) for _ in range(60)]
    for running in waiting[:3]:
        rig.wait(15)
        rig.finish(running)
    assert (promise(rig, waiting[15]), promise(rig, waiting[55])) == (None, Reason.QUEUE_TIMEOUT)


def test_an_opened_stream_is_not_refused_for_its_deadline():
    rig = Rig(slo=Slo(ttft_s=60))
    running, opened, unopened = rig.submit(6000), rig.submit(4000), rig.submit(4000)
    rig.wait(45)
    assert promise(rig, opened) is None
    rig.wait(30)
    rig.finish(running)
    assert (opened in rig.started, list(rig.refused)) == (True, [unopened])


def test_a_predicted_wait_counts_a_shared_uncached_prefix_once():
    def predicted_wait_s(text):
        rig = Rig({A: pool(60_000)}, queue=QueueLimits(max_requests=50))
        rig.teach_speed()
        rig.submit(59_000)
        return rig.refused[[rig.submit(10_000, text=text) for _ in range(51)][-1]].congestion.predicted_wait_s

    assert predicted_wait_s("shared") < predicted_wait_s(None) / 10


def test_a_quick_cancel_is_not_taken_for_the_clients_patience():
    rig, clients = full_pool()
    (late := Client(rig)).send()
    work(rig, clients, 1)
    rig.finish(late.turn, Outcome.CANCELLED)
    late.send(0)
    work(rig, clients, 50)
    assert late.is_held


def test_a_new_session_is_not_taken_on_behind_minutes_of_other_turns():
    rig, _ = full_pool({A: pool(60_000, host_tokens=2_000_000)})
    rig.submit(59_000)
    *_, newcomer, under_way = [Client(rig, has_tool_results=n == 20).send() for n in range(21)]
    rig.wait(45)
    assert (promise(rig, newcomer), promise(rig, under_way)) == (Reason.QUEUE_TIMEOUT, None)
