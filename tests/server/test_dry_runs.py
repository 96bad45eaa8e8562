"""What the engine would reject comes back at once, in its words, however full the gate is."""

import pytest

from kvgate_policies.request import Usage
from tests.backends import servers
from tests.server.client import CHAT, begin, chat, completion, hog, ids, is_dry_run, queued, send
from tests.support.gate import eventually

STORY = [{"role": "user", "content": " word" * 2000}]
USAGE = {"prompt_tokens": 9, "completion_tokens": 7}


def dry_runs(engine):
    return sum(map(is_dry_run, engine.requests))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": STORY, "max_tokens": 64_000}),
        ("/v1/responses", {"input": STORY, "max_output_tokens": 64_000}),
        (CHAT, chat(3000, messages=STORY, min_tokens=3001)),
        ("/v1/completions", completion(3000, [*ids(2000), 10**8])),
    ],
)
async def test_a_rejection_does_not_wait_for_room(start_full_gate, path, body, stream):
    gate, engine, _ = await start_full_gate()
    body = body | {"stream": stream}
    answer, direct = await send(gate, path, body), await send(engine, path, body)
    assert (answer.status, answer.body) == (400, direct.body)
    assert (gate.records[0].ending, gate.records[0].slices) == ("invalid", 0)
    assert engine.running + engine.waiting == 1


async def test_valid_requests_of_one_kind_share_a_dry_run_and_wait(start_full_gate):
    gate, engine, _ = await start_full_gate()
    before = dry_runs(engine)
    waiting = [begin(gate, body=hog(prompt=ids(9, n), max_tokens=3000 + n, top_k=5)) for n in range(5)]
    await eventually(lambda: queued(gate) == 5 and dry_runs(engine) > before)
    too_long = await send(gate, body=hog(prompt=ids(9), max_tokens=64_000, top_k=5))
    assert (too_long.status, dry_runs(engine) - before, engine.running + engine.waiting) == (400, 2, 1)
    for each in waiting:
        each.cancel()


async def test_a_request_that_starts_at_once_has_none(gate, engine):
    assert (await send(gate)).status == 200
    assert dry_runs(engine) == 0


async def test_an_observing_gate_makes_none(start_gate, engine):
    gate = await start_gate(engine, policy="observe")
    assert (await send(gate, body=completion(64_000, ids(20_000)))).status == 400
    assert dry_runs(engine) == 0


@pytest.fixture
async def full_sglang(start_gate):
    """A gate, and a stand-in for SGLang that is busy with a request which leaves room for no other."""
    async with servers.sglang() as stub:
        gate = await start_gate(stub, policy="strict")
        stub.may_finish.clear()
        running = begin(gate, CHAT, chat(30_000))
        await eventually(lambda: stub.running)
        yield gate, stub
        stub.may_finish.set()
        await running


async def test_an_engine_whose_errors_say_nothing_still_answers_and_is_left_alone(full_sglang):
    async def opaque(stub, body):
        return 400 if "top_p" in body else {"choices": [], "usage": USAGE}

    gate, stub = full_sglang
    stub.pages["/v1/completions"] = opaque
    assert (await send(gate, body=completion(30_000, top_k=1))).status == 200
    assert gate.records[0].usage == Usage(prompt_tokens=9, answer_tokens=7)
    second = begin(gate, body=completion(30_000, top_k=2))
    await eventually(lambda: queued(gate))
    stub.may_finish.set()
    assert (await second).status == 200
    assert ["top_p" in body for body in stub.bodies("/v1/completions")] == [True, False, False]


async def test_a_misjudged_request_that_runs_long_lets_no_other_past(full_sglang, monkeypatch):
    monkeypatch.setattr("kvgate.worker.dry_run.DRY_RUN_TIMEOUT_S", 0.5)
    gate, stub = full_sglang
    generate = stub.pages["/v1/completions"]

    async def opaque(stub, body):
        return 400 if "top_p" in body else await generate(stub, body)

    stub.pages["/v1/completions"] = opaque
    requests = [begin(gate, body=completion(30_000))]
    await eventually(lambda: stub.running == 2 and gate.workers[0]._forwarder.waiting_room.dry_runs._resting)
    requests.append(begin(gate, body=completion(30_000)))
    await eventually(lambda: queued(gate))
    stub.may_finish.set()
    assert [(await each).status for each in requests] == [200, 200]
    assert sum("top_p" in body for body in stub.bodies("/v1/completions")) == 1


async def test_what_could_crash_an_engine_has_none(start_full_gate):
    gate, engine, _ = await start_full_gate(queue={"max_wait_s": 0.05})
    before = dry_runs(engine)
    assert (await send(gate, body=completion(64_000, prompt_logprobs=0))).status == 429
    assert dry_runs(engine) == before


async def test_an_engine_that_runs_the_copy_is_hung_up_on(full_sglang, monkeypatch):
    monkeypatch.setattr("kvgate.worker.dry_run.DRY_RUN_TIMEOUT_S", 0.05)
    gate, stub = full_sglang
    request = begin(gate, body=completion(30_000))
    await eventually(lambda: stub.bodies("/v1/completions") and stub.running == 1 and queued(gate))
    stub.may_finish.set()
    assert (await request).status == 200
