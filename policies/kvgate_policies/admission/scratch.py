"""Memory outside the KV pool: what a request's spike costs, and whether there is room for it.

Logits and activations live for one engine step, so the requests in prefill add up only as far as
one step can hold them. The engine chooses the chunks, so the worst batching is always assumed.
Logprobs already computed, host memory and media stay until their request is done, and add up in full.
Every GPU holds the whole logits tensor: the budget is one GPU's, whatever the parallelism.
"""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Reason, Refusal

_HOST_BYTES_PER_LOGPROB = 300  # one Python object each in vLLM's frontend
_HOST_BYTES_PER_COPIED_TOKEN = 40  # each child of a fan-out carries the prompt as a list of ints
_GPU_BYTES_PER_ANSWER_LOGPROB = 12
_LONG_ANSWER_TOKENS = 4096  # answer limits are routinely far above the answers


class Logits(NamedTuple):
    """How an engine computes prompt logprobs."""

    rows: int | None
    """The most rows that it holds at once; None is as many as one step has."""
    bytes_each: float
    whole_step: bool = False
    """One such request makes it compute a row for every token of the step, other requests' too."""

    def peak_bytes(self, tokens: int, vocab_size: int, step_tokens: int | None = None) -> int:
        rows = min(tokens, self.rows or tokens, step_tokens or tokens)
        return math.ceil(rows * vocab_size * self.bytes_each)


VLLM_LOGITS = Logits(rows=1024, bytes_each=2, whole_step=True)
OLDER_VLLM_LOGITS = Logits(rows=None, bytes_each=10)  # 16-bit logits, an fp32 softmax, and the ranking
SGLANG_LOGITS = Logits(rows=2048, bytes_each=12)


@lru_cache(maxsize=64)
def is_current_vllm(version: str | None) -> bool:
    """Whether it is 0.35 or later. A version that cannot be read counts as older."""
    try:
        return tuple(int(part) for part in (version or "").split(".")[:2]) >= (0, 35)
    except ValueError:
        return False


def vllm_logits(version: str | None) -> Logits:
    return VLLM_LOGITS if is_current_vllm(version) else OLDER_VLLM_LOGITS


class ScratchUse(NamedTuple):
    """What one request, or several together, ask for outside the pool."""

    widest_logprobs: int = 0
    """Entries for each scored token. The only field that does not add up."""
    scored_tokens: int = 0
    step_tokens: int = 0
    """The most tokens that it can put into one step."""
    kept_gpu_bytes: int = 0
    host_bytes: int = 0
    media_items: int = 0
    media_bytes: int = 0

    @classmethod
    def total(cls, demands: Collection["ScratchUse"]) -> "ScratchUse":
        if not demands:
            return cls()
        widths, *additive = zip(*demands, strict=True)
        return cls(max(widths), *map(sum, additive))


def has_spike(cost: Cost) -> bool:
    has_logprobs = cost.prompt_logprobs is not None or cost.answer_logprobs is not None
    return has_logprobs or cost.media_items > 0 or cost.n > 1


