"""A case played at real vLLM, with its card's modelled forward pass."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import structs

from bench.compare.cases import Case, Figures
from kvgate.backends.settings import BackendSettings
from kvgate.cli.shared.meter import Meter
from kvgate_loadtest.live import runner
from kvgate_loadtest.live.client import AnswerLength, Endpoint
from kvgate_loadtest.live.probe import probe
from kvgate_loadtest.workloads.builtin import built_in
from kvgate_loadtest.workloads.load import Load
from kvgate_loadtest.workloads.sessions import Pauses
from kvgate_policies.settings import Policy
from tests.deployment.stack import Gate
from tests.support.vllm import Vllm

_FOLDER = Path("build/compare")


def play_on_vllm(case: Case, seed: int) -> Figures:
    card = case.card
    _FOLDER.mkdir(parents=True, exist_ok=True)
    vllm = Vllm(
        _FOLDER / "vllm.log",
        *("--max-num-batched-tokens", card.step_tokens),
        *("--scheduling-policy", "priority" if card.priority_scheduling else "fcfs"),
        speed=case.speed,
        pool_tokens=card.pool_tokens,
        host_tokens=card.host_tier_tokens,
        copy_us=card.copy_token_s * 1e6,
        step_ms=card.step_s * 1e3,
        prefill_us=card.prefill_token_s * 1e6,
        pair_ns=card.attention_pair_s * 1e9,
        context_ns=card.context_token_s * 1e9,
    )
    try:
        return asyncio.run(_play(case, _hastened(case, case.load(seed)), vllm.running().url))
    finally:
        vllm.kill()


def _hastened(case: Case, load: Load) -> Load:
    """Rates, pauses and the duration, as the clock has them."""
    workload, speed = built_in(case.workload, load.capacity), case.speed
    (team,) = workload.agents
    pauses = team.pause_s
    assert isinstance(pauses, Pauses)
    pauses = structs.replace(pauses, median=pauses.median / speed, max=pauses.max / speed)
    streams = [
        each
        if each.concurrency
        else structs.replace(each, rate=each.mean_rate(load.capacity) * speed, load=None)
        for each in workload.streams
    ]
    workload = structs.replace(workload, streams=streams, agents=[structs.replace(team, pause_s=pauses)])
    return Load(workload, load.capacity, replace(load.shape, duration_s=case.counted_span_s(load)[1] / speed))


async def _play(case: Case, load: Load, engine_url: str) -> Figures:
    async def work_tokens_after(delay_s: float) -> int:
        await asyncio.sleep(delay_s)
        (done,) = await Meter([BackendSettings(engine_url)]).readings()
        cached_tokens = (done.cache_hit_tokens or 0) + (done.host_hit_tokens or 0)
        return (done.prompt_tokens or 0) - cached_tokens + (done.generated_tokens or 0)

    run, (first_s, last_s), url = case.new_run(load), case.counted_span_s(load), engine_url
    async with AsyncExitStack() as stack:
        if case.front != "bare":  # A gate that only observes tells vLLM each request's priority.
            policy = Policy.OBSERVE if case.front == "priority" else case.settings.policy
            config = _FOLDER / "gate.yaml"
            config.write_bytes(msgspec.yaml.encode({"policy": policy, "classes": case.settings.classes}))
            url = (await stack.enter_async_context(Gate(engine_url, config))).url
        target = await probe(Endpoint(url, answer_length=AnswerLength.STOP_AFTER), None)
        first, last, _ = await asyncio.gather(
            work_tokens_after(first_s),
            work_tokens_after(last_s),
            runner.play(case.arrivals(load), run, target.endpoint, target.prompts),
        )
    return case.figures(run, (last - first) / (last_s - first_s))
