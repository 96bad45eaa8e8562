import asyncio
import json
import os
import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from kvgate.telemetry.log import LineFormat, LogLine, SummaryLine
from kvgate.telemetry.settings import LogSettings
from kvgate.telemetry.sink import LogSink
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.settings import Settings
from tests.support.gate import eventually
from tests.telemetry.examples import COMPLETED, REFUSED

DOCS = Path(__file__).parents[2] / "docs" / "metrics.md"


def priced(span_hashes, hash_block_tokens=64):
    return Cost(
        [Prompt(len(span_hashes) * hash_block_tokens, span_hashes)], hash_block_tokens=hash_block_tokens
    )


def test_a_line_gives_the_price_the_wait_and_the_reason(observed):
    observed.finish(traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01")
    observed.finish(REFUSED)
    served, refused = observed.log_lines()
    assert datetime.fromisoformat(served.pop("time")).timestamp() == pytest.approx(
        served["arrived_at"], abs=0.002
    )
    assert served.pop("arrived_at") == pytest.approx(COMPLETED.arrived_at, abs=1e-5)
    assert served == {
        "kvgate_log": 1,
        "request_id": "request-1",
        "route": "/v1/chat/completions",
        "model": "model",
        "tenant": "default",
        "priority": "standard",
        "streamed": True,
        "outcome": "completed",
        "prompt_tokens": 1000,
        "answer_tokens": 101,
        "wait_s": 0.25,
        "duration_s": 5.5,
        "estimated": ["cached_tokens"],
        "status": 200,
        "waits_s": {"memory": 0.2, "prefill": 0.05},
        "waited_for": "memory",
        "backend": "http://127.0.0.1:8000",
        "first_token_s": 0.5,
        "stall_s": 0.2,
        "on_time": True,
        "trace_id": "ab" * 16,
    }
    assert (refused["code"], refused["prompt_tokens"]) == ("deadline_unreachable", 0)
    assert refused["offered_prompt_tokens"] == 30_000


def test_shared_prefixes_show_as_equal_hashes(observed):
    observed.finish(cost=priced([*range(20), *range(100, 115)]))
    observed.finish(cost=priced([*range(20), *range(200, 215)]))
    one, other = observed.log_lines()
    assert one["span_tokens"] == 512
    assert [a == b for a, b in zip(one["prefix"], other["prefix"], strict=True)] == [True, True, False, False]


def test_hashes_mean_nothing_outside_their_process():
    record = replace(COMPLETED, cost=priced(range(8)))
    one, other = (json.loads(LineFormat().line(record, None))["prefix"] for _ in range(2))
    assert one != other


def test_a_line_is_bounded_and_stays_one_line(observed):
    observed.finish(cost=priced(range(20_000)), tenant="a\nb\udcff", model="m" * 10**6)
    (line,) = observed.log_lines()
    assert (len(line["prefix"]), len(line["model"]), line["tenant"]) == (256, 128, "a\nb?")


async def test_a_blocked_destination_blocks_nobody_and_loses_no_usage(observed, tmp_path, monkeypatch):
    monkeypatch.setattr("kvgate.telemetry.sink.MAX_BUFFERED_BYTES", 100_000)
    monkeypatch.setattr("kvgate.telemetry.hub.SAMPLE_EVERY_S", 0.01)
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        observed.telemetry.configure(Settings(), LogSettings(file=str(pipe)))
        for index in range(3000):
            observed.finish(tenant=f"team-{index % 3}", key_id="key")
        running, read = asyncio.create_task(observed.telemetry.run()), bytearray()
        await eventually(lambda: read.extend(reader.read(1 << 20) or b"") or read.count(b'"key"}\n') == 3)
        running.cancel()
    lines = [line for line in map(json.loads, read.splitlines()) if line["tenant"] == "team-0"]
    assert sum(line.get("requests", 1) for line in lines) == 1000 > len(lines)
    assert [sum(line[f"{kind}_tokens"] for line in lines) for kind in ("prompt", "answer")] == [
        10**6,
        101_000,
    ]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("recovers", [True, False])
async def test_lines_wait_for_a_full_disk(tmp_path, caplog, recovers):
    sink = LogSink("/dev/full")
    for _ in range(3):
        sink.write(b"line\n")
    await eventually(lambda: sink.is_failing)
    assert "No space left" in caplog.text
    if recovers:
        sink.redirect(str(tmp_path / "log"))
    assert sink.close(timeout_s=30) == (0 if recovers else 3)
    assert not recovers or (tmp_path / "log").read_text() == "line\n" * 3


async def test_a_non_blocking_pipe_that_is_full_is_only_slow(caplog):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    sink, lines = LogSink(None, stream=writing), b"line\n" * 200_000
    sink.write(lines)
    with open(reading, "rb") as reader:  # noqa: ASYNC230
        assert await asyncio.to_thread(reader.read, len(lines)) == lines
    assert (sink.close(timeout_s=30), caplog.text) == (0, "")
    os.close(writing)


def test_the_log_follows_rotation(observed, tmp_path):
    observed.log_path.rename(tmp_path / "rotated")
    observed.finish()
    assert len(observed.log_lines()) == 1


def test_a_reload_moves_the_log_unless_the_new_file_is_bad(observed, tmp_path):
    observed.log_path = tmp_path / "moved"
    observed.telemetry.configure(Settings(), LogSettings(file=str(observed.log_path)))
    with pytest.raises(FileNotFoundError):
        observed.telemetry.configure(Settings(), LogSettings(file=str(tmp_path / "absent" / "log")))
    observed.finish()
    observed.telemetry.configure(Settings(), LogSettings(requests=False))
    observed.finish()
    assert len(observed.log_lines()) == 1


def test_the_docs_list_every_field():
    section = DOCS.read_text().partition("## Request log")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`[^|]*)\|", section, re.M))
    assert set(re.findall(r"`(\w+)`", first_cells)) == {
        *LogLine.__struct_fields__,
        *SummaryLine.__struct_fields__,
    }
