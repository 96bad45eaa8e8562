"""One of everything that telemetry reads, with every figure known."""

from dataclasses import replace

from kvgate.backends.status import BackendStatus, ScratchStatus, State
from kvgate.gpu.memory import GpuMemory
from kvgate.telemetry.record import RequestRecord
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.endpoint.info import EndpointId, EndpointMetrics
from kvgate_policies.request import Outcome, Priority, Usage, Wait
from kvgate_policies.settings import Slo
from kvgate_policies.stats import ClassReport, ModelReport, PoolReport, Report

SLO = Slo(ttft_s=1, ttft_per_prompt_token_s=0.001, tpot_s=0.1, stall_s=2)
POOL_ID = EndpointId("http://127.0.0.1:8000")

POOL = PoolReport(
    pool=POOL_ID,
    open=True,
    pool_tokens=50_000,
    held_tokens=20_000,
    reserved_tokens=25_000,
    forecast_peak_tokens=40_000,
    observed_tokens=21_000,
    unexplained_tokens=1_000,
    admissible_prompt_tokens=9_000,
    running_requests=7,
    running_sequences=8,
    sequence_limit=256,
    prefill_backlog_tokens=5_000,
    prefill_backlog_s=2.0,
    prefill_tokens_per_s=2_500.0,
    step_s=0.04,
    resident_sessions=4,
    working_set_tokens=44_000,
    session_hit_rate=0.96,
    host_tier_tokens=150_000,
    host_working_set_tokens=14_000,
)
REPORT = Report(
    pools=[POOL],
    queue={},
    longest_waiters=[],
    models=[ModelReport("model", 1, 1, 0.5, 0, 0.0, 0)],
)
BACKED_UP = replace(
    REPORT,
    queue={Priority.STANDARD: ClassReport(30, 9_000, 45.0)},
    models=[ModelReport("model", 1, 1, 2.0, 30, 45.0, 0)],
)

BACKEND = BackendStatus(
    name=POOL_ID.backend,
    state=State.UP,
    reason=None,
    kind="vllm",
    version="0.35.0",
    models=["model"],
    scrape_age_s=0.2,
    scrape_problem=None,
    readings={
        0: EndpointMetrics(
            usage=0.42, running=8, waiting=0, preemptions=3, cache_hit_tokens=900, host_hit_tokens=300
        )
    },
    restarts=0,
    scratch=ScratchStatus(
        headroom_bytes=4 << 30,
        source="NVML",
        vocab_size=49_152,
        assumed=None,
        gpus=[GpuMemory("GPU-0a1b2c3d", "A100", 80 << 30, 4 << 30)],
    ),
)
DOWN = replace(
    BACKEND, name="http://127.0.0.1:8001", state=State.DOWN, reason="connection refused", readings={}
)

COMPLETED = RequestRecord(
    request_id="request-1",
    route="/v1/chat/completions",
    model="model",
    slo=SLO,
    streamed=True,
    cost=Cost([Prompt(1000)]),
    pool=POOL_ID,
    status=200,
    outcome=Outcome.COMPLETED,
    waits_s={Wait.MEMORY: 0.2, Wait.PREFILL: 0.05},
    first_token_s=0.5,
    duration_s=5.5,
    stall_s=0.2,
    usage=Usage(1000, 101),
)
REFUSED = RequestRecord(
    request_id="request-2",
    route="/v1/chat/completions",
    model="model",
    slo=SLO,
    cost=Cost([Prompt(30_000)]),
    status=429,
    refusal_code="deadline_unreachable",
)
