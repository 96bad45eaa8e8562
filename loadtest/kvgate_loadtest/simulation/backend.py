"""A simulated engine on the virtual clock, and the requests that travel to it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

from kvgate_loadtest.call import Call, Message
from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.engine.core import Counters, Engine, OutOfMemoryError
from kvgate_loadtest.engine.sequence import Sequence
from kvgate_loadtest.simulation.clock import Clock
from kvgate_policies.endpoint.info import EndpointMetrics, Means

RESTART_S = 60.0
"""How long an engine that ran out of memory takes to come back."""


@dataclass(frozen=True, slots=True)
class Latency:
    """From sending a request until the engine's scheduler has it. Replies are seen at once."""

    base_s: float = 15e-3
    text_token_s: float = 6e-6
    id_token_s: float = 1.5e-6
    """A slice comes as token ids, which need parsing but no tokenizer."""


class Ending(StrEnum):
    ANSWERED = "answered"
    TOO_LONG = "prompt longer than the context"
    OVERLOADED = "engine_overloaded"
    BROKEN = "the engine died"
    UNREACHABLE = "connection refused"


@dataclass(slots=True, eq=False)
class Exchange:
    """One request to one engine. It ends once, unless it is aborted first."""

    call: Call
    serial: int
    """Stands for the text that is the call's own."""
    on_end: Callable[["Exchange", Ending], None]
    on_token: Callable[[], None] | None = None
    slice_tokens: int | None = None
    """Send only this many of the prompt's ids, for one token."""
    sequence: Sequence["Exchange"] | None = None
    closed: bool = False


def prefix_hashes(call: Call, serial: int, unit_tokens: int) -> list[int]:
    """One hash for each whole unit of a prompt. Two are equal if all the text up to there is."""
    if call.messages:
        return _history_hashes(call.messages, unit_tokens)
    units = call.prompt_tokens // unit_tokens
    hashes = _span_hashes(call, units, unit_tokens)
    own = hash((serial, 0, 0))
    hashes += range(own + len(hashes), own + units)
    return hashes


