import asyncio
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import aiohttp
import pytest

from kvgate.backends.settings import BackendSettings
from kvgate.cli import demo
from kvgate.config.schema import Config
from kvgate.config.server import ServerSettings
from kvgate.gpu.memory import GpuMemory
from kvgate.gpu.nvml import NvmlSource
from kvgate.server.gate import Gate
from kvgate.telemetry.settings import LogSettings
from tests.loadtest.commands import json_of, kvgate

MANUAL = Path(__file__).parents[2] / "docs" / "workloads.md"
MARKUP = "<script>[red]$x_$"


async def launch(*words):
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        sys.executable, "-m", "kvgate", *words, stdout=pipe, stderr=pipe
    )


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "two tenants.yaml"
    stream = "{bursts: {requests: 3}, prompt_tokens: %d, answer_tokens: 20, tenant: '%s'}"
    path.write_text(f"streams: [{stream % (5000, MARKUP)}, {stream % (100, 'chat')}]")
    return path


def test_simulate_gives_every_contender_the_same_load_and_the_gate_beats_bare():
    runs = json_of(kvgate("simulate overload --duration 60 --json"))["runs"]
    assert [run["label"] for run in runs] == ["bare", "limits", "cap", "forecast"]
    assert {run["offered"] for run in runs} == {runs[0]["load"]["requests"]}
    assert runs[-1]["goodput"] > runs[0]["goodput"] + 0.2


def test_the_gates_own_slices_are_not_hits():
    runs = json_of(kvgate("simulate burst --duration 90 --policy bare --policy forecast --json"))["runs"]
    assert [run["hit_rate"] for run in runs] == [pytest.approx(0, abs=0.01)] * 2


def test_simulate_shares_the_engine_by_the_weights_in_the_config(tmp_path):
    stream = "{rate: 2, prompt_tokens: 1000, answer_tokens: 100, tenant: %s}"
    (tmp_path / "load.yaml").write_text(f"duration_s: 120\nstreams: [{stream % 'heavy'}, {stream % 'light'}]")
    (tmp_path / "gate.yaml").write_text("tenants: {heavy: {weight: 3}}")
    command = "simulate --policy forecast --json", tmp_path / "load.yaml", "--config", tmp_path / "gate.yaml"
    tenants = json_of(kvgate(*command))["runs"][0]["tenants"]
    assert tenants["heavy"]["good"] / tenants["light"]["good"] == pytest.approx(3, rel=0.2)


def test_prompt_logprobs_crash_the_bare_engine_and_not_the_gated_one():
    command = "simulate logprobs --vocab-size 152064 --duration 60 --policy bare --policy forecast --json"
    bare, gated = json_of(kvgate(command))["runs"]
    assert bare["errors"]
    assert (gated["errors"], gated["refusals"]["exceeds_scratch_memory"]) == ({}, 2)


def test_only_a_threshold_that_was_asked_for_fails_the_command():
    command = "simulate overload --duration 40 --policy bare"
    assert [
        kvgate(command + flag).exit_code for flag in ("", " --min-goodput 0.01", " --min-goodput 0.9")
    ] == [0, 0, 1]


def test_the_manuals_workload_file_plays(tmp_path):
    path = tmp_path / "workload.yaml"
    path.write_text(re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.S)[1])
    [run] = json_of(kvgate("simulate --policy bare --json", path))["runs"]
    assert set(run["tenants"]) == {"default", "reports"}


def test_agents_thrash_a_bare_engine_once_their_contexts_outgrow_the_pool():
    command = "simulate agents --preset agents --policy bare --json"
    [few], [many] = (json_of(kvgate(command + flag))["runs"] for flag in (" --agents 14", ""))
    few, many = few["sessions"], many["sessions"]
    assert (few["agents"], few["counted_s"], few["timeouts"]) == (14, 1800, 0)
    assert few["hit_rate"] > 0.9 > 0.3 > many["hit_rate"]
    assert few["turns_per_min"] > 3 * many["turns_per_min"]


def test_agents_have_only_the_service_levels_that_are_asked_for():
    command = "simulate agents --policy bare --duration 40 --json"
    unasked, asked = (json_of(kvgate(command + flag))["slo"] for flag in ("", " --tpot-s 1"))
    assert (unasked["ttft_s"], unasked["tpot_s"], asked["ttft_s"], asked["tpot_s"]) == (None, None, None, 1)


def test_the_manuals_job_plays_to_its_end(tmp_path):
    path, page = tmp_path / "job.yaml", tmp_path / "report.html"
    path.write_text(re.findall(r"```yaml\n(.*?)```", MANUAL.read_text(), re.S)[1])
    [run] = json_of(kvgate("simulate --policy bare --agents 3 --json", path, "--report", page))["runs"]
    assert run["sessions"]["turns"] == run["offered"] > 3 * 2 * 20
    assert run["sessions"]["counted_s"] == run["duration_s"]
    assert "Turns a minute" in page.read_text()


async def test_live_sessions_report_the_engines_hit_rate(engine, tmp_path):
    path = tmp_path / "job.yaml"
    lengths = "first_tokens: 1000, new_tokens: 50, answer_tokens: 10"
    path.write_text(f"agents: [{{count: 2, sessions: 1, turns: 4, {lengths}}}]")
    [run] = json_of(await asyncio.to_thread(kvgate, f"loadtest --url {engine.url} --json", path))["runs"]
    assert run["sessions"]["turns"] == 8
    assert run["sessions"]["hit_rate"] == pytest.approx(0.72, abs=0.03)


