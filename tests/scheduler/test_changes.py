"""Reloads and backends that come and go."""

from kvgate_policies.request import Priority
from kvgate_policies.settings import SessionSettings, Settings, Slo
from tests.scheduler.agents import PATIENT, Client, full_pool
from tests.scheduler.rig import A, B, Rig, new_request, pool


def test_a_change_estimates_only_some_of_many_held_turns_in_each_pass_and_all_in_the_end():
    rig, _ = full_pool()
    turns = [Client(rig, 5000, priority=Priority.BATCH).next_turn() for _ in range(600)]
    for turn in turns:
        rig.scheduler.submit(turn, rig.now_s)
    rig.settle()
    estimates = [turn.estimate for turn in turns]
    rig.scheduler.configure(Settings(sessions=PATIENT), rig.now_s)
    rig.scheduler.schedule(rig.now_s)
    assert 0 < sum(turn.estimate is not old for turn, old in zip(turns, estimates, strict=True)) < 200
    rig.scheduler.configure(Settings(sessions=SessionSettings(enabled=False)), rig.now_s)
    rig.scheduler.schedule(rig.now_s)
    while rig.scheduler.wake_s == rig.now_s:
        rig.scheduler.schedule(rig.now_s)
    assert rig.scheduler.report(rig.now_s).waiting_sessions == 0


def test_nothing_is_kept_of_an_adapter_or_a_pool_that_has_gone():
    rig = Rig()
    for name in map(str, range(20)):
        rig.scheduler.open_endpoint(A, pool(models=frozenset({"m", name})), 0)
        rig.finish(rig.submit(100, model=name))
    rig.scheduler.open_endpoint(B, pool(models=frozenset("n")), 0)
    rig.finish(rig.submit(100, model="n"))
    rig.scheduler.remove_endpoint(B, 0)
    rig.scheduler.report(0)
    assert (list(rig.scheduler._ledger.queues), list(rig.scheduler._demand._traffic)) == ([A], ["19"])


def test_what_may_be_a_turn_is_counted_before_it_starts_once_there_are_leases():
    rig, _ = full_pool({A: pool(600_000), B: pool(600_000)}, slo=Slo(60))
    bounds = [new_request(tokens, cost={"exact": False}) for tokens in (40_000, 200)]
    assert [rig.scheduler.accepts_bound(each, rig.now_s) for each in bounds] == [False, True]


def test_requests_that_wait_for_a_kv_load_or_a_lora_slot_do_not_stop_the_queue():
    rig = Rig({A: pool(60_000)})
    for _ in range(6):
        rig.submit(100, 1000)
    for _ in range(12):
        rig.wait(0.25)
        rig.read(0.02, running=2, deferred=4, generated_tokens=int(rig.now_s * 100))
    assert (rig.submit(100) in rig.started, rig.stats.sequence_limit) == (True, None)


def test_a_lease_does_not_tie_a_turn_to_an_engine_that_is_silent_or_too_short_for_it():
    rig, clients = full_pool({A: pool(60_000, max_model_len=12_000), B: pool(60_000)}, residents=4)
    grown, other, *_ = (client for client in clients if client.turn.session_endpoint == A)
    assert rig.started[grown.send(4000)].endpoint == B
    rig.scheduler.pass_over(A.backend, is_silent=True)
    assert rig.started[other.send()].endpoint == B
