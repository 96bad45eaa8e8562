import asyncio
import errno
import socket
import ssl

import pytest
from multidict import CIMultiDict

from kvgate.transport.errors import Broken, NotSent, OutOfSockets, Silent, UnsafeHeader
from kvgate.transport.headers import for_engine
from kvgate.transport.settings import Timeouts
from kvgate.transport.upstream import Upstream
from tests.transport.wire import LAST_CHUNK, STREAM_HEAD, chunk, whole

BIG = bytes(range(256)) * (24 << 12)


def fetch(upstream, body=b"{}", headers=None, method="POST", max_bytes=1 << 30):
    async def exchange():
        with await upstream.send(method, "/v1/x?a=%20", headers or {}, body) as reply:
            return await reply.read(max_bytes)

    return asyncio.create_task(exchange())


async def test_the_request_has_the_base_path_and_no_hop_by_hop_header(backend):
    upstream = Upstream(backend.url + "/llm/")
    sent = CIMultiDict(
        [
            ("Host", "gate"),
            ("Connection", "close, X-Hop"),
            ("x-hop", "1"),
            ("Transfer-Encoding", "chunked"),
            ("Content-Length", "99"),
            ("Content-Encoding", "gzip"),
            ("Accept-Encoding", "gzip"),
            ("Expect", "100-continue"),
            ("X-Twice", "caf\udce9"),
            ("X-Twice", "é"),
        ]
    )
    task = fetch(upstream, headers=for_engine(sent))
    peer = await backend.accept()
    head, body = await peer.request()
    peer.send(whole(b"ok"))
    assert (await task, body) == (b"ok", b"{}")
    assert head.split(b"\r\n")[:-2] == [
        b"POST /llm/v1/x?a=%20 HTTP/1.1",
        b"Host: " + backend.url.removeprefix("http://").encode(),
        b"Accept-Encoding: identity",
        b"X-Twice: caf\xe9",
        "X-Twice: é".encode(),
        b"Content-Length: 2",
    ]
    upstream.close()


@pytest.mark.parametrize(
    ("target", "headers"),
    [
        ("/", {"a": "b\r\nc: d"}),
        ("/", {"a": "b\rc"}),
        ("/", {"a": "b\0"}),
        ("/", {"a": "\ud800"}),
        ("/", {"a b": "c"}),
        ("/", {"content-length: 0": "c"}),
        ("/ HTTP/1.1\r\nx: /", {}),
        ("http://127.0.0.1/", {}),
    ],
)
async def test_nothing_can_be_injected(backend, upstream, target, headers):
    with pytest.raises(UnsafeHeader):
        await upstream.send("GET", target, headers)
    assert not backend.peers


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 100 Continue\r\nContent-Length: 0\r\n\r\n" + whole(b"hello"),
        STREAM_HEAD + chunk(b"he") + chunk(b"llo") + b"0\r\nX-Trailer: 1\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        whole(b"hello") + whole(b"unasked"),
    ],
    ids=["interim", "trailer", "until-close", "surplus"],
)
async def test_every_framing_is_read(backend, upstream, reply):
    task = fetch(upstream)
    (await backend.answer(reply)).writer.close()
    assert await task == b"hello"


async def test_a_transfer_coding_that_is_not_decoded_is_not_passed_off_as_none(backend, upstream):
    task = fetch(upstream)
    await backend.answer(
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n" + chunk(b"x") + b"0\r\n\r\n"
    )
    with pytest.raises(Broken):
        await task


@pytest.mark.parametrize(
    "reply",
    [b"", b"HTTP/1.1 20", whole(b"hello")[:-1], STREAM_HEAD + chunk(b"he")],
    ids=["nothing", "head", "sized", "chunked"],
)
async def test_a_cut_reply_may_have_run_and_is_never_retried(backend, upstream, reply):
    task = fetch(upstream)
    (await backend.answer(reply)).writer.close()
    with pytest.raises(Broken):
        await task
    assert len(backend.peers) == 1


@pytest.mark.parametrize(
    "reply",
    [
        b"SSH-2.0\r\n",
        STREAM_HEAD + b"zz\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * 200_000,
        b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
        whole(b"x" * 200)[:-1],
    ],
    ids=["not-http", "bad-chunk", "endless-head", "upgrade", "too-long"],
)
async def test_a_bad_reply_closes_the_connection(backend, upstream, reply):
    task = fetch(upstream, max_bytes=100)
    peer = await backend.answer(reply)
    with pytest.raises(Broken):
        await task
    await peer.closed()


async def test_the_reply_to_head_has_no_body(backend, upstream):
    task = fetch(upstream, b"", method="HEAD")
    await backend.answer(whole(b"hello")[:-5])
    assert await task == b""


async def test_a_refused_connection_was_not_sent():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(NotSent, match="refused"):
            await fetch(Upstream(f"http://127.0.0.1:{bound.getsockname()[1]}"))


