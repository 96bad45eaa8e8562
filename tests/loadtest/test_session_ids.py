from collections import Counter

import pytest

from kvgate_loadtest.agent import Agent, Turn
from kvgate_loadtest.live.client import Endpoint
from tests.loadtest.servers import played


@pytest.mark.parametrize("sends_ids", [False, True])
async def test_each_session_has_an_id_of_its_own_if_asked(engine, sends_ids):
    session = [Turn(0, 50, 2), Turn(0, 100, 2)]
    await played([Agent(0, [session] * 2)] * 2, Endpoint(engine.url, sends_session_ids=sends_ids))
    turns_by_id = Counter(seen.headers.get("x-session-id") for seen in engine.requests)
    assert list(turns_by_id.values()) == ([2] * 4 if sends_ids else [8])
    assert (None in turns_by_id) is not sends_ids
