"""A scheduler that behaves as vLLM 0.35's does, with arithmetic for a forward pass and no clock.

The caller runs `begin_step`, lets the seconds that it returns go by, and runs `end_step`.
A step serves running sequences first and then the queue, which stops at the first that does not
fit. Admission looks at the prompt alone, so answers can outgrow the pool; then the newest or
least urgent sequence loses its blocks and goes back to the queue. One that finds more of its prompt
in the host tier takes blocks for it and steps aside until the load ends, and then goes first.
"""

from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Generic, NamedTuple

from sortedcontainers import SortedKeyList

from kvgate_loadtest.engine.cache import KvCache
from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.engine.host_tier import HostTier
from kvgate_loadtest.engine.sequence import Owner, Sequence

_RANK = attrgetter("rank")
_POLL_S = 1e-3
"""How soon an engine with nothing to compute notices that a load has ended."""


class OutOfMemoryError(Exception):
    """A step needed more scratch memory than there is. No request in the engine survives it."""


class Gauges(NamedTuple):
    usage: float = 0.0
    running: int = 0
    waiting: int = 0
    """For room in the pool, a sequence slot or a step."""
    deferred: int = 0
    """Waiting for a load from the host tier."""


@dataclass(slots=True)
class Counters:
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    cache_query_tokens: int = 0
    cache_hit_tokens: int = 0
    host_query_tokens: int = 0
    host_hit_tokens: int = 0
    host_loaded_tokens: int = 0
    prefills: int = 0
    prefill_s: float = 0.0
    token_gaps: int = 0
    token_gaps_s: float = 0.0


