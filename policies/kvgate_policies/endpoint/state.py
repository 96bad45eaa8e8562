"""One engine as the gate believes it to be. Events change that here; the policies only read it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvgate_policies import tuning
from kvgate_policies.admission.scratch import ScratchBudget
from kvgate_policies.cache.audit import Expected
from kvgate_policies.cache.engine_cache import EngineCache
from kvgate_policies.cache.sessions import Session
from kvgate_policies.endpoint.allocation import Allocation
from kvgate_policies.endpoint.forecast import Forecast
from kvgate_policies.endpoint.info import CacheConfig, EndpointId, EndpointMetrics
from kvgate_policies.endpoint.kv_cache import KVCacheManager
from kvgate_policies.endpoint.levels import ProtectedLevels
from kvgate_policies.endpoint.prefill_queue import Prefill, PrefillQueue
from kvgate_policies.endpoint.sampler import Sampler
from kvgate_policies.endpoint.scrapes import Scrapes
from kvgate_policies.endpoint.step_clock import Decode, StepClock
from kvgate_policies.predictors.hybrid_cost import HybridCost
from kvgate_policies.predictors.latency import LatencyPredictor, Work
from kvgate_policies.predictors.output_length import Floats
from kvgate_policies.request import ADMITTED, DECODING, PREFILLING, Outcome, Priority, Request, Usage
from kvgate_policies.settings import Policy, Settings


class Endpoint:
    def __init__(
        self,
        id: EndpointId,
        config: CacheConfig,
        settings: Settings,
        scratch: ScratchBudget,
        latency: LatencyPredictor,
    ) -> None:
        self.id = id
        self.settings = settings
        self.scratch = scratch
        self.cache = EngineCache(id, config)
        self.kv_cache = KVCacheManager(self.cache.prefixes)
        self.latency = latency
        self.clock = StepClock(latency)
        self.prefills = PrefillQueue(self.latency, self.clock)
        self.sampler = Sampler(self.latency, self.clock, self.prefills)
        self.chunking: dict[Request, None] = {}
        """The requests that are admitted and not yet sent."""
        self.last_foreground_s = -math.inf
        """When it last admitted a request that was not `batch`."""
        self.last_patient_s = -math.inf
        """When it was last sent prefill that could have waited for others."""
        self.last_quick_s = -math.inf
        """When it last admitted a request that would gain by passing a long prefill."""
        self._refills_s: deque[float] = deque(maxlen=tuning.MEMORY_REQUESTS)
        self.output_blocks = 0
        """Beyond the prompts', at the last scrape."""
        self.open(config)

    # Questions

    def is_idle(self, now_s: float) -> bool:
        return not self.kv_cache.allocations and not self.scrapes.external_sequences(now_s)

    @property
    def max_num_seqs(self) -> int | None:
        return self.config.max_num_seqs or self.scrapes.max_num_seqs

    @property
    def step_s(self) -> float:
        return self.clock.step_s

    @property
    def load(self) -> float:
        """At a glance: the share of its pool that is taken or, if more, of its cache that is leased."""
        output_blocks = self.output_blocks if self.kv_cache.allocations or self.scrapes.is_shared else 0
        taken = (self.kv_cache.prompt_blocks + max(output_blocks, 0)) / self.config.blocks
        return max(taken, self.cache.prefixes.leased_blocks / self.cache.blocks)

    @property
    def lease_capacity(self) -> float:
        """In blocks: its cache, less what other requests and the answers take, which is never over half."""
        prefixes, pool = self.cache.prefixes, self.config.blocks
        unhashed = self.kv_cache.prompt_blocks - prefixes.held_blocks + max(self.output_blocks, 0)
        taken = min(prefixes.held_unleased_blocks + unhashed, pool / 2)
        on_gpu = pool - taken
        if hybrid := self.hybrid_cost:
            lengths = np.array(
                [each.blocks * self.config.block_tokens for each in self.cache.leases.by_session.values()]
            )
            on_gpu = (on_gpu - hybrid.extra_blocks(lengths).sum()) / max(hybrid.linear_share, 1e-3)
        return max(on_gpu, self.cache.host.blocks - taken)

    @property
    def pool_refill_s(self) -> float:
        """How long a pool of the longest prompts takes to prefill. A slow spell must not stretch that."""
        return sorted(self._refills_s)[len(self._refills_s) // 4] if self._refills_s else math.inf

    def has_ample_room(self, request: Request) -> bool:
        """Whether the pool would be so empty with it that no forecast could object."""
        tokens = self.kv_cache.expected_tokens + request.estimate.tokens
        return (
            tokens / self.config.block_tokens + self.output_blocks <= tuning.AMPLE_FILL * self.config.blocks
        )

    def is_quick(self, prefill_s: float) -> bool:
        """In a pool that is always full, only the whole step is well measured."""
        return prefill_s < tuning.QUICK_STEPS * self.latency.bare_step_s or prefill_s < self.step_s

    def allocation_for(self, request: Request) -> Allocation:
        """What it takes here, or would if it were admitted."""
        if allocation := self.kv_cache.allocations.get(request):
            return allocation
        allocation = request.allocations.get(self.id)
        if allocation is None or allocation.config is not self.config or allocation.cost is not request.cost:
            allocation = request.allocations[self.id] = Allocation(request.cost, self.config)
        return allocation

    def cached_tokens(self, request: Request) -> int:
        """Of its first prompt, in any tier."""
        chunked_tokens = self.allocation_for(request).chunked_tokens if request in self.chunking else 0
        return sum(self.cache.hit(request.cost, request.cost.prompts[0], chunked_tokens))

    def prefill_left(self, request: Request) -> Work:
        return self.cache.uncached(self.allocation_for(request)).work

    def prefill_s(self, allocation: Allocation) -> float:
        return self.latency.prefill_s(self.cache.uncached(allocation).work)

    def copy_s(self, request: Request) -> float:
        """From host memory. It delays the request, but runs beside the steps."""
        token_s = self.cache.host.token_s
        return token_s and token_s * self.cache.uncached(self.allocation_for(request)).host_tokens

    def refill_s(self, prompt_tokens: int, blocks: float) -> float:
        """How long it takes to fill so many blocks with such prompts."""
        return self.latency.prefill_s(Work(1, prompt_tokens / 2)) * blocks * self.config.block_tokens

    def forecast(self, now_s: float) -> Forecast:
        scrapes = self.scrapes
        self._forecast.refresh(scrapes.external_blocks(now_s), scrapes.external_sequences(now_s))
        return self._forecast

    def allocated_blocks(self) -> float:
        """Every admitted prompt, and what has been generated so far."""
        blocks = self._linear_blocks()
        if self.hybrid_cost and self.kv_cache.allocations:
            lengths, sequences = self._sequence_lengths()
            extra_blocks = self.hybrid_cost.extra_blocks(lengths) @ sequences
            return blocks * self.hybrid_cost.linear_share + float(extra_blocks)
        return blocks

    # What the backend says

    def open(self, config: CacheConfig) -> None:
        """It may have restarted, so forget what it held, but not how fast it is."""
        self.config = config
        self.is_open = True
        self.cache.leases.clear()
        self.cache = EngineCache(self.id, config)
        running, self.kv_cache = self.kv_cache.allocations, KVCacheManager(self.cache.prefixes)
        self.scrapes = Scrapes()
        self.hybrid_cost = None
        if config.full_context_blocks:
            linear_blocks = config.blocks_for(config.max_model_len)
            self.hybrid_cost = HybridCost(linear_blocks, config.full_context_blocks, config.max_model_len)
        for request in running:  # in blocks that may be of another size
            self.kv_cache.allocate(request, self.allocation_for(request))
        self.configure(self.settings)

    def update(self, config: CacheConfig) -> None:
        """The same process, measured again. Adapters come and go, and vLLM states its tier after a step."""
        if replace(config, models=self.config.models, host_tokens=self.config.host_tokens) == self.config:
            self.config = config
            self.cache.host.take_stated(config.host_tokens)
        else:
            self.open(config)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        if not settings.sessions.enabled:
            self.cache.leases.clear()
        self.protected = ProtectedLevels(settings, self.config.models, self.kv_cache.allocations)
        strict = settings.policy is Policy.STRICT
        self._forecast = Forecast(self.config, self.kv_cache, self.clock, self.hybrid_cost, strict=strict)

    def observe(self, metrics: EndpointMetrics, now_s: float) -> None:
        """Correct what is believed by a fresh scrape."""
        ours, decoding = self.kv_cache.sequences, self.clock.sequences
        generated, hits = self.scrapes.counted_since_last(metrics)
        self.clock.correct(generated if generated and not self.scrapes.external_sequences(now_s) else None)
        self.cache.host.observe(metrics)
        self.cache.audit.count(hits, now_s)
        self.sampler.on_scrape(metrics, now_s, not_decoding=ours - decoding)

        observed = metrics.usage * self.config.blocks
        if self.hybrid_cost and metrics != self.scrapes.last and 0 < metrics.running == ours == decoding:
            self.hybrid_cost.learn(self._linear_blocks(), *self._sequence_lengths(), observed)
        allocated = self.allocated_blocks()
        on_their_way = self.prefills.due_after(now_s - tuning.SCRAPE_SKEW_STEPS * self.step_s)
        may_wait = max(on_their_way, ours - (self.max_num_seqs or ours))
        self.scrapes.add(metrics, now_s, blocks=observed - allocated, sequences=ours, may_wait=may_wait)
        self.scrapes.find_limit(metrics, decoding + self.scrapes.external_sequences(now_s), on_their_way)
        self.output_blocks = int(max(allocated, observed)) - self.kv_cache.prompt_blocks
        self._evict()

    # A request's life here

    def advance(self, now_s: float) -> None:
        """Let time pass: steps are made, and the prefills of unstreamed requests end unseen."""
        self.cache.leases.drop_oldest(now_s)
        self.clock.advance(now_s - self.prefills.spent_s(now_s))
        for prefill in self.prefills.end_due(now_s):
            self.sampler.on_prefill(prefill)
            missed_s = 0.0 if self.prefills or self.clock.has_streams else now_s - prefill.due_s
            self._begin_decode(prefill, now_s, steps_ago=missed_s / self.step_s)

    def admit(self, request: Request, now_s: float) -> None:
        request.become(ADMITTED)
        request.endpoint, allocation = self.id, self.allocation_for(request)
        self.cache.admit(request, allocation)
        self._allocate(request, allocation)
        self.chunking[request] = None
        if request.priority is not Priority.BATCH:
            self.last_foreground_s = now_s
        if self.is_quick(self.prefill_s(allocation)):
            self.last_quick_s = now_s

    def lease(self, request: Request, session: Session) -> None:
        is_timed = self.latency.is_trusted and not self.latency.is_disturbed
        if is_timed and not (self._refills_s and self.cache.leases.is_held_by(session)):
            self._refills_s.append(self.refill_s(self.config.max_model_len, self.config.blocks))
        self.cache.leases.grant(request, session, self.allocation_for(request))

    def send_chunk(self, request: Request, tokens: int, now_s: float) -> None:
        allocation = self.kv_cache.allocations[request]
        work = Work.between(self.cached_tokens(request), tokens)
        self._send(request, allocation, work, now_s, signals=True)
        allocation.chunked_tokens, allocation.chunk_sent_s = tokens, now_s
        self._fill_cache(self._chunked_hashes(request))

    def end_chunk(self, request: Request, now_s: float, *, ok: bool, cached_tokens: int | None) -> None:
        if not ok:
            self.prefills.drop(request, now_s)
            self.cache.audit.note("chunks", request.tenant.name, now_s, hit=False)
            request.cost.sliceable = False
            return
        prefill = self._end_prefill(request, now_s)
        self.cache.prefixes.confirm(self._chunked_hashes(request))
        self._time(prefill, now_s)
        self.cache.audit.confirm(request, now_s, cached_tokens)

    def send(self, request: Request, now_s: float) -> None:
        request.become(PREFILLING)
        work = self.cache.uncached(allocation := self.kv_cache.allocations[request]).work
        prefill = self._send(request, allocation, work, now_s, signals=request.streamed)
        if allocation.chunked_tokens:
            prefill.saved_s = self.latency.prefill_s(Work.between(0, allocation.chunked_tokens))
        del self.chunking[request]
        self._fill_cache(allocation.prompts)

    def first_token(self, request: Request, now_s: float) -> None:
        self.scratch.end_prefill(request)
        prefill = self._end_prefill(request, now_s)
        self._confirm(request, now_s)
        if prefill.saved_s:  # had it missed its chunks, it would have taken that much longer
            self.cache.audit.note(
                "chunks", request.tenant.name, now_s, hit=now_s - prefill.due_s < prefill.saved_s
            )
        self._begin_decode(prefill, now_s)
        self._time(prefill, now_s)

    def update_cost(self, request: Request) -> None:
        self._free(request, unhashed_blocks=0)  # the engine never held the bound
        self._allocate(request, allocation := self.allocation_for(request))
        if request.status is DECODING:
            decode = self.clock.leave(request)
            decode.allocation = allocation
            self.clock.join(request, decode)
        if request in self.prefills:
            self.prefills.resize(request, self.cache.uncached(allocation).work)
        if request.status is not ADMITTED:
            self._fill_cache(allocation.prompts)

    def release(self, request: Request, outcome: Outcome, usage: Usage | None, now_s: float) -> None:
        allocation, completed = self.kv_cache.allocations[request], outcome is Outcome.COMPLETED
        if completed and request.status is PREFILLING:
            self._begin_decode(self._end_prefill(request, now_s), now_s)
        if completed:
            self._confirm(request, now_s)
            if request.session:
                self.cache.leases.renew(request.session)
        self.cache.audit.forget(request)
        self.prefills.drop(request, now_s)
        self.chunking.pop(request, None)
        allocation.chunked_tokens = 0
        generated = usage.answer_tokens / allocation.sequences if usage else self.clock.generated(request)
        if request.status is DECODING:
            decode = self.clock.leave(request)
            self.sampler.on_end(request, decode, generated, now_s, completed=completed, counted=bool(usage))
        self._free(request, allocation.own_blocks(generated))
        self.cache.evict(self.config.blocks)
        request.endpoint, request.generated_tokens = None, round(generated * allocation.sequences)

    def check_invariants(self) -> None:
        self.kv_cache.check_invariants()
        self.cache.leases.check_invariants()
        self._forecast.check_invariants()
        running = self.kv_cache.allocations
        assert all(request.endpoint == self.id for request in running)
        assert set(self.chunking) == {request for request in running if request.status is ADMITTED}
        assert set(self.clock.decoding) == {request for request in running if request.status is DECODING}
        assert all(request in self.prefills for request in running if request.status is PREFILLING)
        assert len(self.prefills) == sum(request in self.prefills for request in running)
        assert self.clock.sequences == sum(running[request].sequences for request in self.clock.decoding)
        assert running or self.scratch.is_empty

    def _allocate(self, request: Request, allocation: Allocation) -> None:
        self.kv_cache.allocate(request, allocation)
        self.scratch.take(request, request.cost)
        self._forecast.add(request, allocation)

    def _free(self, request: Request, unhashed_blocks: int) -> None:
        self.kv_cache.free(request, unhashed_blocks)
        self.scratch.give_back(request)
        self._forecast.remove(request)

    def _send(
        self, request: Request, allocation: Allocation, work: Work, now_s: float, *, signals: bool
    ) -> Prefill:
        if self.protected.outranks(request.slo):
            self.last_patient_s = now_s
        if not self.prefills:
            self.sampler.time_streams(now_s)
        prefill = self.prefills.send(request, work, now_s, signals=signals)
        if self.cache.uncached(allocation).host_tokens:
            prefill.alone, prefill.overtaken = False, True
        if tokens := allocation.chunked_tokens:
            self.cache.audit.expect(request, Expected(request.tenant.name, tokens, "chunks", tokens))
        return prefill

    def _confirm(self, request: Request, now_s: float) -> None:
        self.cache.prefixes.confirm(self.kv_cache.allocations[request].prompts)
        self.cache.audit.confirm(request, now_s)

    def _end_prefill(self, request: Request, now_s: float) -> Prefill:
        *unseen, prefill = self.prefills.end(request)
        self.sampler.on_prefill(prefill)
        for earlier in unseen:
            self._begin_decode(earlier, now_s)
        return prefill

    def _begin_decode(self, prefill: Prefill, now_s: float, steps_ago: float = 0.0) -> None:
        request, first_step = prefill.request, self.clock.steps - steps_ago
        request.become(DECODING)
        self.clock.join(request, Decode(self.kv_cache.allocations[request], prefill.sent, first_step, now_s))

    def _time(self, prefill: Prefill, now_s: float) -> None:
        self.sampler.time_streams(now_s)
        if self.kv_cache.sequences < (self.max_num_seqs or math.inf):  # else it may have waited for a slot
            self.sampler.time_prefill(prefill, now_s)

    def _chunked_hashes(self, request: Request) -> list[Sequence[int]]:
        allocation = self.allocation_for(request)
        hashes = allocation.chunked_tokens // request.cost.hash_block_tokens
        return [prompt[:hashes] for prompt in allocation.prompts]

    def _fill_cache(self, prompts: list[Sequence[int]]) -> None:
        self.cache.prefixes.send(prompts)
        self._evict()

    def _evict(self) -> None:
        self.cache.evict(self.config.blocks - self.kv_cache.prompt_blocks - self.output_blocks)

    def _linear_blocks(self) -> int:
        running, generated = self.kv_cache.allocations, self.clock.generated
        own_blocks = sum(allocation.own_blocks(generated(request)) for request, allocation in running.items())
        return self.cache.prefixes.held_blocks + own_blocks

    def _sequence_lengths(self) -> tuple[Floats, Floats]:
        """Each request's length, and how many sequences it has."""
        running = self.kv_cache.allocations
        lengths = [
            each.longest_prompt_tokens + self.clock.generated(request) for request, each in running.items()
        ]
        return np.array(lengths), np.array([float(each.sequences) for each in running.values()])
