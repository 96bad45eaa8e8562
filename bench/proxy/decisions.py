"""The cost of the scheduler's decisions, with a full pool and a long queue, in virtual time."""

from collections.abc import Callable
from functools import partial
from random import Random
from statistics import median, quantiles
from time import thread_time

from bench.proxy.figures import Target, print_table
from bench.proxy.servers import BenchError, Rig
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.decisions import Start
from kvgate_policies.endpoint.info import CacheConfig, EndpointId, EndpointMetrics
from kvgate_policies.request import Outcome, Request, Tenant, Usage
from kvgate_policies.scheduler import Scheduler
from kvgate_policies.settings import QueueLimits, Settings

_RUNNING = 1000
_STEP_S = 0.02
_STEPS_PER_SCRAPE = 12
_POOL_ID = EndpointId("bench")
_POOL = CacheConfig(frozenset({"bench"}), blocks=21_500, block_tokens=64, max_model_len=32_768)
_TENANTS = [Tenant(f"tenant-{number}") for number in range(8)]


class _World:
    """An engine that gives every request a token a step, and a client for each one that leaves."""

    def __init__(self, queued: int) -> None:
        self.admissions_s: list[float] = []
        self.others_s: list[float] = []
        self.answer_tokens: dict[Request, int] = {}
        self._rng, self._now_s, self._generated_tokens = Random(0), 0.0, 0
        self._started: list[Request] = []
        self._queued, self._waiting, self._steps = queued, 0, 0
        limits = QueueLimits(max_wait_s=1e6, max_requests=1_000_000)
        self._scheduler = Scheduler(Settings(queue=limits), Random(0))
        self._scheduler.open_endpoint(_POOL_ID, _POOL, 0.0)
        while self._waiting < queued:
            self._scheduler.submit(self._arrival(), 0.0)

    def step(self) -> None:
        scheduler = self._scheduler
        now_s = self._now_s = self._now_s + _STEP_S
        self._generated_tokens += len(self.answer_tokens)
        for request, tokens in list(self.answer_tokens.items()):
            request.counter[0] += 1
            if request.events == tokens:
                del self.answer_tokens[request]
                usage = Usage(request.cost.prompt_tokens, tokens)
                self._decide_after(partial(scheduler.finish, request, Outcome.COMPLETED, now_s, usage))
        started, self._started = self._started, []
        for request in started:
            self.answer_tokens[request] = self._rng.randint(50, 500)
            self._decide_after(partial(scheduler.first_token, request, now_s))
        while self._waiting < self._queued:
            self._decide_after(partial(scheduler.submit, self._arrival(), now_s))
        self._steps += 1
        if self._steps % _STEPS_PER_SCRAPE == 0:
            self._scrape()

    def _scrape(self) -> None:
        blocks = sum(_POOL.blocks_for(each.cost.prompt_tokens + each.events) for each in self.answer_tokens)
        reading = EndpointMetrics(
            min(blocks / _POOL.blocks, 1), len(self.answer_tokens), 0, 0, self._generated_tokens
        )
        self._decide_after(partial(self._scheduler.observe, _POOL_ID, reading, self._now_s))

    def _arrival(self) -> Request:
        self._waiting += 1
        tokens = self._rng.randint(1000, 1100)
        prompt = Prompt(tokens, [self._rng.getrandbits(63) for _ in range(tokens // 64)])
        return Request("bench", "chat", Cost([prompt], 1000), self._now_s, tenant=self._rng.choice(_TENANTS))

    def _decide_after(self, event: Callable[[], None]) -> None:
        before_s = thread_time()
        event()
        decisions = self._scheduler.schedule(self._now_s)
        cost_s = thread_time() - before_s
        if not all(isinstance(decision, Start) for decision in decisions):
            raise BenchError("the scheduler refused or sliced a request")
        if decisions:
            self.admissions_s.append(cost_s / len(decisions))
        else:
            self.others_s.append(cost_s)
        self._started += [decision.request for decision in decisions]
        self._waiting -= len(decisions)


async def measure(rig: Rig, rounds: int) -> list[Target]:
    rows, admission_ms = [], {}
    for queued in (1_000, 10_000, 100_000):
        world = _World(queued)
        for _ in range(300):  # Long enough for the pool to fill, and for lengths to be learned.
            world.step()
        world.admissions_s, world.others_s, running = [], [], []
        for _ in range(60 * rounds):
            world.step()
            running.append(len(world.answer_tokens))
        if median(running) < _RUNNING:
            raise BenchError(f"only {median(running):.0f} requests were running")
        admission_ms[queued] = median(world.admissions_s) * 1e3
        rows.append(
            [f"{queued:,}", f"{median(running):,.0f}", *_spread(world.admissions_s), *_spread(world.others_s)]
        )
    print_table(["Queued", "Running", "Admission, median", "p99", "Any other event, median", "p99"], rows)
    return [
        Target("An admission with 10,000 queued, median", admission_ms[10_000], 1, "ms"),
        Target("The same with 100,000, against 10,000", admission_ms[100_000] / admission_ms[10_000], 2, "x"),
    ]


def _spread(costs_s: list[float]) -> list[str]:
    return [f"{cost_s * 1e3:.2f} ms" for cost_s in (median(costs_s), quantiles(costs_s, n=100)[-1])]
