"""Any events in any order keep the books whole. The world is tiny, so that everything collides."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Refuse, SendChunk, Start
from kvgate_policies.endpoint.info import EndpointId, EndpointMetrics
from kvgate_policies.request import Outcome, Priority, Request, Tenant, Usage
from kvgate_policies.scheduler import Scheduler
from kvgate_policies.settings import Policy, QueueLimits, Settings, Slo
from tests.scheduler.rig import pool, prompt

POOLS = [EndpointId("a"), EndpointId("a", 1), EndpointId("b")]


class World:
    def __init__(self, seed, *, skips_line=True):
        self.rng, self.now_s, self.skips_line = Random(seed), 0.0, skips_line
        self.decided, self.history = None, []
        self.scheduler = Scheduler(self.settings(), Random(seed))
        self.live, self.verdicts, self.seen = {}, Counter(), Counter()

    def settings(self):
        rng = self.rng
        slo = rng.choice([Slo(), Slo(ttft_s=1), Slo(tpot_s=0.05), Slo(0.5, 0.001, 0.05, 0.2)])
        return Settings(rng.choice([*Policy, Policy.FORECAST]), slo, QueueLimits(20, 12, 5000))

    def cost(self):
        rng = self.rng
        prompts = [
            prompt(rng.choice([0, 1, 64, 65, 700, 3000, 9000]), rng.choice("xy"))
            for _ in range(rng.choice([1] * 9 + [0, 3, 3]))
        ]
        limit = rng.choice([None, 0, 1, 200, 10**9])
        floor, n = rng.choice([0, 0, limit or 0]), rng.choice([1, 1, 1, 4])
        return Cost(prompts, limit, floor, n, exact=rng.random() < 0.9, sliceable=len(prompts) == 1)

    def arrive(self):
        rng = self.rng
        request = Request("m", "chat", self.cost(), self.now_s, rng.random() < 0.7)
        request.tenant = Tenant(rng.choice("pqr"), rng.choice([1, 3]), rng.choice([1, 0.3]))
        request.priority, request.body_bytes = rng.choice(list(Priority)), rng.randrange(900)
        request.backend = rng.choice([None, None, None, "b"])
        self.scheduler.accepts_bound(request, self.now_s)
        assert [i for run in self.scheduler.partition(request) for i in run] == list(
            range(len(request.cost.prompts))
        )
        self.live[request] = None
        if self.skips_line:
            self.decided = self.scheduler.submit_and_schedule(request, self.now_s)
        else:
            self.scheduler.submit(request, self.now_s)
            self.decided = self.scheduler.schedule(self.now_s)

    def progress(self):
        if not self.live:
            return
        rng, scheduler = self.rng, self.scheduler
        request, last = rng.choice(list(self.live.items()))
        if rng.random() < 0.05:
            scheduler.update_cost(request, replace(self.cost(), exact=True, sliceable=False), self.now_s)
        elif isinstance(last, SendChunk):
            self.live[request] = None
            scheduler.chunk_ended(request, self.now_s, ok=rng.random() < 0.95)
        elif isinstance(last, Start) and rng.random() < 0.05:
            self.live[request] = None
            self.verdicts[request] -= 1
            scheduler.not_sent(request, self.now_s)
        elif isinstance(last, Start) and rng.random() < 0.5:
            scheduler.first_token(request, self.now_s)
            request.counter[0] += rng.randrange(100) * request.streamed
        elif last or rng.random() < 0.1:
            del self.live[request]
            usage = rng.choice([None, Usage(5, rng.randrange(500))])
            scheduler.finish(request, rng.choice([*Outcome, Outcome.COMPLETED]), self.now_s, usage)

    def backend_event(self):
        rng, scheduler, pool_id = self.rng, self.scheduler, self.rng.choice(POOLS)
        match rng.randrange(12):
            case 0:
                rng.choice([scheduler.close_endpoint, scheduler.remove_endpoint])(pool_id, self.now_s)
            case 1 | 2:
                facts = pool(
                    rng.choice([4096, 12_800]), max_model_len=10_000, prefix_caching=rng.random() < 0.9
                )
                facts = replace(facts, block_tokens=rng.choice([64, 64, 32, 48]))
                scheduler.open_endpoint(
                    pool_id, replace(facts, full_context_blocks=rng.choice([None, None, 60])), self.now_s
                )
            case 3:
                scheduler.configure(self.settings(), self.now_s)
            case _:
                counts = [rng.randrange(3) for _ in range(2)] + [
                    rng.choice([None, rng.randrange(999)]) for _ in range(4)
                ]
                scheduler.observe(pool_id, EndpointMetrics(rng.random() ** 3, *counts), self.now_s)

    def step(self):
        self.now_s, self.decided = self.now_s + self.rng.expovariate(30), None
        self.rng.choices([self.arrive, self.progress, self.backend_event], [2, 7, 1])[0]()
        for decision in self.scheduler.schedule(self.now_s) if self.decided is None else self.decided:
            request = decision.request
            self.history.append((self.now_s, request.arrived_s, *decision[1:]))
            assert self.live[request] is None, "a decision for a request that is not awaiting one"
            self.seen[type(decision)] += 1
            self.verdicts[request] += not isinstance(decision, SendChunk)
            assert self.verdicts[request] <= 1
            self.live[request] = decision
            waited_s = sum(request.waits.until(self.now_s).values())
            assert waited_s == pytest.approx(self.now_s - request.arrived_s), "a wait has no reason"
            if isinstance(decision, Refuse):
                del self.live[request]
        assert (
            self.scheduler.wake_s is None
            or self.scheduler.wake_s > self.now_s
            or self.scheduler._ledger.stale
        )
        self.scheduler.check_invariants()


@pytest.mark.parametrize("seed", range(12))
def test_invariants_hold_after_every_event_and_nothing_is_left(seed):
    world = World(seed)
    for _ in range(1200):
        world.step()
    assert world.seen[Start] and world.seen[Refuse]  # noqa: PT018
    for request in world.live:
        world.scheduler.finish(request, Outcome.CANCELLED, world.now_s)
    world.scheduler.check_invariants()
    report = world.scheduler.report(world.now_s)
    assert not any(stats.reserved_tokens or stats.running_requests for stats in report.pools)
    assert not any(waiting.requests for waiting in report.queue.values())


@pytest.mark.parametrize("seed", range(3))
def test_a_request_that_skips_an_empty_line_fares_as_if_it_had_stood_in_it(seed):
    skipping, standing = World(seed), World(seed, skips_line=False)
    for _ in range(500):
        skipping.step()
        standing.step()
    assert skipping.history == standing.history != []