async def test_a_handshake_that_never_ends_was_not_sent(backend, tls):
    with pytest.raises(NotSent, match="within"):
        await fetch(Upstream(backend.url.replace("http", "https"), Timeouts(connect_s=0.05), tls[1]))


@pytest.mark.parametrize("secure", [True])
async def test_an_untrusted_certificate_was_not_sent(backend):
    with pytest.raises(NotSent, match="CERTIFICATE_VERIFY_FAILED"):
        await fetch(Upstream(backend.url, tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)))


async def test_running_out_of_descriptors_is_not_blamed_on_the_backend(upstream):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(OutOfSockets) as caught:
            await upstream.send("GET", "/", {})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert caught.value.__cause__.errno == errno.EMFILE


async def test_running_out_of_ports_is_not_blamed_on_the_backend(upstream, monkeypatch):
    def no_port(*address, **options):
        raise OSError(errno.EADDRNOTAVAIL, "no port")

    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", no_port)
    with pytest.raises(OutOfSockets):
        await upstream.send("GET", "/", {})


@pytest.mark.parametrize("secure", [False, True])
async def test_a_connection_is_used_again_and_big_bodies_arrive_whole(backend, upstream):
    task = fetch(upstream)
    peer = await backend.answer(whole(b"one"))
    assert await task == b"one"
    task = fetch(upstream, BIG)
    assert (await peer.request())[1] == BIG
    peer.send(whole(BIG))
    assert await task == BIG


async def test_an_idle_connection_is_closed_by_the_gate(backend):
    upstream = Upstream(backend.url, keep_alive_s=0.05)
    task = fetch(upstream)
    peer = await backend.answer(whole(b"one"))
    await task
    await peer.closed()
    task = fetch(upstream)
    await backend.answer(whole(b"two"))
    assert await task == b"two"
    upstream.close()


async def test_a_close_that_the_loop_has_not_seen_yet_fails_nothing(backend, upstream):
    task = fetch(upstream)
    peer = await backend.answer(whole(b"one"))
    await task
    answering = asyncio.create_task(backend.answer(whole(b"two")))
    with socket.fromfd(
        peer.writer.get_extra_info("socket").fileno(), socket.AF_INET, socket.SOCK_STREAM
    ) as end:
        end.shutdown(socket.SHUT_RDWR)
    with await upstream.send("POST", "/", {}) as reply:
        assert await reply.read() == b"two"
    await answering


async def test_a_connection_marked_close_is_not_used_again(backend, upstream):
    for _ in range(2):
        task = fetch(upstream)
        await backend.answer(whole(b"ok", b"Connection: close"))
        assert await task == b"ok"


async def test_a_body_cut_on_its_way_was_not_sent(backend, upstream):
    task = fetch(upstream, BIG)
    peer = await backend.accept()
    await peer.head()
    peer.writer.transport.abort()
    with pytest.raises(NotSent):
        await task


async def test_an_answer_that_comes_before_the_whole_body_is_returned(backend, upstream):
    task = fetch(upstream, BIG)
    peer = await backend.accept()
    await peer.head()
    peer.send(whole(b"no"))
    assert await task == b"no"
    await peer.closed()


@pytest.mark.parametrize(
    ("body", "reply"), [(BIG, b""), (b"", b""), (b"", STREAM_HEAD)], ids=["upload", "head", "body"]
)
async def test_cancelling_closes_the_connection(backend, upstream, body, reply):
    task = fetch(upstream, body)
    peer = await backend.accept()
    await peer.head()
    peer.send(reply)
    for _ in range(5):
        await asyncio.sleep(0)
    task.cancel()
    await peer.closed()
    assert task.cancelled()


@pytest.mark.parametrize(
    ("timeouts", "reply"),
    [(Timeouts(first_output_s=0.05), b""), (Timeouts(silence_s=0.05), STREAM_HEAD + chunk(b"x"))],
)
async def test_silence_is_bounded(backend, upstream, timeouts, reply):
    upstream.timeouts = timeouts
    task = fetch(upstream)
    peer = await backend.answer(reply)
    with pytest.raises(Silent):
        await task
    await peer.closed()


async def test_abort_all_fails_what_is_in_flight(backend, upstream):
    task = fetch(upstream)
    await backend.answer(STREAM_HEAD)
    upstream.abort_all("it hangs")
    with pytest.raises(Broken, match="it hangs"):
        await task


async def test_events_are_read_whole_and_an_unfinished_one_is_an_error(backend, upstream):
    answering = asyncio.create_task(backend.answer(STREAM_HEAD + chunk(b"data: 1\n\nda")))
    with await upstream.send("POST", "/", {}) as reply:
        events = reply.read_events()
        assert await anext(events) == b"data: 1\n\n"
        (await answering).send(chunk(b"ta: 2\n\ndata: 3") + LAST_CHUNK)
        assert await anext(events) == b"data: 2\n\n"
        with pytest.raises(Broken):
            await anext(events)
