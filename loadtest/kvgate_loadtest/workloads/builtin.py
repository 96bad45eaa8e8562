"""The built-in workloads. Each takes its lengths, rates and duration from the target's capacity."""

import math
from collections.abc import Callable

from msgspec import structs

from kvgate_loadtest.call import SPAN_TOKENS
from kvgate_loadtest.workloads.capacity import Capacity
from kvgate_loadtest.workloads.lengths import Lengths
from kvgate_loadtest.workloads.sessions import MOST_AGENTS, Pauses, Team
from kvgate_loadtest.workloads.synthetic import Bursts, SharedPrefix, Stream, Synthetic

_TRACED_CONTEXT_TOKENS = 262_144


def _longest(capacity: Capacity) -> int:
    return min(capacity.context_tokens, capacity.pool_tokens)


def _up_to(most: int, median: int, sigma: float) -> Lengths:
    return Lengths(median=max(1, min(median, most // 2)), sigma=sigma, max=max(1, most))


def _duration_s(capacity: Capacity) -> float:
    return min(300, max(30, round(15 * capacity.fill_s)))


def _chat(capacity: Capacity, load: float, tenant: str = "default") -> Stream:
    """Mean lengths close to those of Azure's 2023 conversation trace: 1,155 in and 211 out."""
    prompts = _up_to(min(4000, _longest(capacity) // 2), median=900, sigma=0.8)
    answers = _up_to(min(1000, _longest(capacity) // 4), median=160, sigma=0.8)
    return Stream(prompts, answers, load=load, tenant=tenant)


def chat(capacity: Capacity) -> list[Stream]:
    """Chat at half of capacity."""
    return [_chat(capacity, 0.5)]


def burst(capacity: Capacity) -> list[Stream]:
    """Calm chat, with bursts of long prompts that together overflow the pool."""
    longest = min(capacity.context_tokens * 3 // 4, capacity.pool_tokens // 2)
    prompts = Lengths(min=max(1, longest // 3), max=max(1, longest))
    every_s = 5 * capacity.fill_s
    bursts = Bursts(
        requests=round(1.3 * capacity.engines * capacity.pool_tokens / (longest * 2 / 3)),
        every_s=every_s,
        within_s=every_s / 50,
        first_s=min(every_s, _duration_s(capacity)) / 5,
    )
    return [_chat(capacity, 0.45), Stream(prompts, _up_to(longest // 4, 150, 0.5), bursts=bursts)]


def overload(capacity: Capacity) -> list[Stream]:
    """Chat at twice capacity."""
    return [_chat(capacity, 2.0)]


def reasoning(capacity: Capacity) -> list[Stream]:
    """Short questions and long answers: the pool fills after admission."""
    questions = _up_to(_longest(capacity) // 8, median=250, sigma=0.4)
    return [Stream(questions, _up_to(min(8000, _longest(capacity) * 3 // 4), 1500, 0.7), load=1.2)]


def prefixes(capacity: Capacity) -> list[Stream]:
    """Three long system prompts, which fit only if shared blocks count once."""
    tokens = min(capacity.pool_tokens // 5, capacity.context_tokens // 2)
    shared = SharedPrefix(max(1, tokens // SPAN_TOKENS) * SPAN_TOKENS, variants=3)
    turn = _up_to(_longest(capacity) // 8, median=250, sigma=0.4)
    return [Stream(turn, _up_to(_longest(capacity) // 8, 140, 0.4), load=0.3, shared_prefix=shared)]


def tenants(capacity: Capacity) -> list[Stream]:
    """One tenant floods at three times capacity while another asks for a quarter."""
    return [_chat(capacity, 3.0, "flood"), _chat(capacity, 0.25, "polite")]


def logprobs(capacity: Capacity) -> list[Stream]:
    """Chat, and long prompts that ask for prompt logprobs. This can crash a bare server."""
    every_s = _duration_s(capacity) / 6
    bursts = Bursts(requests=2, every_s=every_s, first_s=every_s)
    prompt_tokens = min(6000, _longest(capacity) // 2)
    scoring = Stream(prompt_tokens, 1, bursts=bursts, streamed=False, max_tokens=1, prompt_logprobs=1)
    return [_chat(capacity, 0.4), scoring]


def agents(capacity: Capacity) -> Synthetic:
    """Coding agents whose contexts come to 1.5 pools, beside short chats."""
    # Fitted to the 578 sessions that stay under 256,000 tokens, of 710 recorded by Callan Fox of WEKA
    # (callanjfox/kv-cache-tester at 94f6046, Apache-2.0). Lengths shrink to fit a smaller target.
    scale = min(1.0, min(capacity.context_tokens, capacity.pool_tokens / 4) / _TRACED_CONTEXT_TOKENS)

    def scaled(median: int, sigma: float, most: int) -> Lengths:
        return Lengths(median=math.ceil(median * scale), sigma=sigma, max=math.ceil(most * scale))

    team = Team(
        pools=1.5,
        turns=Lengths(median=42, sigma=1.1, max=350),
        trunk_tokens=round(12_000 * scale),
        first_tokens=scaled(20_000, 1.2, 140_000),
        new_tokens=scaled(300, 1.65, 50_000),
        answer_tokens=scaled(214, 1.1, 8000),
        pause_s=Pauses(median=10, sigma=1.0, max=10),  # the longer half is cut, as if nobody kept it waiting
        compact_at_tokens=round(200_000 * scale),
        summary_tokens=scaled(23_000, 0.6, 80_000),
        cut_share=0.004,
        edit_share=0.008,
    )
    chats = Stream(scaled(900, 0.8, 4000), scaled(160, 0.8, 1000), rate=0.1 * capacity.engines)
    duration_s = min(2400, max(240, round(90 * capacity.fill_s)))
    return Synthetic([chats], duration_s, agents=[team], warm_up_s=duration_s / 4)


def mixed(capacity: Capacity) -> Synthetic:
    """Chat at 0.3 of capacity, agents with half a pool of contexts, and a batch backlog."""
    workload = agents(capacity)
    team = structs.replace(workload.agents[0], pools=0.5, tenant="agents")
    chats = structs.replace(_chat(capacity, 0.3, "chat"), priority="interactive")
    documents = _up_to(_longest(capacity) // 2, median=2000, sigma=0.8)
    summaries = _up_to(_longest(capacity) // 8, median=250, sigma=0.6)
    # Twice what the pools can hold, so that some always wait.
    callers = min(
        MOST_AGENTS, math.ceil(2 * capacity.engines * capacity.pool_tokens / (documents.median or 1))
    )
    backlog = Stream(
        documents, summaries, concurrency=callers, tenant="nightly", priority="batch", streamed=False
    )
    return structs.replace(workload, streams=[chats, backlog], agents=[team])


BUILT_IN: dict[str, Callable[[Capacity], list[Stream]]] = {
    streams.__name__: streams for streams in (chat, burst, overload, reasoning, prefixes, tenants, logprobs)
}
"""The open-loop ones."""
WITH_AGENTS = {workload.__name__: workload for workload in (agents, mixed)}
DESCRIPTIONS = {name: workload.__doc__ for name, workload in (BUILT_IN | WITH_AGENTS).items()}


def built_in(name: str, capacity: Capacity) -> Synthetic:
    if name in WITH_AGENTS:
        return WITH_AGENTS[name](capacity)
    return Synthetic(BUILT_IN[name](capacity), _duration_s(capacity))
