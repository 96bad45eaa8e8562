import re
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from socket import gethostname

import pytest

from kvgate.telemetry.log import OTHERS
from kvgate.telemetry.settings import LogSettings
from kvgate.telemetry.traffic_metrics import MAX_TENANTS, MAX_TIMED_PAIRS
from kvgate.telemetry.worker_metrics import Vitals, WorkerMetrics
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.decisions import Reason
from kvgate_policies.request import Outcome, Usage, Wait
from kvgate_policies.settings import Settings, Slo
from tests.telemetry.examples import BACKED_UP, COMPLETED, DOWN, POOL, POOL_ID, REFUSED, REPORT

DOCS = Path(__file__).parents[2] / "docs" / "metrics.md"
OF_BACKEND = {"backend_host": gethostname(), "backend": POOL_ID.backend}
OF_PAIR = {"tenant": "default", "model": "model"}
OF_POOL = OF_BACKEND | {"engine": "0"}


@pytest.mark.parametrize("backends", [[], [DOWN]], ids=["none configured", "none up"])
async def test_the_promised_metrics_start_at_zero(observed, admin, backends):
    observed.report, observed.backends = replace(REPORT, pools=[]), backends
    page = await (await admin.get("/metrics")).text()
    for name in ("pool_tokens", "reserved_tokens", "queued_requests", "requests_total"):
        assert set(re.findall(rf"^kvgate_{name}{{.*}} (\S+)$", page, re.M)) == {"0.0"}


def test_gauges_follow_the_scheduler_and_the_backends(observed):
    assert observed.value("kvgate_queued_requests", priority="standard") == 0
    observed.report = BACKED_UP
    assert observed.value("kvgate_queued_requests", priority="standard") == 30
    assert observed.value("kvgate_reserved_tokens", **OF_POOL) == 25_000
    assert observed.value("kvgate_engine_preemptions_total", **OF_POOL) == 3
    assert observed.value("kvgate_gpu_free_bytes", **OF_BACKEND, gpu="GPU-0a1b2c3d") == 4 << 30


def test_an_unknown_figure_is_absent_and_not_zero(observed):
    observed.report = replace(REPORT, pools=[replace(POOL, observed_tokens=None)])
    assert observed.value("kvgate_observed_tokens", **OF_POOL) is None


def test_a_completed_request_is_counted(observed):
    observed.finish(slices=4, parts=3, would=Reason.DEADLINE)
    assert observed.value("kvgate_requests_total", outcome="completed") == 1
    assert observed.value("kvgate_slo_requests_total", priority="standard", result="met") == 1
    assert observed.value("kvgate_waits_total", reason="memory") == 1
    assert observed.value("kvgate_wait_seconds_total", reason="prefill") == 0.05
    assert observed.value("kvgate_waived_total", reason="deadline_unreachable") == 1
    assert observed.value("kvgate_slices_total") == 4
    assert observed.value("kvgate_split_parts_total") == 3
    assert observed.value("kvgate_queue_wait_seconds_sum", **OF_PAIR, priority="standard") == 0.25
    assert observed.value("kvgate_inter_token_seconds_sum", **OF_PAIR) == 0.05
    assert observed.value("kvgate_tokens_total", model="model", tenant="default", kind="answer") == 101


def test_a_refusal_is_a_miss_that_serves_no_tokens(observed):
    observed.finish(REFUSED)
    assert observed.value("kvgate_requests_total", outcome="refused") == 1
    assert observed.value("kvgate_refusals_total", code="deadline_unreachable") == 1
    assert observed.value("kvgate_slo_requests_total", priority="standard", result="missed") == 1
    assert observed.value("kvgate_tokens_total", model="model", tenant="default", kind="prompt") is None


@pytest.mark.parametrize(
    ("changes", "on_time"),
    [
        ({"first_token_s": 1.9}, True),
        ({"first_token_s": 2.1}, False),
        ({"duration_s": 12.5}, True),
        ({"duration_s": 12.7}, False),
        ({"stall_s": 2.1}, False),
        ({"cost": Cost([Prompt(1000)], n=10)}, False),  # ten short answers, side by side
        ({"streamed": False, "first_token_s": None, "duration_s": 14.0}, True),
        ({"streamed": False, "first_token_s": None, "duration_s": 14.2}, False),
        ({"streamed": False, "first_token_s": None, "duration_s": 2.1, "usage": Usage(1000, 0)}, False),
        ({"outcome": Outcome.FAILED}, False),
        ({"outcome": Outcome.CANCELLED}, None),
        ({"outcome": Outcome.CANCELLED, "first_token_s": None, "usage": None}, False),
        ({"status": 400}, None),
        ({"status": 400, "refusal_code": "exceeds_kv_pool"}, None),
        ({"status": 503, "refusal_code": "no_backend"}, False),
    ],
)
def test_service_levels(changes, on_time):
    assert replace(COMPLETED, **changes).was_on_time() is on_time


