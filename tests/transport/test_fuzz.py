"""Seeded fuzzing of all that reads an engine's bytes, with no sockets, so that it can run many cases."""

import asyncio
from random import Random

import pytest

from kvgate.protocol.dialect import Dialect
from kvgate.transport.connection import Connection
from kvgate.transport.errors import Broken
from kvgate.transport.events import EventFramer
from kvgate.transport.progress import Progress
from kvgate.transport.settings import Timeouts
from tests.transport.wire import LAST_CHUNK, STREAM_HEAD, chunk, whole

EVENTS = b"data: 1\n\n: c\n\nevent: message_start\r\ndata: 2\r\n\r\ndata: [DONE]\n\n"
REPLIES = [
    STREAM_HEAD + chunk(EVENTS[:20]) + chunk(EVENTS[20:]) + LAST_CHUNK,
    STREAM_HEAD + chunk(EVENTS) + b"0\r\nTrailer: x\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\n" + whole(EVENTS, b"Connection: close"),
    b"HTTP/1.0 200 OK\r\n\r\n" + EVENTS,
]
SPLINTERS = [b"\r\n", b"\n", b"\0", b"\xff", b":", b" ", b"-1", b"f" * 17, b"Content-Length: 3\r\n", *REPLIES]


def cut_up(data, rng):
    cuts = sorted(rng.sample(range(1, len(data)), min(len(data) - 1, rng.randrange(12)))) if data else []
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


class NoSocket(asyncio.Transport):
    closing = False

    def write(self, data):
        pass

    def abort(self):
        self.closing = True

    def is_closing(self):
        return self.closing

    def get_write_buffer_size(self):
        return 0


async def read_reply(data, rng):
    connection, transport = Connection(lambda _: None, lambda _: None), NoSocket()
    connection.connection_made(transport)
    exchange = asyncio.create_task(connection.exchange(b"POST", b"", Timeouts()))
    await asyncio.sleep(0)
    for piece in cut_up(data, rng):
        if not transport.closing:
            connection.data_received(piece)
    connection.connection_lost(None)
    progress, runs = Progress(rng.choice(list(Dialect)), lambda _: None), []
    with await exchange as reply:
        assert 200 <= reply.status <= 999
        assert not set("".join([reply.reason, *reply.headers, *reply.headers.values()])) & set("\r\n\0")
        async for events in reply.read_events():
            progress.note(events, 0.0)
            runs.append(events)
    return b"".join(runs)


async def test_a_reply_reads_the_same_however_it_is_cut():
    for seed in range(400):
        assert await read_reply(REPLIES[seed % len(REPLIES)], Random(seed)) == EVENTS, f"seed {seed}"


async def test_a_damaged_reply_raises_nothing_but_broken():
    broken, cases = 0, 3000
    for seed in range(cases):
        rng = Random(seed)
        data = bytearray(rng.choice(REPLIES))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice((0, 1, 1, 9))] = rng.choice(
                (rng.randbytes(1), b"", rng.choice(SPLINTERS))
            )
        try:
            await read_reply(bytes(data), rng)
        except Broken:
            broken += 1
        except Exception as error:
            pytest.fail(f"seed {seed}: {error!r}")
    assert 0 < broken < cases


def test_the_framer_changes_no_byte_and_knows_where_it_stopped():
    for seed in range(3000):
        rng = Random(seed)
        data = b"".join(rng.choices((b"\n", b"\r\n", b"x", b"data: long"), k=rng.randrange(40)))
        framer, out, fed = EventFramer(max_held_bytes=16), b"", b""
        for piece in cut_up(data, rng):
            out, fed = out + framer.feed(piece), fed + piece
            assert framer.mid_event or not out or out.endswith((b"\n\n", b"\n\r\n")), f"seed {seed}"
            assert len(fed) - len(out) <= 16, f"seed {seed}"
            assert b"\n\n" not in fed[len(out) :], f"seed {seed}"
        assert out + framer.flush() == data, f"seed {seed}"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_events_count_the_same_however_they_are_cut(newline):
    stream = (b": keep-alive\n\n" + b'data: {"t": "data: "}\n\n') * 8
    for seed in range(200):
        progress, framer = Progress(Dialect.OPENAI, lambda _: None), EventFramer()
        for piece in cut_up(stream.replace(b"\n", newline), Random(seed)):
            progress.note(framer.feed(piece), 0.0)
        assert progress.counter[0] == 7, f"seed {seed}"
