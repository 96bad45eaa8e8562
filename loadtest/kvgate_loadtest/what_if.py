"""What a simulation compares: on one card, the gate's policies and what people run instead of a gate."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from msgspec import structs

from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.experiment import Contender
from kvgate_loadtest.simulation.direct import Direct
from kvgate_loadtest.simulation.driver import simulate
from kvgate_loadtest.simulation.gate import Gate, scratch_of
from kvgate_loadtest.workloads.capacity import Capacity
from kvgate_policies.request import Tenant
from kvgate_policies.settings import Policy, Settings

BASELINES = ("bare", "limits", "cap")
WITHOUT_GATE = (*BASELINES, "priority", "sticky")

_TOKENS_PER_REQUEST = 1560
_QUEUED_PREFILL_S = 6.4


def capacity_of(card: Card, engines: int = 1) -> Capacity:
    prefill_rate = round(1 / card.prefill_token_s, 3)
    return Capacity(card.pool_tokens, card.context_tokens, prefill_rate, card.step_s, engines)


def contender(
    name: str,
    card: Card,
    settings: Settings,
    tenants: Sequence[Tenant],
    cap: int | None,
    seed: int,
    engines: int = 1,
) -> Contender:
    """`name` is one of `WITHOUT_GATE`, or a policy of the gate. `cap` is for each engine."""
    cap = cap or min(card.max_sequences, max(1, card.pool_tokens // _TOKENS_PER_REQUEST))
    play = partial(simulate, cards=[card] * engines, seed=seed)
    match name:
        case "bare":
            return Contender("bare", play, "the engine with its default flags")
        case "limits":
            return Contender(
                "limits",
                partial(play, cards=[with_limits(card, cap, _QUEUED_PREFILL_S)] * engines),
                "the engine with its own queue limits",
            )
        case "priority":
            ranked = partial(play, cards=[replace(card, priority_scheduling=True)] * engines)
            return Contender("priority", ranked, "the engine with --scheduling-policy priority")
        case "cap":
            capped = partial(play, front=partial(Direct, cap=cap * engines))
            return Contender("cap", capped, f"a proxy that refuses requests past {cap * engines} in flight")
        case "sticky":
            hashed = partial(play, front=partial(Direct, sticky=True))
            return Contender("sticky", hashed, "a balancer that hashes each session's id to an engine")
    settings = structs.replace(settings, policy=Policy(name))
    gate = partial(Gate, settings=settings, seed=seed, tenants=tenants, scratch=scratch_of(card))
    return Contender(name, partial(play, front=gate), "kvgate, with that policy")


def with_limits(card: Card, requests: int, queued_prefill_s: float) -> Card:
    """vLLM's own admission flags, scaled from a setting that does well on the default card."""
    return replace(
        card,
        max_queued_requests=requests,
        max_queued_tokens=round(queued_prefill_s / card.prefill_token_s),
        long_prefill_tokens=card.step_tokens // 8,
        watermark=0.05,
    )
