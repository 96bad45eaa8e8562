import asyncio

import aiohttp
import pytest

from kvgate.protocol.dialect import Dialect
from kvgate.transport.errors import Broken, ClientGone, Silent
from kvgate.transport.settings import Timeouts
from tests.transport.wire import ERROR_EVENT, LAST_CHUNK, STREAM_HEAD, chunk, whole

EVENT = b'data: {"text": "data: a\\n\\n"}\n\n'
BIG_EVENT = b"data: " + b"x" * 65528 + b"\n\n"
DONE = b"data: [DONE]\n\n"


async def start(client, backend, reply=STREAM_HEAD):
    return await asyncio.gather(client.post("/v1/x", data=b"{}"), backend.answer(reply))


async def echo(peer, response, data):
    peer.send(chunk(data))
    assert await response.content.readexactly(len(data)) == data


@pytest.mark.parametrize("secure", [False, True])
async def test_each_event_arrives_before_the_next_is_sent(client, backend, proxy):
    response, peer = await start(client, backend)
    await echo(peer, response, b": keep-alive\n\n")
    assert proxy.first_tokens == 0
    for event in (EVENT, EVENT, b": keep-alive\n\n", EVENT + EVENT, b'data: {"usage": 1}\n\n', DONE):
        await echo(peer, response, event)
    peer.send(LAST_CHUNK)
    assert await response.content.read() == b""
    assert (proxy.first_tokens, proxy.progress.counter[0]) == (1, 5)
    assert proxy.relay.tail.endswith(b'data: {"usage": 1}\n\n' + DONE)
    assert 0 < proxy.progress.worst_gap_s <= proxy.progress.last_event_s - proxy.progress.first_token_s


async def test_an_event_cut_in_two_keeps_its_place_among_whole_ones(client, backend, proxy):
    response, peer = await start(client, backend)
    await echo(peer, response, EVENT)
    await echo(peer, response, EVENT)
    peer.send(chunk(EVENT + DONE[:5]))
    assert await response.content.readexactly(len(EVENT)) == EVENT
    peer.send(chunk(DONE[5:]) + LAST_CHUNK)
    assert await response.content.read() == DONE
    assert (proxy.progress.counter[0], proxy.relay.opening) == (3, EVENT)


async def test_response_created_is_not_a_first_token(client, backend, proxy):
    proxy.dialect = Dialect.RESPONSES
    created = b'event: response.created\ndata: {"id": "resp_1"}\n\n'
    response, peer = await start(client, backend, STREAM_HEAD + chunk(created))
    assert await response.content.readexactly(len(created)) == created
    assert (proxy.first_tokens, proxy.relay.opening) == (0, created)
    await echo(
        peer, response, b"event: response.output_item.added\ndata: {}\n\n" + b"event: d\ndata: {}\n\n" * 2
    )
    assert (proxy.first_tokens, proxy.progress.counter[0]) == (1, 2)


async def test_status_and_headers_pass_but_not_the_engines_connection(client, backend, proxy):
    lines = (b"Content-Type: a/b", b"Set-Cookie: a", b"Set-Cookie: b", b"Connection: x-hop", b"X-Hop: 1")
    response, _ = await start(client, backend, whole(b"no", *lines).replace(b"200 OK", b"422 Nope"))
    assert (response.status, response.reason, await response.read()) == (422, "Nope", b"no")
    assert (response.content_type, response.headers.getall("Set-Cookie")) == ("a/b", ["a", "b"])
    assert (response.headers["x-gate"], proxy.relay.tail) == ("yes", b"no")
    assert "X-Hop" not in response.headers


@pytest.mark.parametrize("unfinished", [b"", b'data: {"te', b"data: {}\n", b"event: x\r\n"])
async def test_a_broken_stream_ends_with_a_whole_error_event(client, backend, proxy, unfinished):
    response, peer = await start(client, backend, STREAM_HEAD + chunk(EVENT + unfinished))
    peer.writer.close()
    assert await response.read() == EVENT + ERROR_EVENT
    assert isinstance(await proxy.endings.get(), Broken)


async def test_an_event_too_big_to_hold_is_closed_before_the_error(client, backend):
    response, peer = await start(client, backend, STREAM_HEAD + chunk(b"data: " + b"x" * (2 << 20)))
    peer.writer.close()
    assert (await response.read()).endswith(b"xx\n\n" + ERROR_EVENT)


async def test_a_clean_end_loses_no_byte(client, backend):
    response, _ = await start(
        client, backend, whole(EVENT + b"data: 1\n", b"Content-Type: text/event-stream")
    )
    assert await response.read() == EVENT + b"data: 1\n"


