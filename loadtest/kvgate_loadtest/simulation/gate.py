"""The proxy's own driver and scheduler, told only what the live proxy could tell them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from random import Random

from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.levels import Levels
from kvgate_loadtest.simulation.backend import Backend, Ending, Exchange, prefix_hashes
from kvgate_loadtest.simulation.clients import Visit
from kvgate_loadtest.simulation.clock import Clock, Ticker
from kvgate_policies.admission.scratch import Logits, ScratchLimits
from kvgate_policies.cost import Cost, Prompt, hash_block_tokens_for
from kvgate_policies.decisions import Decision, Refusal, Refuse, SendChunk, Start
from kvgate_policies.driver import KEEP_ALIVE_S, SCRAPE_INTERVAL_S, Driver
from kvgate_policies.endpoint.info import CacheConfig, EndpointId
from kvgate_policies.queue.limits import Limiters, Used
from kvgate_policies.request import PREFILLING, Outcome, Request, Tenant, Usage
from kvgate_policies.scheduler import Scheduler
from kvgate_policies.settings import Policy, Settings

MODEL = "simulated"
_BYTES_PER_TOKEN = 4
_OPENING_EVENTS, _CLOSING_EVENTS = 1, 1
"""A chat stream has an event for the role, and one for its end, beside those for its tokens."""
_HTTP_STATUS = {Ending.ANSWERED: 200, Ending.TOO_LONG: 400, Ending.OVERLOADED: 503}


def pool_of(card: Card, *, flags_known: bool = False) -> CacheConfig:
    """What `/metrics` and `/v1/models` reveal, and the flags that only an operator can tell."""
    return CacheConfig(
        frozenset({MODEL}),
        card.blocks - 1,
        card.block_tokens,
        card.context_tokens,
        card.prefix_caching,
        card.full_context_blocks if card.window_tokens else None,
        card.max_sequences if flags_known else None,
        card.step_tokens if flags_known else None,
        card.host_tier_tokens or None,
    )


def scratch_of(card: Card) -> ScratchLimits:
    """The limits that an operator who knew the card would set."""
    return ScratchLimits(
        headroom_bytes=int(card.scratch_bytes),
        vocab_size=card.vocab_size,
        logits=Logits(card.logit_rows, card.logit_bytes),
        step_tokens=card.step_tokens,
    )


def tell_client(visit: Visit, refusal: Refusal) -> None:
    retry_s = refusal.retry_after_s
    visit.refuse(refusal.reason.value, retryable=retry_s is not None, retry_after_s=retry_s)


class Gate:
    def __init__(
        self,
        clock: Clock,
        backends: list[Backend],
        settings: Settings,
        *,
        seed: int = 0,
        tenants: Iterable[Tenant] = (),
        scratch: ScratchLimits | None = None,
        flags_known: bool = False,
        cached_tokens_known: bool = False,
        tier_size_known: bool = True,
        count_s: float | None = None,
        refuse: Callable[[Visit, Refusal], None] = tell_client,
    ) -> None:
        """With `count_s`, a prompt takes so long to count, and may start on a bound meanwhile."""
        self.scheduler = Scheduler(settings, Random(seed))
        self.driver = Driver(self.scheduler, lambda: clock.now_s, clock.after)
        self._clock, self._refuse = clock, refuse
        self._levels = Levels(settings, tenants)
        self._limiters = Limiters()
        self._observing = settings.policy is Policy.OBSERVE
        self._backends = {EndpointId(backend.name): backend for backend in backends}
        self._flags_known, self._cached_tokens_known = flags_known, cached_tokens_known
        self._tier_size_known, self._count_s = tier_size_known, count_s
        self._hash_block_tokens = hash_block_tokens_for(each.engine.card.block_tokens for each in backends)
        self._requests: dict[Visit, Request] = {}
        self._sent: dict[Visit, tuple[Backend, Exchange]] = {}
        self._open: dict[EndpointId, int] = {}
        """Each open endpoint, and how often its backend had crashed when it was measured."""
        self._scraper = Ticker(clock, SCRAPE_INTERVAL_S, self._scrape)
        if scratch is not None:
            for endpoint in self._backends:
                self.scheduler.limit_scratch(endpoint, scratch)
        self._scrape()

    @property
    def waiting(self) -> int:
        return len(self._requests) - sum(each.slice_tokens is None for _, each in self._sent.values())

    def submit(self, visit: Visit) -> None:
        call = visit.result.call
        logprobs = call.prompt_logprobs is not None
        cost = Cost(
            [Prompt(call.prompt_tokens, prefix_hashes(call, visit.serial, self._hash_block_tokens))],
            max_tokens=call.max_tokens,
            hash_block_tokens=self._hash_block_tokens,
            reads_cache=not logprobs,
            sliceable=not logprobs,
            prompt_logprobs=call.prompt_logprobs,
        )
        request = Request(
            MODEL,
            "chat",
            cost,
            self._clock.now_s,
            call.streamed,
            self._levels.tenant(call.tenant),
            self._levels.priority(call),
            body_bytes=call.prompt_tokens * _BYTES_PER_TOKEN,
            has_answers=any(message.role == "assistant" for message in call.messages),
        )
        if refusal := self._enter(request):
            self._refuse(visit, refusal)
            return
        self._requests[visit] = request
        self._scraper.start()
        if self._count_s is not None and not logprobs:
            request.cost = Cost([Prompt(request.body_bytes)], call.max_tokens, exact=False)
            if self.scheduler.accepts_bound(request, self._clock.now_s):
                self._clock.after(self._count_s, partial(self.driver.update_cost, request, cost))
            else:
                request.cost = cost
        self.driver.submit(request, partial(self._carry_out, visit))
        if request.streamed and request.status is not PREFILLING:
            self._clock.after(KEEP_ALIVE_S, partial(self.driver.promise, request))

    def hang_up(self, visit: Visit) -> None:
        if sent := self._sent.pop(visit, None):
            backend, exchange = sent
            backend.abort(exchange)
        self._finish(visit, Outcome.CANCELLED)

    def _enter(self, request: Request) -> Refusal | None:
        if self._observing or not any(request.tenant.limits):
            return None
        limiter, now_s = self._limiters.of(request.tenant), self._clock.now_s
        refusal = limiter.enter_request(request, now_s)
        return refusal or limiter.enter_tokens(request, limiter.estimate(request.cost), now_s)

    def _leave(self, request: Request) -> None:
        used = Used(request.cost.prompt_tokens, request.cached_tokens, request.generated_tokens)
        if limiter := self._limiters.get(request.tenant.name):
            limiter.leave(request, used if used.output_tokens else Used(), self._clock.now_s)

    def _finish(self, visit: Visit, outcome: Outcome, usage: Usage | None = None) -> None:
        request = self._requests.pop(visit)
        self.driver.finish(request, outcome, usage)
        self._leave(request)

    def _carry_out(self, visit: Visit, decision: Decision) -> None:
        call = visit.result.call
        match decision:
            case Start(request, endpoint):
                on_token = partial(self._token, visit, request) if request.streamed else None
                exchange = Exchange(call, visit.serial, partial(self._ended, visit, endpoint), on_token)
            case SendChunk(_, endpoint, end_token, is_probe):
                on_end = partial(self._chunk_ended, visit, endpoint, is_probe or self._cached_tokens_known)
                exchange = Exchange(call, visit.serial, on_end, slice_tokens=end_token)
            case Refuse(_, refusal):
                self._leave(self._requests.pop(visit))
                if sent := self._sent.pop(visit, None):
                    sent[0].abort(sent[1])
                self._refuse(visit, refusal)
                return
        assert visit not in self._sent, "a request was sent twice at once"
        assert endpoint in self._open, "a request was sent to a closed endpoint"
        self._sent[visit] = self._backends[endpoint], exchange
        self._backends[endpoint].send(exchange)

    def _token(self, visit: Visit, request: Request) -> None:
        if visit.result.received_tokens:
            request.counter[0] += 1
        else:
            self.driver.first_token(request)
            request.counter[0] += _OPENING_EVENTS
        visit.result.saw_tokens(self._clock.now_s)

    def _chunk_ended(
        self, visit: Visit, endpoint: EndpointId, tells_hit: bool, exchange: Exchange, ending: Ending
    ) -> None:
        del self._sent[visit]
        self._close_if_lost(endpoint, ending)
        cached = exchange.sequence.cached_tokens if exchange.sequence and tells_hit else None
        self.driver.chunk_ended(self._requests[visit], ok=ending is Ending.ANSWERED, cached_tokens=cached)

    def _ended(self, visit: Visit, endpoint: EndpointId, exchange: Exchange, ending: Ending) -> None:
        del self._sent[visit]
        self._close_if_lost(endpoint, ending)
        request, usage = self._requests[visit], None
        if ending is Ending.UNREACHABLE and self.driver.retry(request):
            return
        if request.events:
            request.counter[0] += _CLOSING_EVENTS
        if ending is Ending.ANSWERED and exchange.sequence and not request.streamed:
            usage = Usage(exchange.sequence.prompt_tokens, exchange.sequence.generated)
        self._finish(visit, Outcome.of_status(_HTTP_STATUS.get(ending)), usage)
        visit.end(exchange, ending)

    def _close_if_lost(self, endpoint: EndpointId, ending: Ending) -> None:
        if ending in (Ending.BROKEN, Ending.UNREACHABLE) and self._open.pop(endpoint, None) is not None:
            self.scheduler.close_endpoint(endpoint, self._clock.now_s)

    def _scrape(self) -> bool:
        now_s = self._clock.now_s
        for endpoint, backend in self._backends.items():
            if not backend.up or self._open.get(endpoint) != backend.crashes:
                self._close_if_lost(endpoint, Ending.UNREACHABLE)
            if backend.up and endpoint not in self._open:
                self._open[endpoint] = backend.crashes
                config = pool_of(backend.engine.card, flags_known=self._flags_known)
                config = config if self._tier_size_known else replace(config, host_tokens=None)
                self.scheduler.open_endpoint(endpoint, config, now_s)
            if backend.up and (metrics := backend.scrape()):
                self.scheduler.observe(endpoint, metrics, now_s)
        self.driver.schedule()
        return bool(self._requests)
