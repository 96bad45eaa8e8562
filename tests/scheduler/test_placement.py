"""Which of several engines a request goes to, and what a pass costs as the fleet grows."""

from collections import Counter
from functools import partial

import pytest

from kvgate_loadtest.call import Call
from kvgate_loadtest.engine.card import PRESETS
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation.clock import Clock
from kvgate_loadtest.simulation.driver import simulate
from kvgate_loadtest.simulation.gate import Gate
from kvgate_policies.admission import checks as admission
from kvgate_policies.driver import Driver
from kvgate_policies.endpoint.info import EndpointId, EndpointMetrics
from kvgate_policies.request import Outcome, Priority, Tenant
from kvgate_policies.settings import Settings, Slo
from tests.scheduler.rig import Rig, new_request, pool


def fleet(size, **settings):
    return Rig({EndpointId(str(number)): pool() for number in range(size)}, **settings)


@pytest.mark.parametrize("preset", ["default", "fast"])
@pytest.mark.parametrize(("prompt_tokens", "spans"), [(20, ()), (1000, ()), (100, (7,))])
def test_unrelated_streams_are_spread_evenly_over_idle_engines(preset, prompt_tokens, spans):
    """One span of 64 tokens stands for a chat template, which the first engine then has cached."""
    calls = [Call(0.2 * n, prompt_tokens, 1000, spans, span_tokens=64) for n in range(30)]
    running = []

    def front(clock, backends):
        clock.at(7, lambda: running.extend(each.engine.sequences for each in backends))
        return Gate(clock, backends, Settings())

    simulate(calls, Run("gate", Slo()), [PRESETS[preset]] * 3, front)
    assert sum(running) == 30
    assert max(running) - min(running) <= 2


def test_a_few_cached_blocks_do_not_outweigh_the_load():
    rig = Rig({EndpointId(name): pool(640_000) for name in "ab"})
    starts = [rig.started[rig.submit(130, 100, text="template")] for _ in range(10)]
    assert Counter(start.endpoint.backend for start in starts).keys() == {"a", "b"}


def test_every_engine_of_a_large_fleet_is_filled_before_anyone_waits():
    rig = fleet(40)
    requests = [rig.submit(5000, 100) for _ in range(41)]
    assert len({start.endpoint for start in rig.started.values()}) == 40
    rig.finish(requests[17])
    assert rig.started[requests[40]].endpoint == rig.started[requests[17]].endpoint


def test_a_large_fleet_still_finds_the_cached_prefix_and_the_only_pool_that_is_big_enough():
    rig = fleet(20)
    first = rig.submit(4000, 100, text="history")
    assert rig.started[rig.submit(4100, 100, text="history")].endpoint == rig.started[first].endpoint
    rig.scheduler.open_endpoint(EndpointId("big"), pool(64_000), 0)
    rig.submit(20_000, 100)
    assert rig.started[rig.submit(20_000, 100)].endpoint == EndpointId("big")


def test_an_engine_that_looks_busier_than_two_blocked_ones_gets_work_at_its_next_scrape():
    pools = {EndpointId(name): pool(max_num_seqs=1) for name in "ab"} | {EndpointId("c"): pool()}
    rig = Rig(pools)
    rig.submit(2000, 900, backend="c")
    for name in "aabb":
        rig.submit(10, 900, backend=name)
    request = rig.submit(10, 900)
    rig.scheduler.observe(EndpointId("c"), EndpointMetrics(0.3, 1, 0), 0)
    rig.settle()
    assert rig.started[request].endpoint == EndpointId("c")


@pytest.mark.parametrize("tenants", [1, 20])
@pytest.mark.parametrize("backend", [None, "1"])
def test_those_pinned_to_a_full_engine_hide_nobody_from_the_other_engines(backend, tenants):
    rig = fleet(3)
    for number in range(20):
        rig.submit(4000, 100, backend="0", tenant=Tenant(str(number % tenants)))
    rig.wait(1)
    assert rig.submit(5000, 100, backend=backend, tenant=Tenant("0")) in rig.started
    assert len(rig.started) == 2


def test_a_pinned_request_keeps_its_place_against_one_that_could_go_anywhere():
    rig = fleet(2)
    rig.submit(6000, 100, backend="1")
    running = rig.submit(3000, 100, backend="0")
    pinned = rig.submit(5000, 100, backend="0", priority=Priority.INTERACTIVE)
    assert rig.submit(2000, 1000) not in rig.started
    rig.finish(running)
    assert pinned in rig.started


@pytest.fixture
def checks(monkeypatch):
    counts, check = Counter(), admission.check
    monkeypatch.setattr(admission, "check", lambda *args: counts.update(["made"]) or check(*args))
    return counts


def test_an_arrival_at_a_full_fleet_is_tried_on_two_engines(checks):
    rig = fleet(30)
    for _ in range(50):
        rig.submit(5000, 100)
    checks.clear()
    rig.submit(5000, 100)
    assert checks["made"] == 2 * 8


def test_waiters_that_hang_up_together_share_one_pass(checks):
    rig, clock = fleet(1), Clock()
    driver = Driver(rig.scheduler, lambda: clock.now_s, clock.after)
    requests = [new_request(5000, 100) for _ in range(200)]
    for request in requests:
        driver.submit(request, lambda decision: None)
    for request in requests[1:-8]:
        driver.finish(request, Outcome.CANCELLED)
    clock.at(0.5, partial(driver.refuse_unsent))
    clock.run()
    assert checks["made"] == 1 + 2 + 8  # the first, the second as it came and in line, and the rest