@dataclass(frozen=True, slots=True)
class ScratchLimits:
    """The default refuses nothing."""

    headroom_bytes: int | None = None
    """Outside the engine's reservation on its tightest GPU; None is unknown."""
    is_assumed: bool = False
    margin: float = 0.1
    vocab_size: int | None = None
    logits: Logits = OLDER_VLLM_LOGITS
    step_tokens: int | None = None
    activation_bytes_per_token: int = 0
    """Nonzero only where chunked prefill is off."""
    host_bytes: int | None = None
    media_items: int | None = None
    media_bytes: int | None = None
    max_prompt_tokens: int | None = None
    allow_prompt_logprobs: bool = True
    reserve_flag: str = "--gpu-memory-utilization"
    step_flag: str = "--max-num-batched-tokens"

    @property
    def available_bytes(self) -> int | None:
        return None if self.headroom_bytes is None else int(self.headroom_bytes * (1 - self.margin))

    def demand(self, cost: Cost, *, prefilled: bool = False) -> ScratchUse:
        tokens = cost.prompt_tokens * cost.n
        prompt_width = self._width(cost.prompt_logprobs)
        answer_width = self._width(cost.answer_logprobs)
        answer_tokens = min(cost.max_tokens or _LONG_ANSWER_TOKENS, _LONG_ANSWER_TOKENS)
        logprobs = tokens * prompt_width + cost.sequences * answer_tokens * answer_width
        copied_tokens = tokens - cost.prompt_tokens
        host_bytes = logprobs * _HOST_BYTES_PER_LOGPROB + copied_tokens * _HOST_BYTES_PER_COPIED_TOKEN
        kept_bytes = cost.sequences * answer_width * _GPU_BYTES_PER_ANSWER_LOGPROB
        if prefilled:
            return ScratchUse(step_tokens=cost.sequences, kept_gpu_bytes=kept_bytes, host_bytes=host_bytes)
        if prompt_width:
            # Finished chunks wait on the GPU for the prompt's end, and are then joined into a copy.
            kept_bytes += 2 * tokens * _result_bytes(prompt_width)
        scored_tokens = tokens if prompt_width else 0
        return ScratchUse(
            prompt_width, scored_tokens, tokens, kept_bytes, host_bytes, cost.media_items, cost.media_bytes
        )

    def gpu_bytes(self, demand: ScratchUse) -> int:
        """The peak on each GPU."""
        in_step = min(demand.step_tokens, self.step_tokens or demand.step_tokens)
        peak = demand.kept_gpu_bytes + in_step * self.activation_bytes_per_token
        if demand.scored_tokens:
            scored = in_step if self.logits.whole_step else min(in_step, demand.scored_tokens)
            peak += self.logits.peak_bytes(scored, self.vocab_size or 0)
            peak += scored * _result_bytes(demand.widest_logprobs)
        return peak

    def spike_bytes(self, cost: Cost) -> int:
        """The peak on each GPU of a request that runs alone."""
        return self.gpu_bytes(self.demand(cost))

    def _width(self, alternatives: int | None) -> int:
        if alternatives is None:
            return 0
        return 1 + (alternatives if alternatives >= 0 else self.vocab_size or 0)


def _result_bytes(width: int) -> int:
    """One scored token: an int32 id and an fp32 score for each entry, and an int64 rank."""
    return 8 * width + 8


class ScratchBudget:
    """One pool's spikes in flight. Every method is quick for a request that has no spike."""

    def __init__(self) -> None:
        self.limits = ScratchLimits()
        self._costs: dict[Hashable, Cost] = {}
        self._prefilled: set[Hashable] = set()
        self._scoring: set[Hashable] = set()
        self._total: tuple[ScratchLimits, ScratchUse] | None = None

    def refusal(self, cost: Cost) -> Refusal | None:
        """Why the request cannot run even alone, if so. The parts of a prompt list still may."""
        limits = self.limits
        if limits.max_prompt_tokens is not None and cost.longest_prompt_tokens > limits.max_prompt_tokens:
            return _over_ceiling(cost.longest_prompt_tokens, limits.max_prompt_tokens)
        if not has_spike(cost) and not limits.activation_bytes_per_token:
            return None
        if cost.prompt_logprobs is not None and not limits.allow_prompt_logprobs:
            return _BANNED
        demand = limits.demand(cost)
        available = limits.available_bytes
        if available is not None and (needed := limits.gpu_bytes(demand)) > available:
            return _over_gpu(limits, demand, needed, available)
        if limits.host_bytes is not None and demand.host_bytes > limits.host_bytes:
            return _over_host(demand.host_bytes, limits.host_bytes)
        return None

    def fits(self, cost: Cost) -> bool:
        """Whether it can run beside those in flight."""
        limits = self.limits
        feeds_logits = limits.logits.whole_step and bool(self._scoring)
        if not (has_spike(cost) or feeds_logits or limits.activation_bytes_per_token):
            return True
        own, others = limits.demand(cost), self._in_flight()
        available = limits.available_bytes
        needs_gpu = own.kept_gpu_bytes or feeds_logits or limits.activation_bytes_per_token
        if (
            needs_gpu
            and available is not None
            and limits.gpu_bytes(ScratchUse.total((own, others))) > available
        ):
            return False
        return (
            _shares(own.host_bytes, others.host_bytes, limits.host_bytes)
            and _shares(own.media_items, others.media_items, limits.media_items)
            and _shares(own.media_bytes, others.media_bytes, limits.media_bytes)
        )

    def take(self, holder: Hashable, cost: Cost) -> None:
        """Book its spike. Taking again replaces the price."""
        self._costs[holder] = cost
        if cost.prompt_logprobs is not None and holder not in self._prefilled:
            self._scoring.add(holder)
        self._total = None

    def end_prefill(self, holder: Hashable) -> None:
        """Free the part that only prefill needs. Called only when a first token was really seen."""
        # One sequence's first token says nothing of its siblings.
        if holder in self._costs and self._costs[holder].sequences == 1:
            self._prefilled.add(holder)
            self._scoring.discard(holder)
            self._total = None

    def give_back(self, holder: Hashable) -> None:
        """Free all of it. Harmless to repeat."""
        self._costs.pop(holder, None)
        self._prefilled.discard(holder)
        self._scoring.discard(holder)
        self._total = None

    @property
    def is_empty(self) -> bool:
        return not self._costs

    def _in_flight(self) -> ScratchUse:
        limits = self.limits
        if self._total is None or self._total[0] is not limits:
            demands = [limits.demand(p, prefilled=h in self._prefilled) for h, p in self._costs.items()]
            self._total = limits, ScratchUse.total(demands)
        return self._total[1]


