"""A new gate finds a session's engine, which has no flag set to tell its hits."""

import pytest

from tests.server.client import CHAT, chat, send
from tests.support.gate import eventually, running_gate


def history(turns):
    pair = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]
    return chat(2, messages=[{"role": "user", "content": "word " * 12_000}, *pair * turns])


@pytest.mark.parametrize("home", [0, 1])
async def test_a_session_stays_on_its_engine_through_a_restart(start_engine, home):
    engines = [await start_engine(speed=1000) for _ in range(2)]
    for engine in engines:  # so that both have had hits
        for _ in range(2):
            await send(engine, CHAT, chat(2, messages=[{"role": "user", "content": "other " * 200}]))
    await send(engines[home], CHAT, history(1))
    counters = [engine.process.ranks[0].engine.counters for engine in engines]

    def computed_tokens():
        return sum(each.prompt_tokens - each.cached_prompt_tokens for each in counters)

    before = computed_tokens()
    async with running_gate(*engines) as gate:
        await eventually(lambda: all(each.scrapes.last for each in gate.scheduler._endpoints))
        assert (await send(gate, CHAT, history(2))).status == 200
    assert computed_tokens() - before < 500 < 10_000 < before