async def test_a_small_body_that_breaks_can_still_be_a_502(client, backend):
    posting = asyncio.ensure_future(client.post("/"))
    (await backend.answer(whole(b"hello")[:-1])).writer.close()
    assert (await posting).status == 502


async def test_a_big_body_that_breaks_cannot_pass_for_whole(client, backend):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    response, peer = await start(client, backend, head + chunk(b"x" * (1 << 20)))
    peer.writer.close()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


async def test_one_client_connection_carries_every_kind_of_reply(client, backend, proxy):
    big, transports = bytes(range(256)) * 20_000, set()
    replies = {
        STREAM_HEAD + chunk(EVENT) + LAST_CHUNK: EVENT,
        whole(big): big,
        STREAM_HEAD + chunk(EVENT): EVENT + ERROR_EVENT,
        b"HTTP/1.1 204 No Content\r\n\r\n": b"",
        whole(b"small"): b"small",
    }
    for reply, body in replies.items():
        response, peer = await start(client, backend, reply.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
        transports.add(proxy.http.transport)
        peer.writer.close()
        assert await response.read() == body
    assert len(transports) == 1


@pytest.mark.parametrize("header", [b"", b"Connection: keep-alive\r\n"])
async def test_an_http_1_0_client_gets_no_chunks_and_a_close(backend, proxy, header):
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(b"POST / HTTP/1.0\r\n" + header + b"\r\n")
    await backend.answer(STREAM_HEAD + chunk(EVENT) + chunk(DONE) + LAST_CHUNK)
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert body == EVENT + DONE
    assert b"chunked" not in head


@pytest.mark.parametrize("secure", [False, True])
async def test_a_client_that_hangs_up_stops_the_engine(client, backend, proxy):
    response, peer = await start(client, backend, STREAM_HEAD + chunk(EVENT))
    response.close()
    await peer.closed()
    assert await proxy.endings.get() is None


async def flood(peer, count):
    for _ in range(count):
        peer.send(chunk(BIG_EVENT))
        await peer.writer.drain()
    peer.send(LAST_CHUNK)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("content_type", [b"text/event-stream", b"application/json"])
async def test_a_slow_client_holds_the_engine_back_and_loses_nothing(client, backend, proxy, content_type):
    posting = asyncio.ensure_future(client.post("/"))
    peer = await backend.answer(STREAM_HEAD.replace(b"text/event-stream", content_type))
    flooding = asyncio.create_task(flood(peer, 640))
    response = await posting
    assert not (await asyncio.wait([flooding], timeout=0.15))[0]
    assert proxy.http.transport.get_write_buffer_size() < 2 << 20
    assert await response.read() == BIG_EVENT * 640
    await flooding


@pytest.mark.parametrize("secure", [False, True])
async def test_a_client_that_stops_reading_is_dropped(client, backend, proxy):
    proxy.upstream.timeouts = Timeouts(slow_client_s=0.2)
    _response, peer = await start(client, backend)
    with pytest.raises(ConnectionError):
        await flood(peer, 4000)
    assert isinstance(await proxy.endings.get(), ClientGone)


async def test_comments_do_not_keep_a_silent_stream_alive(client, backend, proxy):
    proxy.upstream.timeouts = Timeouts(silence_s=0.1)
    response, peer = await start(client, backend, STREAM_HEAD + chunk(EVENT))
    reading = asyncio.create_task(response.read())
    while not (await asyncio.wait([reading], timeout=0.01))[0]:
        if not peer.writer.is_closing():
            peer.send(chunk(b": keep-alive\n\n"))
    assert reading.result().endswith(b"\n\n" + ERROR_EVENT)
    assert isinstance(await proxy.endings.get(), Silent)


async def test_a_stream_that_outlasts_every_timer_is_not_cut(client, backend, proxy, monkeypatch):
    now_s = 0.0
    for module in ("connection", "upstream", "reply"):
        monkeypatch.setattr(f"kvgate.transport.{module}.monotonic", lambda: now_s)
    proxy.upstream.timeouts = Timeouts(first_output_s=0.02, silence_s=0.004)
    response, peer = await start(client, backend)
    for _ in range(20):
        await echo(peer, response, EVENT)
        now_s += 0.003
        await asyncio.sleep(0.002)  # Lets the sweep look at the new time.
    assert proxy.endings.empty()
    now_s += 0.003
    assert await response.content.read() == ERROR_EVENT