class Engine(Generic[Owner]):
    def __init__(self, card: Card) -> None:
        self.card = card
        self.cache = KvCache(card)
        self.tier = HostTier(card)
        self.running: list[Sequence[Owner]] = []
        self.loading: list[Sequence[Owner]] = []
        """Those that hold blocks and have not yet run, in the order of their loads."""
        self.waiting: SortedKeyList[Sequence[Owner], tuple[int, int]] = SortedKeyList(key=_RANK)
        self.counters = Counters()
        self.gauges = Gauges()
        """As of the last step's end, which is all that a scrape of vLLM sees."""
        self.peak_usage = 0.0
        self._unanswered_tokens = 0
        self._serials = count()
        self._stepping = False
        self._step_s = self._busy_s = 0.0
        """The sum of all steps, which times the loads: the engine never rests during one."""
        self._passed_over = 0
        """Those at the head of the queue that wait for blocks which another is loading."""

    @property
    def sequences(self) -> int:
        return len(self.running) + len(self.loading) + len(self.waiting)

    def queue_limit_hit(self, sequences: int = 1) -> str | None:
        """The flag under which vLLM would answer a new request with 503, if any."""
        card = self.card
        if card.max_queued_requests is not None and self.sequences + sequences > card.max_queued_requests:
            return "max_num_queued_reqs"
        if card.max_queued_tokens is not None and self._unanswered_tokens >= card.max_queued_tokens:
            return "max_num_queued_tokens"
        return None

    def add(self, sequence: Sequence[Owner]) -> None:
        assert 0 < sequence.prompt_tokens <= self.card.context_tokens - sequence.answer_tokens
        sequence.rank = (sequence.priority if self.card.priority_scheduling else 0, next(self._serials))
        self.waiting.add(sequence)
        self._unanswered_tokens += sequence.prompt_tokens

    def abort(self, sequence: Sequence[Owner]) -> None:
        """Harmless once it has finished."""
        if sequence.finished:
            return
        if not sequence.generated:
            self._unanswered_tokens -= sequence.prompt_tokens
        if sequence.blocks:
            self._finish(sequence)
        else:
            self.waiting.remove(sequence)
            sequence.finished = True
        if not self._stepping:
            self._publish()

    def begin_step(self) -> float | None:
        """Choose the next batch and return its duration, or None if nothing can run."""
        card = self.card
        alone = self.sequences == 1
        chunk_limit = card.step_tokens if alone else card.long_prefill_tokens or card.step_tokens
        preemptions = self.counters.preemptions
        budget = self._serve_running(chunk_limit)
        if (self.loading or self.waiting) and self.counters.preemptions == preemptions:
            budget = self._serve_waiting(chunk_limit, budget)
        self.peak_usage = max(self.peak_usage, self.cache.usage)
        if not self.running and not self.loading and self.counters.preemptions == preemptions:
            self._publish()
            return None
        self._stepping = True
        step_s = max(card.step_s, (card.step_tokens - budget) * card.prefill_token_s) + self._attention_s()
        if not self.running and self.loading and (loaded_at_s := self.loading[0].loaded_at_s) is not None:
            step_s = min(step_s, loaded_at_s - self._busy_s + _POLL_S)
        self._busy_s += step_s
        self._step_s = step_s
        return step_s

    def end_step(self) -> list[Sequence[Owner]]:
        """Finish the batch, and return the sequences with a new token, or a finished prefill."""
        advanced, done = [], []
        counters, prefills = self.counters, self.counters.prefills
        for sequence in self.running:
            if not sequence.chunk:
                continue
            if sequence.computed < sequence.prompt_tokens:
                counters.prefill_s += self._step_s
                if self.card.host_tier_tokens:
                    self.tier.store(sequence)
            sequence.computed += sequence.chunk
            sequence.chunk = 0
            if sequence.computed < sequence.prompt_tokens + sequence.generated:
                continue
            if not sequence.generated:
                self._end_prefill(sequence)
            advanced.append(sequence)
            sequence.generated += 1
            if sequence.generated >= sequence.answer_tokens:
                done.append(sequence)
        counters.generated_tokens += len(advanced)
        counters.token_gaps += (gaps := len(advanced) - (counters.prefills - prefills))
        counters.token_gaps_s += gaps * self._step_s
        for sequence in done:
            if not sequence.answer_tokens:
                sequence.generated = 0
                self.counters.generated_tokens -= 1
            self._finish(sequence)
        if self.loading:
            self._end_loads()
        self._stepping = False
        self._publish()
        return advanced

    def check_invariants(self) -> None:
        self.cache.check_invariants((*self.running, *self.loading))
        assert len(self.tier) <= self.card.host_blocks
        assert len(self.running) <= self.card.max_sequences
        assert sum(sequence.chunk for sequence in self.running) <= self.card.step_tokens
        assert not any(sequence.blocks or sequence.computed for sequence in self.waiting)
        unanswered = (
            s.prompt_tokens for s in (*self.running, *self.loading, *self.waiting) if not s.generated
        )
        assert self._unanswered_tokens == sum(unanswered)

    def _serve_running(self, chunk_limit: int) -> int:
        """Return what is left of the step's token budget."""
        budget = self.card.step_tokens
        for sequence in self.running.copy():
            if not sequence.blocks:
                continue  # It was preempted for one before it.
            chunk = sequence.prompt_tokens + sequence.generated - sequence.computed
            if chunk > 1:
                chunk = min(chunk, chunk_limit, budget)
            if sequence.computed + chunk >= sequence.room_tokens:
                while sequence.blocks and not self.cache.grow(sequence, sequence.computed + chunk):
                    budget += self._preempt(max(self.running, key=_RANK))
                if not sequence.blocks:
                    continue
            sequence.chunk = chunk
            budget -= chunk
            if not budget:
                break
        return budget

    def _serve_waiting(self, chunk_limit: int, budget: int) -> int:
        self._passed_over = 0
        while self.loading and self.loading[0].loaded_at_s is None and self._has_slot(budget):
            if self.cache.missing_blocks(self.loading[0]) + self._spare_blocks > self.cache.pool.free:
                return budget
            budget -= self._start(self.loading.pop(0), min(chunk_limit, budget))
        while len(self.waiting) > self._passed_over and self._has_slot(budget):
            sequence = self.waiting[self._passed_over]
            hit = self.cache.longest_hit(sequence)
            loads = self._continues_in_tier(sequence, len(hit.blocks))
            if loads and self._is_being_loaded(sequence, len(hit.blocks)):
                self._passed_over += 1
                continue
            # A load cannot be preempted, so it must leave room for every prefill that has begun.
            promised = sum(map(self.cache.missing_blocks, (*self.running, *self.loading))) if loads else 0
            if not self.cache.admit(sequence, hit, self._spare_blocks + promised):
                break
            del self.waiting[self._passed_over]
            sequence.host_blocks = range(0)
            host_tokens = self.tier.load(sequence, self._busy_s) if loads else 0
            self._count_hits(sequence, host_tokens)
            if loads:
                self.cache.set_aside(sequence, host_tokens)
                self.loading.append(sequence)
            else:
                budget -= self._start(sequence, min(chunk_limit, budget))
        return budget

    def _has_slot(self, budget: int) -> bool:
        return budget > 0 and len(self.running) < self.card.max_sequences

    @property
    def _spare_blocks(self) -> int:
        return int(self.card.watermark * self.card.blocks) if self.running else 0

    def _continues_in_tier(self, sequence: Sequence[Owner], index: int) -> bool:
        whole = index < sequence.tokens // self.card.block_tokens
        return whole and not sequence.prompt_logprobs and sequence.block_hash(index) in self.tier

    def _is_being_loaded(self, sequence: Sequence[Owner], index: int) -> bool:
        block_hash = sequence.block_hash(index)
        return any(
            other.loaded_at_s is not None
            and index in other.host_blocks
            and other.block_hash(index) == block_hash
            for other in self.loading
        )

    def _count_hits(self, sequence: Sequence[Owner], host_tokens: int) -> None:
        """vLLM leaves out those that follow a preemption."""
        if sequence.cached_tokens is not None:
            return
        sequence.cached_tokens = sequence.computed + host_tokens
        if self.card.host_tier_tokens:
            self.counters.host_query_tokens += sequence.prompt_tokens - sequence.computed
            self.counters.host_hit_tokens += host_tokens
        if self.card.prefix_caching and not sequence.prompt_logprobs:
            self.counters.cache_query_tokens += sequence.prompt_tokens
            self.counters.cache_hit_tokens += sequence.computed

    def _start(self, sequence: Sequence[Owner], most_tokens: int) -> int:
        """Return the tokens of its first chunk."""
        self.running.append(sequence)
        sequence.chunk = min(sequence.tokens - sequence.computed, most_tokens)
        fitted = self.cache.grow(sequence, sequence.computed + sequence.chunk)
        assert fitted, "a chunk is no bigger than the prompt that was just found to fit"
        return sequence.chunk

    def _end_loads(self) -> None:
        for sequence in self.loading:
            if sequence.loaded_at_s is not None and sequence.loaded_at_s <= self._busy_s:
                sequence.loaded_at_s = None
                self.counters.host_loaded_tokens += len(sequence.host_blocks) * self.card.block_tokens

    def _attention_s(self) -> float:
        """The batch's time in attention. Raises if one of its chunks overflows the scratch memory."""
        card = self.card
        context_tokens = pairs = 0.0
        for sequence in self.running:
            chunk = sequence.chunk
            if chunk == 1:
                context_tokens += sequence.computed + 0.5
            elif chunk:
                pairs += (sequence.computed + chunk / 2) * chunk
                if sequence.prompt_logprobs and card.logits_bytes(chunk) > card.scratch_bytes:
                    raise OutOfMemoryError(f"tried to allocate {card.logits_bytes(chunk) / 2**30:.2f} GiB")
        return context_tokens * card.context_token_s + pairs * card.attention_pair_s

    def _preempt(self, victim: Sequence[Owner]) -> int:
        """Return the tokens of this step that it had been given."""
        refund, victim.chunk = victim.chunk, 0
        self.running.remove(victim)
        self.cache.free(victim)
        self.waiting.add(victim)
        self.counters.preemptions += 1
        return refund

    def _end_prefill(self, sequence: Sequence[Owner]) -> None:
        self._unanswered_tokens -= sequence.prompt_tokens
        self.counters.prefills += 1
        self.counters.prompt_tokens += sequence.prompt_tokens
        self.counters.cached_prompt_tokens += sequence.cached_tokens or 0

    def _finish(self, sequence: Sequence[Owner]) -> None:
        sequence.finished = True
        (self.loading if sequence in self.loading else self.running).remove(sequence)
        self.tier.renew(sequence)
        self.cache.free(sequence)

    def _publish(self) -> None:
        passed_over = min(self._passed_over, len(self.waiting))
        waiting, deferred = len(self.waiting) - passed_over, len(self.loading) + passed_over
        self.gauges = Gauges(self.cache.usage, len(self.running), waiting, deferred)
