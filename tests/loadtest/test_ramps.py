import pytest

from kvgate_loadtest.ramp import search
from tests.loadtest.commands import json_of, kvgate


def tried_by(limit, *levels, whole):
    tried = []
    missed = search(lambda level: tried.append(level) or level <= limit, *levels, whole=whole)
    assert len(set(tried)) == len(tried) <= 18
    return tried, missed


@pytest.mark.parametrize("limit", [0.07, 0.2, 0.25, 0.9, 1, 5.5, 31])
def test_a_search_ends_within_a_tenth_of_the_limit(limit):
    tried, missed = tried_by(limit, 0.25, 1 / 16, 32, whole=False)
    assert missed
    assert max(level for level in tried if level <= limit) >= limit / 1.1


def test_a_search_of_whole_numbers_finds_a_small_limit_exactly():
    for limit in range(1, 300):
        tried, _ = tried_by(limit, 4, 1, 10_000, whole=True)
        assert max(level for level in tried if level <= limit) >= limit / 1.1


def test_a_search_stops_at_its_bounds():
    assert tried_by(0, 4, 1, 20, whole=True) == ([4, 2, 1], True)
    assert tried_by(99, 4, 1, 20, whole=True) == ([4, 8, 16, 20], False)


@pytest.mark.parametrize(
    ("flags", "level"),
    [
        ("chat --duration 60 --ramp", "scale"),
        ("chat --duration 60 --ramp context", "scale"),
        ("chat --duration 30 --ramp concurrency --concurrency 8", "concurrency"),
        ("agents --duration 120 --ramp agents --ttft-s 3", "agents"),
    ],
)
def test_a_ramp_names_a_step_that_passed_next_to_one_that_missed(flags, level):
    summary = json_of(kvgate(f"simulate {flags} --policy bare --json"))
    passed = [run["load"] for run in summary["runs"] if run["goodput"] >= 0.9]
    missed = summary["runs"][len(passed)]
    assert summary["ramp"]["highest"]["bare"] == passed[-1]
    assert missed["goodput"] < summary["ramp"]["min_goodput"] == 0.9
    best = passed[-1][level]
    assert best < missed["load"][level] <= max(1.1 * best, best + (level != "scale"))


@pytest.mark.parametrize(
    ("duration_s", "warning"), [(2, "requests, and needs 50"), (20, "lasted 20 s, and needs 25"), (40, None)]
)
def test_a_ramp_warns_of_steps_that_are_too_short(tmp_path, duration_s, warning):
    (path := tmp_path / "w.yaml").write_text("streams: [{rate: 0.5, prompt_tokens: 20, answer_tokens: 2}]")
    summary = json_of(kvgate(f"simulate --policy bare --ramp --json --duration {duration_s}", path))
    short = [each for each in summary["warnings"] if "too short" in each]
    assert [warning in each for each in short] == ([True] if warning else [])


def test_a_ramp_of_concurrency_ends_with_its_file_and_plots_latency_against_throughput(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("input,output\n" + "10,5\n" * 6)
    command = "simulate --policy bare --ramp concurrency --json", trace, "--plot", tmp_path / "ramp.svg"
    assert [run["load"]["concurrency"] for run in json_of(kvgate(*command))["runs"]] == [1, 2, 4, 6]
    assert "Output tokens a second" in (tmp_path / "ramp.svg").read_text()


@pytest.fixture
def late_batch(tmp_path):
    """Only the last stream, which is a twenty-sixth tenant's, is late."""
    stream = (
        "{bursts: {requests: 1, first_s: %d}, prompt_tokens: %d, answer_tokens: 2, tenant: t%d, priority: %s}"
    )
    streams = [stream % (n, 10, n, "interactive") for n in range(25)] + [stream % (30, 9000, 25, "batch")]
    (path := tmp_path / "w.yaml").write_text(f"streams: [{', '.join(streams)}]")
    return path


@pytest.mark.parametrize(
    ("goals", "status", "message"),
    [
        ("0.9 interactive=1 short=1 tenant:t24=1", 0, "Interactive, good"),
        ("0.9 batch=0.5", 1, "goodput 0.0% in the class batch is below 50.0%"),
        ("long=0.5", 1, "in the class long"),
        ("tenant:t25=0.5", 1, "for tenant 't25'"),
        ("tenant:t26=0.5", 2, "no requests for tenant 't26'"),
        ("standard=0.5", 2, "no requests in the class standard"),
        ("t1=0.5", 2, "tenant:NAME"),
        ("batch=50", 2, "from 0 to 1"),
    ],
)
def test_a_goal_can_be_for_one_class_or_tenant(late_batch, goals, status, message):
    flags = [f"--min-goodput={goal}" for goal in goals.split()]
    (config := late_batch.with_name("gate.yaml")).write_text("classes: {batch: {slo: {ttft_s: 1}}}")
    result = kvgate("simulate --policy bare --ttft-s 1 --config", config, late_batch, *flags)
    assert (result.exit_code, message in result.output) == (status, True)


def test_each_request_is_judged_by_its_own_levels(late_batch):
    (config := late_batch.with_name("gate.yaml")).write_text(
        "{models: {only: {slo: {ttft_s: 1}}}, tenants: {t24: {slo: {ttft_s: 1ms}}}}"
    )
    report = json_of(
        kvgate("simulate --policy bare --json --min-goodput tenant:t24=0 --config", config, late_batch)
    )
    [run] = report["runs"]
    assert (run["priorities"]["batch"]["goodput"], run["tenants"]["t24"]["goodput"]) == (1, 0)
    levels = {"top": report["slo"]} | report["own_slo"]
    assert {group: slo["ttft_s"] for group, slo in levels.items()} == {
        "top": 1,
        "batch": None,
        "tenant:t24": 0.001,
    }


def test_a_ramp_goes_by_the_goal_of_a_tenant():
    command = "simulate tenants --policy forecast --duration 20 --max-requests 150 --ramp --json"
    everyone, polite = (
        json_of(kvgate(command + flag))["ramp"] for flag in ("", " --min-goodput tenant:polite=0.9")
    )
    assert polite["highest"]["forecast"]["scale"] > everyone["highest"]["forecast"]["scale"]