def test_with_no_service_levels_nothing_is_on_time_or_late(observed):
    observed.telemetry.configure(Settings(), LogSettings(file=str(observed.log_path)))
    for record in (COMPLETED, REFUSED, replace(REFUSED, status=503, refusal_code="no_backend")):
        observed.finish(record, slo=Slo())
    for result in ("met", "missed"):
        assert observed.value("kvgate_slo_requests_total", priority="standard", result=result) == 0
    assert ["on_time" in line for line in observed.log_lines()] == [False] * 3


def test_an_outage_is_a_miss_though_the_request_never_learned_its_levels(observed):
    observed.finish(REFUSED, slo=Slo(), status=503, refusal_code="no_backend")
    assert observed.value("kvgate_slo_requests_total", priority="standard", result="missed") == 1


def test_an_engine_has_one_name_whichever_gate_reports_it(observed):
    observed.backends += [replace(DOWN, name="http://10.0.0.5:8000")]
    assert observed.value("kvgate_model_backend_up", **OF_BACKEND, model="model") == 1
    assert observed.value("kvgate_backend_up", backend_host="10.0.0.5", backend="http://10.0.0.5:8000") == 0


def test_tenants_beyond_the_limit_share_one_series(observed):
    for number in range(MAX_TENANTS + 50):
        observed.finish(tenant=f"tenant-{number}")
    observed.finish(tenant="tenant-0")
    assert observed.value("kvgate_tokens_total", model="model", tenant="tenant-0", kind="prompt") == 2 * 1000
    assert observed.value("kvgate_tokens_total", model="model", tenant=OTHERS, kind="prompt") == 50 * 1000


def test_a_bucket_includes_its_bound_and_all_below(observed):
    for duration_s in (0.6, 1, 1.5, 9000):
        observed.finish(duration_s=duration_s)
    name = "kvgate_request_duration_seconds_bucket"
    assert [observed.value(name, **OF_PAIR, le=le) for le in ("0.5", "1.0", "600.0", "+Inf")] == [0, 2, 3, 4]


def test_latency_loses_the_tenants_name_before_the_models(observed):
    for number in range(MAX_TIMED_PAIRS + 5):
        observed.finish(tenant=f"tenant-{number}")
    for number in range(20):
        observed.finish(model=f"model-{number}")
    observed.finish(tenant="tenant-0")
    pairs = [("tenant-0", "model"), (OTHERS, "model"), (OTHERS, "model-0"), (OTHERS, OTHERS)]
    name = "kvgate_request_duration_seconds_count"
    assert [observed.value(name, tenant=tenant, model=model) for tenant, model in pairs] == [2, 5, 1, 11]


async def test_a_tenants_name_cannot_break_the_page(observed, admin):
    observed.finish(tenant='"} 1\nforged{a="\udcff' + "x" * 9000)
    lines = (await (await admin.get("/metrics")).text()).splitlines()
    assert all(line.startswith(("#", "kvgate_", "process_")) for line in lines)
    assert max(map(len, lines)) < 250


def test_the_docs_list_every_metric_with_its_type_and_labels(observed):
    observed.telemetry.limit_store_is_up = lambda: True
    observed.telemetry.registry.register(workers := WorkerMetrics())
    workers.vitals[0] = Vitals(1, 0.5)
    observed.finish(would=Wait.MEMORY)
    observed.finish(REFUSED)
    exported = {
        (
            family.name + ("_total" if family.type == "counter" else ""),
            family.type,
            frozenset(family.samples[0].labels) - {"le", "backend_host"},
        )
        for family in observed.telemetry.registry.collect()
        if family.name.startswith("kvgate_")
    }
    rows = re.findall(r"^\| `(kvgate_\w+)` \| (\w+) \|([^|]*)\|", DOCS.read_text(), re.M)
    assert {(name, kind, frozenset(re.findall(r"\w+", labels))) for name, kind, labels in rows} == exported


def test_every_reason_to_wait_is_explained_in_the_manual_and_on_the_page():
    section = DOCS.with_name("policy.md").read_text().split("## Why a request waits")[1].split("##")[0]
    script = (files("kvgate.telemetry") / "page" / "requests.js").read_text()
    assert set(re.findall(r"^\| `(\w+)`", section, re.M)) == set(Wait) - {Wait.NONE}
    assert set(re.findall(r'^  (\w+): "', script, re.M)) == set(Wait)
