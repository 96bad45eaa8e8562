"""Calls the methods of an object in another process, over a socket that only the two of them have.

A call to a plain method is one-way, and such calls run in order. A call to a coroutine has a task of
its own there: its result or error comes back, and cancelling the caller cancels it. All the calls of one
turn of the loop leave in one write.
"""

import asyncio
import inspect
import io
import logging
import pickle
import socket
import struct
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from itertools import count, takewhile
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from kvgate_policies.request import Request

logger = logging.getLogger(__name__)

Remote = TypeVar("Remote")

_MAX_UNSENT_BYTES = 256 << 20
_LENGTH = struct.Struct("Q")
_TELL, _ASK, _CANCEL, _RESULT, _ERROR = range(5)

# The rest of a request is the scheduler's to fill in, its serial number included.
_as_submitted = attrgetter(*takewhile("counter".__ne__, (field.name for field in fields(Request))))


class _Pickler(pickle.Pickler):
    dispatch_table = {Request: lambda request: (Request, _as_submitted(request))}  # noqa: RUF012


class ChannelClosed(Exception):
    pass


class Channel(asyncio.Protocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._target: object = None
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._unsent: list[tuple[Any, ...]] = []
        self._numbers = count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}

    async def open(self, end: socket.socket, target: object) -> None:
        """Serve the other side's calls to `target`. Calls that were made before this now leave."""
        self._target = target
        await self._loop.create_connection(lambda: self, sock=end)

    def stand_in(self, remote: type[Remote]) -> Remote:
        """For the other side's target. Arguments are given by position."""
        methods = inspect.getmembers(remote, inspect.isfunction)
        calls: dict[str, Callable[..., object]] = {
            name: partial(self._ask if inspect.iscoroutinefunction(method) else self._tell, name)
            for name, method in methods
            if not name.startswith("_")
        }
        return cast(Remote, SimpleNamespace(**calls))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def close(self) -> None:
        """Nothing more is called on the target, and all that was asked of the other side fails."""
        if self.closed.done():
            return
        self.closed.set_result(None)
        if self._transport is not None:
            self._transport.abort()
        for task in self._answering.values():
            task.cancel()
        for number in self._asked:
            self._settle(_ERROR, number, ChannelClosed())

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH.size:
            if len(received) < (end := _LENGTH.size + _LENGTH.unpack_from(received)[0]):
                return
            messages = pickle.loads(received[_LENGTH.size : end])
            del received[:end]
            for message in messages:
                self._take(*message)

    def _tell(self, name: str, *args: object) -> None:
        self._send(_TELL, name, args)

    async def _ask(self, name: str, *args: object) -> Any:
        if self.closed.done():
            raise ChannelClosed
        answer = self._asked[number := next(self._numbers)] = self._loop.create_future()
        self._send(_ASK, number, (name, args))
        try:
            return await answer
        except asyncio.CancelledError:
            self._send(_CANCEL, number, None)
            raise
        finally:
            del self._asked[number]

    def _send(self, *message: object) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def _flush(self) -> None:
        if self._transport is None:
            return
        messages, self._unsent = self._unsent, []
        if self._transport.is_closing():
            return
        try:
            _Pickler(frame := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(messages)
        except Exception:
            self._transport.abort()  # After a lost message, the two sides' books would differ.
            raise
        self._transport.write(_LENGTH.pack(frame.tell()) + frame.getvalue())
        if self._transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            logger.error("One of the gate's processes has stopped reading, so its channel is closed.")
            self._transport.abort()

    def _take(self, kind: int, key: Any, value: Any) -> None:
        if kind == _TELL:
            try:
                getattr(self._target, key)(*value)
            except Exception:
                logger.exception("A message between the gate's processes failed on a bug in the gate")
        elif kind == _ASK:
            task = self._answering[key] = self._loop.create_task(self._answer(key, *value))
            task.add_done_callback(lambda _: self._answering.pop(key))
        elif kind != _CANCEL:
            self._settle(kind, key, value)
        elif key in self._answering:
            self._answering[key].cancel()

    async def _answer(self, number: int, name: str, args: tuple[object, ...]) -> None:
        try:
            self._send(_RESULT, number, await getattr(self._target, name)(*args))
        except Exception as error:
            self._send(_ERROR, number, error)

    def _settle(self, kind: int, number: int, value: Any) -> None:
        if (answer := self._asked.get(number)) and not answer.done():
            (answer.set_result if kind == _RESULT else answer.set_exception)(value)
