"""Findings about the KV pool: what it holds, and whether it is the size that it should be."""

import re
from dataclasses import replace

from kvgate.backends.adapter import positive
from kvgate.backends.settings import EngineKind
from kvgate.check.finding import Finding, Level
from kvgate.check.inspection import Observation
from kvgate.planner.cards import recognize_card
from kvgate.planner.checkpoint import Checkpoint
from kvgate.planner.errors import PlanError
from kvgate.planner.question import Question, deployment_for
from kvgate.planner.uncertainty import Estimate
from kvgate_policies.endpoint.info import CacheConfig

_CONTEXTS = (4096, 32768)
_PLAN_TOLERANCE = 0.1


def pool_size(seen: Observation) -> Finding:
    if not seen.facts.has_kv_cache:
        return Finding("pool", Level.SKIPPED, "The model keeps no KV cache, so only its prefill is paced.")
    pool, ranks = _pool(seen), len(seen.facts.pools)
    blocks = (
        f"blocks of {pool.block_tokens} tokens, {pool.tokens:,} in all" if pool.block_tokens > 1 else "tokens"
    )
    contexts = [*(tokens for tokens in _CONTEXTS if tokens < pool.max_model_len), pool.max_model_len]
    held = {tokens: _sequences(pool, tokens) for tokens in contexts}
    # A hybrid engine states the cost of a full context only, and a shorter one costs no more.
    bound = "at least " if pool.full_context_blocks else ""
    message = (
        f"{pool.blocks:,} usable {blocks}"
        + (f", on each of {ranks} data-parallel ranks" if ranks > 1 else "")
        + f". It holds {bound}"
        + ", ".join(f"{count:,} x {tokens:,}" for tokens, count in held.items())
        + " tokens."
    )
    figures = {"pool_tokens": pool.tokens, "ranks": ranks, "sequences_by_context": held}
    return Finding("pool", Level.OK, message, figures=figures)


def context_limit(seen: Observation) -> Finding:
    pool = _pool(seen)
    figures: dict[str, object] = {"context_tokens": pool.max_model_len}
    if _sequences(pool, pool.max_model_len):
        message = f"The pool holds a request of the full {pool.max_model_len:,} tokens."
        return Finding("context", Level.OK, message, figures=figures)
    flag = "--context-length" if seen.facts.kind is EngineKind.SGLANG else "--max-model-len"
    fitting = pool.max_model_len * pool.blocks // _cost_blocks(pool, pool.max_model_len)
    return Finding(
        "context",
        Level.FAILED,
        f"Requests of {pool.max_model_len:,} tokens are allowed, and the pool cannot hold one.",
        f"Lower {flag} to {min(fitting, pool.tokens)}, or enlarge the pool: `kvgate plan` ranks the ways.",
        figures,
    )


def against_plan(seen: Observation, stated: Question, checkpoint: Checkpoint | PlanError) -> Finding:
    def skipped(why: str, change: str) -> Finding:
        return Finding("plan", Level.SKIPPED, f"Not compared with a plan: {why}.", change)

    if seen.facts.kind is not EngineKind.VLLM:
        return skipped("plans model vLLM's use of memory", "Compare the pool with `kvgate plan` by hand.")
    if not seen.facts.has_kv_cache:
        return skipped("the model keeps no KV cache", "Nothing needs to change.")
    if not (stated.gpu or stated.gpu_memory or seen.gpus):
        return skipped("the card is unknown", "Give --gpu or --gpu-memory.")
    if isinstance(checkpoint, PlanError):
        return skipped(str(checkpoint), "Give --model a Hub id, a folder or a config.json.")
    try:
        estimate = Estimate(deployment_for(_as_deployed(seen, stated), checkpoint))
    except PlanError as error:
        return skipped(str(error).rstrip("."), "Correct the flags, or describe the model to `kvgate plan`.")
    return _compare(seen, estimate)


def _compare(seen: Observation, estimate: Estimate) -> Finding:
    cache, asked = seen.facts.cache_config, estimate.plan.deployment
    logged = positive(cache.get("kv_cache_size_tokens"))
    measured = logged or _pool(seen).tokens
    least, planned, most = (
        plan.kv_cache_tokens if logged else plan.blocks * plan.paging.block_tokens
        for plan in (estimate.worst, estimate.plan, estimate.best)
    )
    message = (
        f"The engine reports {measured:,} tokens; planned {planned:,} on {asked.gpus} x {asked.card.name}."
    )
    figures: dict[str, object] = {"measured_tokens": measured, "planned_tokens": planned}
    if least <= measured <= most or abs(measured - planned) <= _PLAN_TOLERANCE * planned:
        return Finding("plan", Level.OK, message, figures=figures)
    pinned = next(
        (key for key in ("kv_cache_memory_bytes", "num_gpu_blocks_override") if positive(cache.get(key))),
        None,
    )
    if pinned:
        change = f"--{pinned.replace('_', '-')} fixes the pool's size: drop it to let the engine measure."
    elif measured < planned:
        change = (
            "Look for other processes on the card, LoRA slots or a draft model. If the plan is what is "
            "wrong, give --tp, --dtype, --max-num-batched-tokens and --max-num-seqs as the engine got them."
        )
    else:
        change = "Give --tp, --quantization and --max-num-seqs as the engine got them."
    return Finding("plan", Level.WARNING, message, change, figures)


def _as_deployed(seen: Observation, stated: Question) -> Question:
    """What the operator stated, completed by what the engine and its GPUs reveal."""
    cache = seen.facts.cache_config
    ways = dict(re.findall(r"-(tp|pp)([1-9]\d{0,2})\b", seen.trial.fingerprint))
    fraction = re.fullmatch(r"0\.\d*[1-9]\d*|1(\.0)?", cache.get("gpu_memory_utilization", ""))
    question = replace(
        stated,
        tp=stated.tp if stated.tp > 1 else int(ways.get("tp", 1)),
        pp=stated.pp if stated.pp > 1 else int(ways.get("pp", 1)),
        dp=len(seen.facts.pools),
        max_model_len=_pool(seen).max_model_len,
        engine_version=seen.facts.version or stated.engine_version,
        gpu_memory_utilization=float(fraction[0]) if fraction else None,
        kv_cache_dtype=cache.get("cache_dtype", "auto"),
        block_size=positive(cache.get("block_size")),
        max_num_batched_tokens=seen.engine.max_num_batched_tokens,
        max_num_seqs=seen.engine.max_num_seqs,
    )
    if stated.gpu or stated.gpu_memory:
        return question
    smallest = min(seen.engine_gpus, key=lambda gpu: gpu.total_bytes)
    if card := recognize_card(smallest.name, smallest.total_bytes):
        return replace(question, gpu=card.name)
    return replace(question, gpu_memory=smallest.total_bytes)


def _pool(seen: Observation) -> CacheConfig:
    return min(seen.facts.pools.values(), key=lambda pool: pool.tokens)


def _cost_blocks(pool: CacheConfig, tokens: int) -> int:
    return pool.full_context_blocks or pool.blocks_for(tokens)


def _sequences(pool: CacheConfig, tokens: int) -> int:
    return pool.blocks // _cost_blocks(pool, tokens)
