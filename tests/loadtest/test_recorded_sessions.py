import json
from functools import partial

import pytest

from kvgate_loadtest.call import Call, Link
from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.experiment import DEFAULT_SLO
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation.backend import Latency
from kvgate_loadtest.simulation.direct import Direct
from kvgate_loadtest.simulation.driver import simulate
from kvgate_loadtest.traces import links
from kvgate_loadtest.what_if import capacity_of
from kvgate_loadtest.workloads.load import Load, Shape
from tests.loadtest.commands import json_of, kvgate_in_thread, write_json_lines
from tests.support.gate import running_gate

ROUND = Card(step_s=0.001, prefill_token_s=0.001, attention_pair_s=0, context_token_s=0, block_tokens=16)
"""Every token takes a millisecond."""


def play(path, front=Direct, **shape):
    run = Run("", DEFAULT_SLO)
    simulate(
        Load(path, capacity_of(ROUND), Shape(**shape)).arrivals(),
        run,
        [ROUND],
        front,
        latency=Latency(0, 0, 0),
    )
    return sorted(run.results.items, key=lambda result: result.call.at_s)


def prefilled(results):
    return [round((result.first_token_s - result.call.at_s) * 1000) for result in results]


def bailian(chat_id, parent, at_s, ids, answer_tokens=32):
    lengths = {"input_length": 16 * len(ids), "output_length": answer_tokens, "hash_ids": list(ids)}
    return {"chat_id": chat_id, "parent_chat_id": parent, "timestamp": at_s, **lengths}


def logged(at_s, prompt_tokens, duration_s, outcome="completed"):
    lengths = {"prompt_tokens": prompt_tokens, "answer_tokens": 1, "duration_s": duration_s}
    return {"kvgate_log": 1, "arrived_at": at_s, "outcome": outcome, "session": "s", **lengths}


def test_a_turn_goes_at_its_time_but_never_before_its_parent_has_ended(tmp_path):
    rows = [bailian(0, -1, 0, range(100)), bailian(1, 0, 0.1, range(110)), bailian(2, 1, 9, range(120))]
    first, second, third = play(write_json_lines(tmp_path / "t", rows))
    assert (second.call.at_s, third.call.at_s) == (first.last_token_s, 9)


def test_turns_share_their_history_and_sessions_their_hashes(tmp_path):
    rows = [
        bailian(0, -1, 0, range(20), answer_tokens=33),
        bailian(1, -1, 10, [*range(5), *range(100, 110)]),
        bailian(2, 0, 20, range(40)),  # goes on from the answer
        bailian(3, 2, 30, [*range(30), 200, 201]),  # edits the history
        bailian(4, 3, 40, [*range(5), *range(100, 112)]),  # begins as the other session did
    ]
    assert prefilled(play(write_json_lines(tmp_path / "t", rows))) == [320, 160, 288, 32, 32]


@pytest.mark.parametrize(("shape", "pause_s"), [({}, 4), ({"rate_scale": 2}, 2), ({"concurrency": 5}, 0)])
def test_the_gates_log_keeps_a_sessions_pauses_and_not_its_waits(tmp_path, shape, pause_s):
    path = write_json_lines(tmp_path / "log", [logged(100, 160, 60), logged(164, 320, 1)])
    first, second = play(path, **shape)
    assert second.call.at_s - first.last_token_s == pytest.approx(pause_s)
    assert prefilled([first, second]) == [160, 160]


def test_the_gates_log_keeps_the_ids_that_clients_sent(tmp_path):
    rows = [logged(100, 160, 1), logged(104, 320, 1) | {"session_id": "0123456789ab"}]
    results = play(write_json_lines(tmp_path / "log", rows))
    assert [result.call.session_id for result in results] == [None, "0123456789ab"]


def test_a_refused_turn_is_one_miss_and_its_session_goes_on(tmp_path):
    (path := tmp_path / "t").write_text("time,input,output,Session ID\n0,10,3000,\n1,100,1,a\n9,200,1,a\n")
    assert [result.answered for result in play(path, partial(Direct, cap=1))] == [True, False, True]


@pytest.mark.parametrize(
    ("columns", "cells", "sessions"),
    [
        ("conversation_id", ["a", "b", "a", "b"], 2),
        ("session_id", ["", "", "NULL", "NULL"], 0),
        ("chat_id,parent_chat_id", ["1,", "2,1.0", "3,-1", "4,-1"], 1),
        ("id,parent_id", ["a,", "b,a", "c,a", "d,gone"], 1),
        ("chat_id", ["1", "2", "3", "4"], 0),
    ],
)
def test_rows_are_linked_by_a_session_or_a_parent(tmp_path, columns, cells, sessions):
    (path := tmp_path / "t").write_text(
        f"time,input,output,{columns}\n" + "".join(f"0,9,1,{c}\n" for c in cells)
    )
    survey = Load(path, capacity_of(ROUND)).survey()
    assert (survey.requests, survey.sessions) == (4, sessions)


def test_an_endless_session_is_cut_so_that_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(links, "SESSION_ROWS", 3)
    calls = (Call(n, 1, 1, link=Link("a", "a")) for n in range(10))
    assert list(map(len, links.linked(calls))) == [4, 4, 2]


async def test_the_gate_finds_its_own_logs_sessions_again_when_it_is_replayed(engine, tmp_path):
    async def logged_by_a_gate(workload, log):
        async with running_gate(engine, log={"file": str(log)}) as gate:
            command = f"loadtest --url {gate.url} --admin-url {gate.admin_url} --backend {engine.url} --json"
            [run] = json_of(await kvgate_in_thread(command, workload))["runs"]
        lines = [line for line in map(json.loads, log.read_text().splitlines()) if line["tenant"] == "team"]
        write_json_lines(log, lines)
        return len(lines), len({line["session"] for line in lines}), run["hit_rate"]

    # A shorter turn would start uncounted, and might be over before its count had shown its session.
    lengths = "first_tokens: 8000, new_tokens: 100, answer_tokens: 50, tenant: team"
    (job := tmp_path / "job.yaml").write_text(f"agents: [{{count: 2, sessions: 1, turns: 4, {lengths}}}]")
    recorded = await logged_by_a_gate(job, tmp_path / "first.jsonl")
    replayed = await logged_by_a_gate(tmp_path / "first.jsonl", tmp_path / "second.jsonl")
    assert recorded[:2] == replayed[:2] == (8, 2)
    assert replayed[2] == pytest.approx(recorded[2], abs=0.1)