def _shares(own: int, others: int, limit: int | None) -> bool:
    """A limit on a sum. It makes requests take turns, and never stops one that is alone."""
    return limit is None or not own or not others or own + others <= limit


_BANNED = Refusal(
    Reason.SCRATCH,
    "Prompt logprobs are turned off on this server (engine.allow_prompt_logprobs). "
    "Send the request without `prompt_logprobs` and `echo`.",
)


def _over_ceiling(prompt_tokens: int, ceiling_tokens: int) -> Refusal:
    return Refusal(
        Reason.SCRATCH,
        f"The prompt has {prompt_tokens} tokens, and this server takes at most {ceiling_tokens} "
        "(engine.max_prompt_tokens). Shorten the prompt.",
        {"prompt_tokens": prompt_tokens, "max_prompt_tokens": ceiling_tokens},
    )


def _over_gpu(limits: ScratchLimits, demand: ScratchUse, needed: int, available: int) -> Refusal:
    if limits.activation_bytes_per_token:
        remedy = "turn chunked prefill on"
    elif demand.scored_tokens:
        remedy = f"lower {limits.step_flag}"
    else:
        remedy = "lower its limit on logprobs"
    ask = "Send a shorter prompt" + (" or fewer logprobs" if demand.kept_gpu_bytes else "")
    if limits.is_assumed:
        advice = (
            f"That is assumed, as the gate cannot see the engine's GPU. {ask}. To allow more, the operator "
            "can set engine.scratch_bytes, engine.gpus or engine.dcgm_url."
        )
    else:
        advice = f"{ask}, or restart the engine with a lower {limits.reserve_flag}, or {remedy}."
        advice += " More GPUs would not help." if demand.scored_tokens else ""
    return Refusal(
        Reason.SCRATCH,
        f"This request needs {needed} bytes ({needed / 1e9:.2f} GB) outside the KV cache on each GPU, and "
        f"{available} bytes ({available / 1e9:.2f} GB) are available on the tightest one after a "
        f"{limits.margin:.0%} margin. {advice}",
        {"needed_bytes": needed, "available_bytes": available},
    )


def _over_host(needed: int, available: int) -> Refusal:
    return Refusal(
        Reason.SCRATCH,
        f"This request's logprobs and copies need about {needed} bytes of the engine's host memory, and "
        f"{available} are allowed (engine.host_scratch_bytes). Ask for fewer logprobs or a smaller `n`.",
        {"needed_bytes": needed, "available_bytes": available},
    )