def test_reports_keep_names_as_text_and_load_nothing(workload, tmp_path):
    page, plot = tmp_path / "report.html", tmp_path / "plot.png"
    result = kvgate("simulate --policy bare", workload, "--report", page, "--plot", plot)
    assert MARKUP in result.stdout
    html = page.read_text()
    assert "<svg" in html
    assert "&lt;script&gt;" in html
    assert not re.search(r'<script|(href|src)="(?!#|data:)', html)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.system
def test_the_page_shows_in_a_browser_at_phone_width(workload, tmp_path):
    from playwright.sync_api import sync_playwright

    report, complaints = tmp_path / "report.html", []
    kvgate("simulate --ramp --policy bare", workload, "--report", report)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.on("console", complaints.append)
        page.goto(report.as_uri())
        assert page.locator("svg").count() == 2
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 23, 42)"
    assert not complaints


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("simulate brust", "built-in workload"),
        ("simulate chat --rate nan", "above 0"),
        ("simulate chat --report missing/report.html", "not a folder"),
        (
            "simulate chat --pool-tokens 1k --max-model-len 5K",
            "1,000 tokens cannot hold one request of 5,120",
        ),
        ("simulate chat --tp 2", "--model and --gpu"),
        ("simulate chat --max-requests 1.5", "no fraction"),
        ("simulate chat --scratch-bytes 2", "write it like"),
        ("plan --gpu T4", "give a MODEL"),
        ("serve", "--backend"),
        ("simulate chat --duration 1e-9", "no requests"),
        ("simulate chat --agents 3", "has none"),
        ("simulate agents --ramp", "their own pace"),
        ("simulate agents --ramp agents", "needs a service level"),
        ("simulate agents --agents 2 --concurrency 2", "only one"),
        ("simulate chat --ramp agents", "has none"),
        ("simulate chat --concurrency 2 --ramp", "--ramp concurrency"),
        ("simulate chat --concurrency 0", "from 1 to 10,000"),
        ("loadtest chat --url localhost", "http://HOST:PORT"),
    ],
)
def test_a_slip_stops_the_command_before_any_load(command, message):
    result = kvgate(command)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_slip_in_a_workload_file_is_named(workload):
    workload.write_text(workload.read_text().replace("tenant", "tennant"))
    assert "did you mean `streams[0].tenant`" in kvgate("simulate", workload).stderr


async def test_compare_finds_the_engine_behind_the_gate(engine, workload, monkeypatch):
    async def one_gpu(source):
        return [GpuMemory("GPU-0", "card", total_bytes=80, free_bytes=10)]

    monkeypatch.setattr(NvmlSource, "read", one_gpu)
    config = Config(
        backends=(BackendSettings(engine.url),),
        server=ServerSettings(port=0),
        log=LogSettings(requests=False),
    )
    async with Gate(config) as gate:
        await gate.wait_ready()
        command = f"loadtest --url {gate.url} --compare {engine.url} --label gated --label bare --json"
        summary = json_of(await asyncio.to_thread(kvgate, command, workload))
    assert summary["capacity"]["pool_tokens"] == pytest.approx(engine.card.pool_tokens, rel=0.01)
    assert summary["answer_length"] == "stop-after"
    for run, label in zip(summary["runs"], ("gated", "bare"), strict=True):
        assert (run["label"], run["offered"], run["errors"], run["refusals"]) == (label, 6, {}, {})
        assert (run["preemptions"], run["gpu_peak_bytes"]) == (0, 70)


async def test_prompt_logprobs_are_sent_only_with_the_flag(engine):
    def sent():
        return any(b"prompt_logprobs" in request.body for request in engine.requests)

    command = (
        f"loadtest logprobs --url {engine.url} --prefill-rate 2500 --step-ms 42 --start 49.9 --duration 0.2"
    )
    refused = await asyncio.to_thread(kvgate, command)
    assert "--allow-crash" in refused.stderr
    assert not sent()
    assert (await asyncio.to_thread(kvgate, command, "--allow-crash")).exit_code == 0
    assert sent()


async def test_ctrl_c_still_reports(engine, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("time,input,output\n0,100,1\n0.1,100,30000\n3600,100,1\n")
    process = await launch("loadtest", str(trace), "--url", engine.url, "--json")
    await engine.until(lambda: any(b"30000" in request.body for request in engine.requests))
    process.send_signal(signal.SIGINT)
    stdout, _ = await process.communicate()
    [run] = json.loads(stdout)["runs"]
    assert (process.returncode, run["interrupted"]) == (0, True)
    assert "still in flight" in run["warnings"][-1]
    await engine.until(lambda: engine.running == 0)


def test_the_demo_plays_agents_and_says_that_its_time_is_virtual():
    table = kvgate("demo --agents 28").stdout
    assert "virtual time" in table
    bare, *others = map(float, re.search(r"Turns a minute +(\S+) +(\S+) +(\S+) +(\S+)", table).groups())
    assert min(others) > bare


def test_the_burst_demo_shows_both_sides_and_says_that_it_is_simulated(monkeypatch):
    monkeypatch.setattr(demo, "_ARRIVALS_S", 0.5)
    table = kvgate("demo --burst").stdout
    assert "simulated" in table
    assert re.search(r"without kvgate +with kvgate", table)
    assert re.search(r"Requests offered +([1-9]\d*) +\1 ", table)
    assert re.search(r"Failed +0 +0", table)


async def test_the_watched_demo_serves_its_status_page_until_ctrl_c():
    process = await launch("demo", "--watch")
    try:
        await process.stdout.readuntil(b"Status page: ")
        url = (await process.stdout.readline()).decode().strip()
        async with aiohttp.ClientSession() as session, session.get(url) as reply:
            assert (reply.status, reply.content_type) == (200, "text/html")
    finally:
        process.send_signal(signal.SIGINT)
        _, stderr = await process.communicate()
    assert process.returncode == 0
    assert b"Traceback" not in stderr
