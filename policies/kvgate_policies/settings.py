"""The operator's say in admission: the config's `policy`, service levels, `queue` and the like."""

from enum import StrEnum
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, field

PositiveSeconds = Annotated[float, Meta(gt=0, le=1e9)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
PositiveCount = Annotated[int, Meta(gt=0)]


class Policy(StrEnum):
    FORECAST = "forecast"
    STRICT = "strict"
    OBSERVE = "observe"


class Slo(Struct, frozen=True, forbid_unknown_fields=True):
    """Service levels. One that is left out is not enforced."""

    ttft_s: PositiveSeconds | None = None
    ttft_per_prompt_token_s: Seconds = 0.0
    tpot_s: PositiveSeconds | None = None
    stall_s: PositiveSeconds | None = None

    def first_token_s(self, prompt_tokens: int) -> float:
        """The longest good wait for a first token."""
        if self.ttft_s is None:
            return float("inf")
        return self.ttft_s + self.ttft_per_prompt_token_s * prompt_tokens

    def answer_s(self, answer_tokens: float) -> float:
        """The longest good time from first token to last: `tpot_s` on average, and one stall."""
        if self.tpot_s is None:
            return float("inf")
        return self.tpot_s * answer_tokens + (self.stall_s or 0.0)

    def is_met(
        self,
        prompt_tokens: int,
        answer_tokens: float,
        first_token_s: float | None,
        duration_s: float,
        stall_s: float,
    ) -> bool:
        """Times run from the request's arrival. With no first token to time, only its end is judged."""
        to_start_s, to_answer_s = self.first_token_s(prompt_tokens), self.answer_s(answer_tokens)
        if first_token_s is None:
            return duration_s <= to_start_s + (to_answer_s if answer_tokens else 0.0)
        return (
            first_token_s <= to_start_s
            and duration_s - first_token_s <= to_answer_s
            and (self.stall_s is None or stall_s <= self.stall_s)
        )


class SloOverrides(Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of `Slo`. One that is left out is inherited, and None takes a level away."""

    ttft_s: PositiveSeconds | UnsetType | None = UNSET
    ttft_per_prompt_token_s: Seconds | UnsetType = UNSET
    tpot_s: PositiveSeconds | UnsetType | None = UNSET
    stall_s: PositiveSeconds | UnsetType | None = UNSET


class OwnLevels(Struct, frozen=True, forbid_unknown_fields=True):
    """The section of one model or class."""

    slo: SloOverrides | None = None


class Classes(Struct, frozen=True, forbid_unknown_fields=True):
    """In the order of `Priority`."""

    interactive: OwnLevels = OwnLevels()
    standard: OwnLevels = OwnLevels()
    batch: OwnLevels = OwnLevels()


class QueueLimits(Struct, frozen=True, forbid_unknown_fields=True):
    max_wait_s: PositiveSeconds = 600.0
    max_requests: PositiveCount = 20_000
    max_bytes: PositiveCount = 1 << 30


class SessionSettings(Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = True
    max_wait_s: PositiveSeconds | None = None
    """The longest that a turn waits for its session to be let in. None suits the SDKs' timeout."""


class Settings(Struct, frozen=True):
    policy: Policy = Policy.FORECAST
    slo: Slo = Slo()
    queue: QueueLimits = QueueLimits()
    slices: bool = True
    sessions: SessionSettings = SessionSettings()
    models: dict[str, OwnLevels] = field(default_factory=dict)
    classes: Classes = Classes()

    @property
    def has_levels(self) -> bool:
        return self.slo != Slo() or self.classes != Classes() or bool(self.models)
