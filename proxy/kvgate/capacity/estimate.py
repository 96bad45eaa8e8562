"""A model on a card, reduced to the figures that a simulated engine runs on."""

from dataclasses import dataclass, replace

from kvgate.capacity.question import Question, deployment_for
from kvgate_policies.memory.errors import PlanError
from kvgate_policies.memory.plan import Plan
from kvgate_policies.memory.timing import roofline


@dataclass(frozen=True, slots=True)
class EngineEstimate:
    pool_tokens: int
    context_tokens: int
    step_tokens: int
    max_sequences: int
    vocab_size: int
    step_s: float
    prefill_token_s: float
    attention_pair_s: float
    context_token_s: float


def estimate_engine(model: str, gpu: str, tp: int = 1, max_model_len: int | None = None) -> EngineEstimate:
    """With vLLM's defaults. A context that is not given is cut to what the pool holds."""
    plan = Plan(deployment_for(Question(model=model, gpu=gpu, tp=tp, max_model_len=max_model_len)))
    if max_model_len is None and plan.sequences < 1 and (longest := plan.longest_context(sequences=1)):
        plan = Plan(replace(plan.deployment, context_tokens=longest))
    asked = plan.deployment
    if plan.sequences < 1:
        problem = (
            f"cannot hold one sequence of {asked.context_tokens} tokens" if plan.loads else "does not load"
        )
        raise PlanError(f"{model} {problem} on {tp} x {asked.card.name}; `kvgate plan` lists the remedies")
    times = roofline(asked, batch=asked.max_sequences)
    return EngineEstimate(
        pool_tokens=plan.kv_cache_tokens,
        context_tokens=asked.context_tokens,
        step_tokens=asked.step_tokens,
        max_sequences=asked.max_sequences,
        vocab_size=asked.shape.vocab_size,
        step_s=times.step_s,
        prefill_token_s=times.prefill_token_s,
        attention_pair_s=times.attention_pair_s,
        context_token_s=times.context_token_s,
    )
