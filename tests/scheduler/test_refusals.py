import pytest

from kvgate_policies.cost import Prompt
from kvgate_policies.decisions import Reason
from kvgate_policies.request import Priority, Tenant
from kvgate_policies.settings import Policy, QueueLimits, Settings, Slo
from tests.scheduler.rig import A, B, Rig, new_request, pool, prompt


def test_only_a_sequence_that_can_never_fit_is_refused_for_good():
    rig = Rig({A: pool(max_model_len=32_000)})
    refusal = rig.refused[rig.submit(7000)]
    assert (refusal.reason, refusal.retry_after_s) == (Reason.NEVER_FITS, None)
    assert refusal.figures == {"needed_tokens": 7001, "pool_tokens": 6400}
    assert rig.submit(1000, 1000, n=50) in rig.started  # a fan-out runs alone


def test_a_request_is_told_to_retry_while_the_only_pool_that_holds_it_is_down():
    rig = Rig({A: pool(max_model_len=32_000), B: pool(32_000)})
    rig.scheduler.close_endpoint(B, 0)
    refusal = rig.refused[rig.submit(7000)]
    assert (refusal.reason, refusal.retry_after_s is None) == (Reason.NO_BACKEND, False)


def test_an_idle_backend_admits_whatever_the_deadline():
    rig = Rig(slo=Slo(ttft_s=1e-6))
    assert rig.submit(6000, None) in rig.started


@pytest.mark.parametrize(
    ("settings", "facts", "reason"),
    [
        ({"slo": Slo(ttft_s=5)}, {}, Reason.DEADLINE),
        ({"queue": QueueLimits(max_wait_s=5)}, {}, Reason.QUEUE_TIMEOUT),
        ({}, {"client_timeout_s": 5}, Reason.QUEUE_TIMEOUT),
        ({"queue": QueueLimits(max_wait_s=5)}, {"model": "down"}, Reason.NO_BACKEND),
    ],
)
def test_a_wait_ends_in_a_refusal_that_says_when_to_retry(settings, facts, reason):
    rig = Rig(**settings)
    rig.submit(4000, 1000)
    waiter = rig.submit(4000, **facts)
    while waiter not in rig.refused:
        rig.wait(rig.scheduler.wake_s - rig.now_s)
    assert 4 < rig.now_s <= 5.001
    assert rig.refused[waiter].reason is reason
    assert 1 <= rig.refused[waiter].retry_after_s <= 60


def test_a_slow_spell_does_not_leave_the_gate_refusing_for_ever():
    rig = Rig(slo=Slo(ttft_s=2))
    for _ in range(6):
        slow = new_request(1000, at_s=rig.now_s)
        rig.scheduler.submit(slow, rig.now_s)
        assert rig.scheduler.schedule(rig.now_s)
        rig.now_s += 3
        rig.scheduler.first_token(slow, rig.now_s)
        rig.finish(slow)
    rig.submit(10, 3000, streamed=False)  # so that the engine is never idle
    assert rig.submit(1000) in rig.refused
    rig.wait(10)
    assert rig.submit(1000) in rig.started


def test_a_guessed_speed_is_no_ground_for_refusing():
    rig = Rig({A: pool(640_000)}, slo=Slo(ttft_s=2))
    rig.scheduler.submit(new_request(100), 0)
    assert rig.scheduler.schedule(0)
    long = rig.submit(30_000)
    rig.wait(1)
    assert long in rig.started


def test_a_reload_reaches_the_requests_that_already_wait():
    rig = Rig(slo=Slo(ttft_s=2))
    rig.submit(4000, 1000)
    waiter = rig.submit(4000)
    rig.scheduler.configure(Settings(), rig.now_s)
    rig.wait(10)
    assert waiter not in rig.refused
    rig.scheduler.configure(Settings(Policy.OBSERVE), rig.now_s)
    rig.settle()
    assert waiter in rig.started


def test_batch_and_begun_requests_have_no_deadline_and_an_unstreamed_one_has_a_later_one():
    rig = Rig(slo=Slo(ttft_s=5, tpot_s=0.25, stall_s=3))
    rig.submit(4000, 1000)
    stream, whole = rig.submit(4000, 200), rig.submit(4000, 200, streamed=False)
    rig.submit(4000, priority=Priority.BATCH)
    rig.submit(4000, committed=True)
    rig.wait(10)
    assert list(rig.refused) == [stream]
    rig.wait(100)
    assert list(rig.refused) == [stream, whole]


