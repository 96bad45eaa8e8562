import re
from dataclasses import replace

import pytest

from kvgate_policies.request import Outcome
from kvgate_policies.settings import Slo
from tests.telemetry.examples import BACKED_UP, BACKEND, COMPLETED, DOWN, REFUSED, REPORT

FAILED = replace(COMPLETED, outcome=Outcome.FAILED)
LATE = replace(COMPLETED, first_token_s=5)
LIMITED = replace(REFUSED, refusal_code="request_rate_limit")
TOO_BIG = replace(REFUSED, status=400, refusal_code="exceeds_kv_pool")


async def status_of(admin, query=""):
    return await (await admin.get(f"/status{query}")).json()


@pytest.mark.parametrize(
    ("backends", "report", "records", "condition"),
    [
        ([BACKEND], REPORT, [], "healthy"),
        ([BACKEND], REPORT, [TOO_BIG], "healthy"),
        ([BACKEND], REPORT, [COMPLETED] * 30 + [REFUSED], "healthy"),
        ([BACKEND], REPORT, [COMPLETED] * 9 + [REFUSED], "overloaded"),
        ([BACKEND], REPORT, [LATE], "overloaded"),
        ([BACKEND], BACKED_UP, [], "overloaded"),
        (
            [BACKEND],
            replace(BACKED_UP, models=[replace(BACKED_UP.models[0], engines_needed=0.9)]),
            [],
            "busy",
        ),
        ([BACKEND], replace(REPORT, models=[replace(REPORT.models[0], engines_needed=1.6)]), [], "busy"),
        ([BACKEND], REPORT, [LIMITED], "healthy"),
        ([BACKEND], REPORT, [FAILED], "failing"),
        ([BACKEND, DOWN], REPORT, [], "degraded"),
        ([DOWN], REPORT, [REFUSED], "down"),
    ],
)
async def test_condition(observed, admin, backends, report, records, condition):
    observed.backends, observed.report = backends, report
    for record in records:
        observed.finish(record)
    observed.sample()
    assert (await status_of(admin))["condition"] == condition


async def test_an_overload_passes_after_a_minute_and_a_stop_shows(observed, admin):
    observed.finish(REFUSED)
    for _ in range(60):
        observed.sample()
    assert (await status_of(admin))["condition"] == "overloaded"
    observed.sample()
    assert (await status_of(admin))["condition"] == "healthy"
    observed.telemetry.draining = True
    assert (await status_of(admin))["condition"] == "stopping"


async def test_later_counts_leave_the_first_ones_as_they_were(observed, admin):
    for record in (COMPLETED, replace(COMPLETED, slo=Slo()), LIMITED):
        observed.finish(record)
    observed.sample()
    status = await status_of(admin)
    assert status["recent"] == {"on_time": 2, "late": 0, "refused": 0, "failed": 0}
    assert status["last_minute"] == status["recent"] | {"unjudged": 1, "limited": 1}


async def test_history_is_bounded_and_sent_on_request(observed, admin):
    for number in range(700):
        observed.finish(REFUSED, tenant=str(number))
        observed.finish()
        observed.sample()
    assert "history" not in await status_of(admin)
    status = await status_of(admin, "?history")
    assert (len(status["history"]), len(status["refusals"])) == (600, 20)
    assert status["refusals"][0]["tenant"] == "699"
    last = status["history"][-1]
    assert (last["used_tokens"], last["on_time"], last["refused"]) == (21_000, 1, 1)
    assert last["first_token_p95_s"] == 0.5


async def test_the_page_comes_whole_from_the_gate(admin):
    page = await admin.get("/")
    assert page.headers["Content-Security-Policy"].startswith("default-src 'self'")
    script = await (await admin.get("/main.js")).text()
    links = re.findall(r'(?:src=|href=|from )"(?:\./)?([^"]+)"', await page.text() + script)
    assert {"style.css", "timelines.js"} <= set(links)
    for link in links:
        assert (await admin.get(f"/{link}")).status == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8081", 200),
        ("[::1]:8081", 200),
        ("host.docker.internal:8081", 200),
        ("rebound.example:8081", 403),
        ("localhost.example", 403),
        ("[", 403),
    ],
)
async def test_a_loopback_admin_port_answers_only_to_local_names(admin, host, status):
    assert (await admin.get("/status", headers={"Host": host})).status == status
