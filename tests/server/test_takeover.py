"""A new gate looks for a session's history on its engines, and the client sees nothing of that."""

import pytest

from tests.server.client import CHAT, begin, chat, generations, send
from tests.support.gate import eventually

pytestmark = pytest.mark.also_with_workers

RESPONSES = "/v1/responses"


def turn(word):
    history = [{"role": "user", "content": f" {word}" * 6000}, {"role": "assistant", "content": "Yes"}]
    return chat(messages=[*history, {"role": "user", "content": "Go on"}])


@pytest.fixture
async def engines(start_engine):
    """Each has had cache hits, and the second has a session's history."""
    engines = [await start_engine(speed=2000, cached_tokens=True) for _ in range(2)]
    for engine, word in zip(engines, ("other", "word"), strict=True):
        for _ in range(2):
            await send(engine, CHAT, turn(word))
    return engines


def cached_tokens(answer):
    return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_a_turn_goes_to_its_history_and_is_told_its_own_hit(engines, start_gate):
    direct = await send(engines[1], CHAT, turn("word"))
    gate = await start_gate(*engines)
    found, unknown = [await send(gate, CHAT, turn(word)) for word in ("word", "new")]
    await eventually(lambda: len(gate.records) == 2)
    assert any(seen.path == RESPONSES for seen in generations(engines[1]))
    assert (gate.records[0].pool.backend, gate.records[0].slices) == (engines[1].url, 0)
    assert [cached_tokens(found), cached_tokens(unknown)] == [cached_tokens(direct), 0]
    assert [record.cached_tokens for record in gate.records] == [cached_tokens(direct), 0]


async def test_a_client_that_leaves_during_the_search_is_not_billed(engines, start_gate):
    gate = await start_gate(*engines)
    for engine in engines:
        engine.pause()
    searching = begin(gate, CHAT, turn("word"))
    await eventually(lambda: any(engine.waiting for engine in engines))
    searching.cancel()
    await eventually(lambda: gate.records)
    assert not gate.records[0].was_served