def test_a_full_queue_turns_away_the_flood_and_not_the_newcomer():
    rig = Rig(queue=QueueLimits(max_requests=5, max_bytes=1000))
    rig.submit(6000)
    for _ in range(5):
        rig.submit(4000, tenant=Tenant("flood"))
    rig.submit(4000, tenant=Tenant("polite"))
    assert [(t.tenant.name, r.reason) for t, r in rig.refused.items()] == [("flood", Reason.QUEUE_FULL)]
    rig.submit(5000, tenant=Tenant("flood"), body_bytes=1001)
    assert rig.scheduler.report(0).queue[Priority.STANDARD].body_bytes == 0


def test_a_full_queue_counts_all_of_a_tenants_requests_whichever_engine_or_model_they_wait_for():
    both = frozenset({"m", "adapter"})
    rig = Rig({A: pool(models=both), B: pool(models=both)}, queue=QueueLimits(max_requests=6))
    for backend in "ab":
        rig.submit(6000, backend=backend)
        for model in both:
            rig.submit(4000, tenant=Tenant("flood"), backend=backend, model=model)
    for _ in range(3):
        rig.submit(4000, tenant=Tenant("polite"))
    assert [(t.tenant.name, r.reason) for t, r in rig.refused.items()] == [("flood", Reason.QUEUE_FULL)]


def test_one_models_queue_does_not_set_anothers_retry_after():
    rig = Rig({A: pool(), B: pool(models=frozenset({"n"}))})
    for _ in range(200):
        rig.submit(4000, 1000, model="n")
    rig.submit(4000, 10)
    impatient = rig.submit(4000, client_timeout_s=1)
    rig.wait(1)
    assert rig.refused[impatient].retry_after_s <= 1.5


def test_a_full_queue_never_turns_away_a_later_part_of_a_split_request():
    rig = Rig(queue=QueueLimits(max_requests=1))
    rig.submit(6000)
    earlier = rig.submit(4000)
    rig.submit(5000, committed=True)
    rig.submit(5000, committed=True)
    assert list(rig.refused) == [earlier]


def test_a_request_that_only_a_removed_backend_could_serve_is_refused_at_once():
    rig = Rig({A: pool(), B: pool()})
    rig.submit(6000, backend="b")
    pinned = rig.submit(4000, backend="b")
    rig.scheduler.close_endpoint(B, 0)
    rig.settle()
    assert pinned not in rig.refused
    rig.scheduler.remove_endpoint(B, 0)
    rig.settle()
    assert rig.refused[pinned].reason is Reason.NO_BACKEND


def test_a_wait_for_memory_is_not_given_up_while_a_short_answer_could_end_it():
    rig = Rig(slo=Slo(ttft_s=4))
    rig.teach_speed()
    holder, waiter = rig.prefill(4000, 0.41, None), rig.submit(4000)
    rig.wait(1)
    rig.finish(holder)
    assert waiter in rig.started


def test_a_request_leaves_its_cached_prefix_rather_than_miss_its_deadline_there():
    rig = Rig({A: pool(64_000)}, slo=Slo(ttft_s=10, stall_s=1))
    rig.teach_speed()
    rig.submit(55_000, 8000, text="book")
    rig.scheduler.open_endpoint(B, pool(64_000), rig.now_s)
    reader = new_request(1, at_s=rig.now_s)
    reader.cost.prompts[0] = Prompt(30_000, [*prompt(20_000, "book").block_hashes, *range(156)])
    rig.scheduler.submit(reader, rig.now_s)
    rig.settle()
    assert rig.started[reader].endpoint == B


def test_a_client_is_refused_before_it_hangs_up_and_a_burst_is_told_different_times():
    rig = Rig()
    rig.submit(4000, 1000)
    burst = [rig.submit(4000, client_timeout_s=10) for _ in range(20)]
    rig.wait(9.5)
    assert set(rig.refused) == set(burst)
    rig = Rig(queue=QueueLimits(max_requests=1))
    for _ in range(20):
        rig.submit(4000, 1000)
    retries_s = [refusal.retry_after_s for refusal in rig.refused.values()]
    assert max(retries_s) > 1.2 * min(retries_s)


def test_an_unstreamed_request_may_start_later_once_answers_are_known_to_be_long():
    rig = Rig(slo=Slo(ttft_s=5, tpot_s=0.25))
    lengths = rig.submit(4000, None).output_lengths
    for _ in range(100):
        lengths.record(0, 400, ended=True)
    assert rig.submit(4000, None, streamed=False).estimate.deadline_s > 30


def test_a_request_is_not_started_at_the_very_last_moment():
    rig = Rig({A: pool(prefix_caching=False)}, slo=Slo(ttft_s=5))
    rig.teach_speed()
    rig.prefill(10, 0.011, 100)  # so that the engine is not left idle
    holder, waiter = rig.prefill(4000, 0.41, 10), rig.submit(4000)
    rig.now_s += 5 - 0.41 - 0.2
    rig.finish(holder)
    assert waiter in rig.refused
