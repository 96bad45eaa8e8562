"""A worker in a process of its own, which `pool` starts. It lives for as long as its channel is open."""

import asyncio
import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import time
from contextlib import suppress

from kvgate.coordinator.counters import Counters
from kvgate.coordinator.desk import Desk
from kvgate.server.channel import Channel
from kvgate.server.runtime import fastest_loop, gate_runtime
from kvgate.telemetry.worker_metrics import Vitals
from kvgate.tokenize import memo
from kvgate.worker.listener import HANDSHAKE_TIMEOUT_S
from kvgate.worker.worker import Worker

_PR_SET_PDEATHSIG = 1


class ChildWorker(Worker):
    """It has no port. The main process accepts connections, and sends it their descriptors.

    Its settings come on standard input.
    """

    def __init__(self, desk: Desk, counters: Counters, hand_offs: socket.socket) -> None:
        config, accounts, certificate = pickle.load(sys.stdin.buffer)
        super().__init__(desk, counters, config, accounts, certificate.context())
        self._hand_offs = hand_offs
        self._adopting: set[asyncio.Task[None]] = set()
        hand_offs.setblocking(False)
        asyncio.get_running_loop().add_reader(hand_offs, self._take_connections)

    async def vitals(self) -> Vitals:
        """They count every connection that was handed over before the question."""
        self._take_connections()
        return Vitals(self.listener.open_connections + len(self._adopting), time.process_time())

    def _take_connections(self) -> None:
        with suppress(BlockingIOError):
            while (received := socket.recv_fds(self._hand_offs, 1, 1))[0]:
                for descriptor in received[1]:
                    task = asyncio.create_task(self._adopt(socket.socket(fileno=descriptor)))
                    self._adopting.add(task)
                    task.add_done_callback(self._adopting.discard)

    async def _adopt(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        with suppress(OSError):  # The client has left, or its TLS handshake has failed.
            await asyncio.get_running_loop().connect_accepted_socket(
                self.listener,
                connection,
                ssl=self.tls,
                ssl_handshake_timeout=HANDSHAKE_TIMEOUT_S if self.tls else None,
            )


async def _serve(channel_end: socket.socket, hand_offs: socket.socket, counters: Counters) -> None:
    channel = Channel()
    await channel.open(channel_end, ChildWorker(channel.stand_in(Desk), counters, hand_offs))
    gc.freeze()
    await channel.closed


def main() -> None:
    # A service manager may signal every process, and only the main one knows what to do about it.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # One that is stuck would never see its channel close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    channel_end, hand_offs, counts, shared_memo = descriptors = [*map(int, sys.argv[1:])]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    memo.attach(shared_memo)
    with gate_runtime():
        fastest_loop().run_until_complete(
            _serve(socket.socket(fileno=channel_end), socket.socket(fileno=hand_offs), Counters(counts))
        )
    os._exit(0)  # Without the main process, no request that is left could finish.
