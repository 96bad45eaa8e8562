from dataclasses import replace

import pytest

from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.request import Outcome, Request
from tests.scheduler.rig import A, Rig, pool, prompt


def test_a_request_holds_whole_blocks_and_grows_as_it_streams():
    rig = Rig()
    stream = rig.submit(100, 500)
    assert rig.stats.held_tokens == 128
    stream.counter[0] += 99
    assert rig.stats.held_tokens == 256
    assert rig.stats.forecast_peak_tokens == 640
    rig.finish(stream)
    assert (rig.stats.held_tokens, rig.stats.reserved_tokens, rig.stats.forecast_peak_tokens) == (0, 0, 0)


def test_a_shared_prefix_counts_once_until_its_last_holder_leaves():
    rig = Rig()
    first, second = rig.submit(1300, text="system"), rig.submit(1300, text="system")
    assert rig.stats.reserved_tokens == 1280 + 2 * 64
    rig.finish(first)
    assert rig.stats.reserved_tokens == 1280 + 64
    rig.finish(second)
    assert rig.stats.reserved_tokens == 0


def test_nothing_is_shared_without_prefix_caching_or_by_a_request_that_skips_the_cache():
    for rig, cost in ((Rig({A: pool(prefix_caching=False)}), {}), (Rig(), {"reads_cache": False})):
        rig.submit(1300, text="system", cost=cost)
        rig.submit(1300, text="system", n=2, cost=cost)
        assert rig.stats.reserved_tokens == 3 * 1344


def test_copies_share_the_whole_blocks_of_their_prompt():
    rig = Rig()
    rig.submit(1300, n=4)
    assert (rig.stats.reserved_tokens, rig.stats.running_sequences) == (1280 + 4 * 64, 4)


def test_an_unstreamed_request_grows_in_step_with_a_stream():
    rig = Rig()
    stream = rig.submit(10, 1000)
    rig.submit(10, 1000, streamed=False)
    rig.wait(1)
    assert rig.stats.held_tokens == 2 * 64
    stream.counter[0] += 500
    assert rig.stats.held_tokens == 2 * 512


def test_the_engines_counter_corrects_events_that_carry_several_tokens():
    rig = Rig()
    rig.read(0, 0, generated_tokens=0)
    stream = rig.submit(10, 2000)
    stream.counter[0] += 100
    rig.read(0.05, 1, generated_tokens=301)
    assert rig.stats.held_tokens == 320


def test_a_bound_pushes_nothing_out_of_the_cache():
    rig = Rig()
    rig.finish(rig.submit(3000, text="book"))
    for _ in range(4):
        bounded = Request("m", "chat", Cost([Prompt(1500)], 1, exact=False), rig.now_s)
        rig.scheduler.submit_and_schedule(bounded, rig.now_s)
        rig.scheduler.update_cost(bounded, Cost([prompt(100)], 1), rig.now_s)
        rig.finish(bounded)
    assert rig.submit(3000, text="book").cached_tokens == 2944


def test_the_exact_count_frees_the_excess_of_a_bound():
    rig = Rig()
    bounded = rig.submit(5000, cost={"exact": False})
    waiter = rig.submit(3000)
    assert waiter not in rig.started
    rig.scheduler.update_cost(bounded, replace(bounded.cost, prompts=[prompt(1000)], exact=True), rig.now_s)
    rig.settle()
    assert waiter in rig.started


def test_release_and_reprice_are_harmless_once_a_request_has_gone():
    rig = Rig()
    gone, stays = rig.submit(1000), rig.submit(1000)
    rig.finish(gone)
    rig.finish(gone, Outcome.CANCELLED)
    rig.scheduler.update_cost(gone, Cost([prompt(5000)]), rig.now_s)
    assert (rig.stats.running_requests, rig.stats.reserved_tokens) == (1, 1024)
    assert stays in rig.started


def test_events_that_open_and_close_other_streams_are_not_taken_for_steps():
    rig = Rig()
    lasting = rig.submit(10, 2000)
    for _ in range(100):
        brief = rig.submit(10, 5)
        for events in (1, 5, 2):  # the role, five tokens, then the usage and the end mark
            brief.counter[0] += events
            lasting.counter[0] += events * (events == 5)
            rig.scheduler.report(rig.now_s)
        rig.finish(brief)
    assert rig.stats.held_tokens == 512


def test_a_cancelled_prefill_does_not_stop_the_count_of_steps():
    rig = Rig({A: pool(640_000)})
    rig.finish(rig.submit(100_000, streamed=False), Outcome.CANCELLED)
    rig.submit(10, 5000, streamed=False)
    for _ in range(20):
        rig.wait(1)
        held_tokens = rig.stats.held_tokens
    assert held_tokens > 900


def steps_counted(rig):
    rig.scheduler.report(rig.now_s)
    return rig.scheduler._endpoints.by_id[A].clock.steps


def test_one_stream_that_stalls_does_not_stop_the_count_of_steps():
    rig = Rig()
    _, *others = streams = [rig.submit(10, 1000) for _ in range(3)]
    for moving in [streams] * 10 + [others] * 90:
        for stream in moving:
            stream.counter[0] += 1
        steps = steps_counted(rig)
    assert steps == 100


def test_a_newcomers_opening_events_are_not_steps():
    rig = Rig()
    first = rig.submit(10, 1000)
    first.counter[0] += 10
    assert steps_counted(rig) == 10
    for newcomer in [rig.submit(10, 1000) for _ in range(2)]:
        newcomer.counter[0] += 3
    assert steps_counted(rig) == 10


def test_a_scrape_that_is_a_little_ahead_of_the_streams_adds_no_steps():
    rig = Rig()
    rig.read(0, 0, generated_tokens=0)
    stream = rig.submit(10, 2000)
    for scrape in range(1, 21):
        stream.counter[0] += 20
        rig.read(0.05, 1, generated_tokens=1 + 20 * scrape + 3 * (scrape % 2))
    assert steps_counted(rig) == 400


def time_a_stream(rig, stream, bunches):
    for events, elapsed_s in bunches:
        stream.counter[0] += events
        rig.now_s += elapsed_s
        rig.read(0.01, 1)


def test_events_that_arrive_in_bunches_give_the_mean_step():
    rig = Rig()
    rig.teach_speed()
    time_a_stream(rig, rig.prefill(10, 0.011, 5000), [(1, 0.115), (1, 0.002), (1, 0.003)] * 200)
    assert rig.stats.step_s == pytest.approx(0.04, rel=0.1)


def test_one_slow_stretch_hardly_moves_the_time_between_tokens():
    rig = Rig()
    time_a_stream(rig, rig.submit(10, 6000), [(50, 2)] * 100 + [(10, 5)])
    assert rig.scheduler._endpoints.by_id[A].sampler.token_gap_s == pytest.approx(0.04, rel=0.2)
