"""What a target can do, roughly: enough to size a workload to it."""

from dataclasses import dataclass

_USUAL_MAX_SEQUENCES = 256


@dataclass(frozen=True, slots=True)
class Capacity:
    pool_tokens: int
    context_tokens: int
    prefill_tokens_per_s: float
    step_s: float
    """The time between two tokens of one answer, on an idle engine."""
    engines: int = 1
    """How many such engines share the load."""

    @property
    def fill_s(self) -> float:
        """How long the engine takes to prefill a whole pool."""
        return self.pool_tokens / self.prefill_tokens_per_s

    def engine_s(self, prompt_tokens: float, answer_tokens: float) -> float:
        """A request's share of a busy engine's time: its prefill, and its part of each decode step."""
        held_tokens = prompt_tokens + answer_tokens / 2
        batch_share = max(held_tokens / self.pool_tokens, 1 / _USUAL_MAX_SEQUENCES)
        per_answer_token_s = max(self.step_s * batch_share, 1 / self.prefill_tokens_per_s)
        return prompt_tokens / self.prefill_tokens_per_s + answer_tokens * per_answer_token_s
