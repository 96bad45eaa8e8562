import asyncio
import socket

import pytest

from kvgate.server import channel
from kvgate.server.channel import Channel, ChannelClosed
from tests.support.gate import eventually


class Echo:
    def __init__(self):
        self.told, self.cancelled = [], asyncio.Event()

    def tell(self, value):
        self.told.append(value)

    async def divide(self, a, b):
        return a / b

    async def hang(self):
        try:
            self.told.append("hanging")
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


@pytest.fixture
async def linked():
    near, far, echo = Channel(), Channel(), Echo()
    for each, end, target in zip((near, far), socket.socketpair(), (None, echo), strict=True):
        await each.open(end, target)
    yield near, far, echo
    near.close()
    await far.closed


async def test_a_channel_keeps_order_and_returns_results_and_errors(linked):
    near, _, echo = linked
    remote, values = near.stand_in(Echo), [1, b"x" * 3_000_000, 3]
    for value in values:
        remote.tell(value)
    assert await remote.divide(6, 3) == 2
    assert echo.told == values
    with pytest.raises(ZeroDivisionError):
        await remote.divide(1, 0)


@pytest.mark.parametrize("closes", [False, True])
async def test_what_nobody_waits_for_is_cancelled(linked, closes):
    near, _, echo = linked
    asking = asyncio.create_task(near.stand_in(Echo).hang())
    await eventually(lambda: echo.told)
    near.close() if closes else asking.cancel()
    with pytest.raises(ChannelClosed if closes else asyncio.CancelledError):
        await asking
    await echo.cancelled.wait()


async def test_a_channel_that_is_not_read_is_closed(linked, monkeypatch):
    near, far, _ = linked
    monkeypatch.setattr(channel, "_MAX_UNSENT_BYTES", 1 << 20)
    far._transport.pause_reading()
    near.stand_in(Echo).tell(b"x" * (8 << 20))
    await near.closed
    far._transport.resume_reading()