def _span_hashes(text: Call | Message, units: int, unit_tokens: int) -> list[int]:
    hashes: list[int] = []
    chain = 0
    for index, span in enumerate(text.spans, 1):
        chain = hash((chain, span))
        hashes += range(chain + len(hashes), chain + min(units, index * text.span_tokens // unit_tokens))
    return hashes


def _history_hashes(messages: Iterable[Message], unit_tokens: int) -> list[int]:
    """A unit is known by its place and by the message that holds its last token."""
    hashes: list[int] = []
    tokens = 0
    for message in messages:
        tokens += message.tokens
        if message.spans:
            hashes = _span_hashes(message, tokens // unit_tokens, unit_tokens)
        base = hash((message.id, 0, 1))
        hashes += range(base + len(hashes), base + tokens // unit_tokens)
    return hashes


class Backend:
    def __init__(self, name: str, card: Card, clock: Clock, latency: Latency) -> None:
        self.name = name
        self.engine: Engine[Exchange] = Engine(card)
        self.up = True
        self.crashes = 0
        self._clock, self._latency = clock, latency
        self._stepping = False
        self._earlier_preemptions = 0

    @property
    def preemptions(self) -> int:
        return self._earlier_preemptions + self.engine.counters.preemptions

    def send(self, exchange: Exchange) -> None:
        if exchange.slice_tokens is None:
            parse_s = exchange.call.prompt_tokens * self._latency.text_token_s
        else:
            parse_s = exchange.slice_tokens * self._latency.id_token_s
        self._clock.after(self._latency.base_s + parse_s, partial(self.receive, exchange))

    def abort(self, exchange: Exchange) -> None:
        exchange.closed = True
        if exchange.sequence is not None:
            self._clock.after(self._latency.base_s, partial(self.engine.abort, exchange.sequence))

    def scrape(self) -> EndpointMetrics | None:
        if not self.up:
            return None
        card, counters, gauges = self.engine.card, self.engine.counters, self.engine.gauges
        return EndpointMetrics(
            gauges.usage,
            gauges.running,
            gauges.waiting,
            preemptions=counters.preemptions,
            generated_tokens=counters.generated_tokens,
            prompt_tokens=counters.prompt_tokens,
            cache_hit_tokens=counters.cache_hit_tokens,
            deferred=gauges.deferred,
            host_hit_tokens=counters.host_hit_tokens if card.host_tier_tokens else None,
            host_load_s=counters.host_loaded_tokens * card.copy_token_s if card.host_tier_tokens else None,
            means=_means(counters) if counters.token_gaps else None,
        )

    def die(self, down_s: float, card: Card | None = None) -> None:
        """Fail everything in flight, and come back empty, perhaps with another card."""
        if not self.up:
            return
        dead, self.engine = self.engine, Engine(card or self.engine.card)
        self._earlier_preemptions += dead.counters.preemptions
        self.up = self._stepping = False
        self.crashes += 1
        for sequence in (*dead.running, *dead.loading, *dead.waiting):
            sequence.finished = True
            self.end(sequence.owner, Ending.BROKEN)
        self._clock.after(down_s, self._come_back)

    def receive(self, exchange: Exchange) -> None:
        call, card = exchange.call, self.engine.card
        if exchange.closed:
            return
        if not self.up:
            self.end(exchange, Ending.UNREACHABLE)
        elif call.prompt_tokens >= card.longest_tokens:
            self.end(exchange, Ending.TOO_LONG)
        elif self.engine.queue_limit_hit():
            self.end(exchange, Ending.OVERLOADED)
        else:
            exchange.sequence = _sequence_for(exchange, card)
            self.engine.add(exchange.sequence)
            if not self._stepping:
                self.begin_step()

    def end(self, exchange: Exchange, ending: Ending) -> None:
        if not exchange.closed:
            exchange.closed = True
            exchange.on_end(exchange, ending)

    def begin_step(self) -> None:
        try:
            step_s = self.engine.begin_step()
        except OutOfMemoryError:
            self.die(RESTART_S)
            return
        self._stepping = step_s is not None
        if step_s is not None:
            self._clock.after(step_s, partial(self.end_step, self.engine))

    def end_step(self, engine: Engine[Exchange]) -> None:
        if engine is not self.engine:
            return
        for sequence in engine.end_step():
            exchange = sequence.owner
            if exchange.on_token is not None and not exchange.closed:
                exchange.on_token()
            if sequence.finished:
                self.end(exchange, Ending.ANSWERED)
        self.begin_step()

    def _come_back(self) -> None:
        self.up = True


def _means(counters: Counters) -> Means:
    return Means(
        counters.token_gaps_s / counters.token_gaps,
        counters.prefill_s / counters.prefills,
        (counters.prompt_tokens - counters.cached_prompt_tokens) / counters.prefills,
        counters.prompt_tokens / counters.prefills,
    )


def _sequence_for(exchange: Exchange, card: Card) -> Sequence[Exchange]:
    call = exchange.call
    if call.messages:
        hashes = _history_hashes((*call.messages, call.answer(call.answer_tokens)), card.block_tokens)
    else:
        hashes = prefix_hashes(call, exchange.serial, card.block_tokens)
    if exchange.slice_tokens is not None:
        return Sequence(
            exchange, exchange.slice_tokens, 1, hashes[: exchange.slice_tokens // card.block_tokens]
        )
    room_tokens = card.longest_tokens - call.prompt_tokens
    answer_tokens = min(call.answer_tokens, call.max_tokens or room_tokens, room_tokens)
    logprobs = call.prompt_logprobs is not None
    return Sequence(exchange, call.prompt_tokens, answer_tokens, hashes, call.priority, logprobs)
