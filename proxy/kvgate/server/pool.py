"""Keeps a gate's worker processes running, and hands each new connection to one of them.

The kernel could share a port among them, but it would spread a balancer's few connections unevenly, and
go on giving new ones to a worker that is stuck.
"""

import asyncio
import logging
import math
import os
import pickle
import secrets
import socket
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Self

from kvgate.config.errors import ConfigError
from kvgate.config.schema import Config
from kvgate.coordinator.coordinator import Coordinator
from kvgate.coordinator.counters import Counters
from kvgate.coordinator.desk import Desk
from kvgate.protocol.memory_file import open_memory_file
from kvgate.server.certificate import Certificate
from kvgate.server.channel import Channel, ChannelClosed
from kvgate.server.worker_process import ChildWorker
from kvgate.telemetry.worker_metrics import WorkerMetrics
from kvgate.tokenize import memo
from kvgate.worker.keys import Accounts
from kvgate.worker.worker import Worker

logger = logging.getLogger(__name__)

_COMMAND = sys.executable, "-P", "-c", "from kvgate.server.worker_process import main; main()"
_CHECK_EVERY_S = 1.0
_SLOW_S = 0.25
"""A worker that is silent for so long gets a connection only if no other can take it."""
_STUCK_S = 30.0
"""A worker that is silent for so long is replaced, since its requests hold room that others need."""
_MAX_UNTAKEN = 64
_PAUSE_S = 0.01


@dataclass(eq=False)
class _Child:
    worker: ChildWorker
    hand_offs: socket.socket
    untaken: int = 0
    """Connections that it was handed, and has not been heard to have."""
    handed_s: float = 0.0
    asked_s: float = math.inf
    """When it was asked for a sign of life that it has not given yet."""
    was_handed: asyncio.Event = field(default_factory=asyncio.Event)


class WorkerPool:
    """Use it in `async with`. Leaving kills the workers, so `stop` them first."""

    def __init__(self, coordinator: Coordinator, config: Config, accounts: Accounts) -> None:
        self.configure(config, accounts)
        self._coordinator = coordinator
        self._children: dict[int, _Child] = {}
        self.metrics = WorkerMetrics()
        self._all_started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Prefixes and sessions are known by their hashes, so every worker must hash alike.
        self._environ = os.environ | {"PYTHONHASHSEED": str(1 + secrets.randbelow(2**32 - 1))}
        self._environ["OPENBLAS_NUM_THREADS"] = "1"  # Or numpy starts a thread for each core in each.

    def configure(self, config: Config, accounts: Accounts) -> None:
        """What a new worker starts with."""
        self._settings = config, accounts, Certificate(config.server)

    async def __aenter__(self) -> Self:
        self._memo = memo.create_shared()
        self._keepers = [asyncio.create_task(self._keep(n)) for n in range(self._settings[0].server.workers)]
        try:
            await self._all_started
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.wait(self._keepers)
        os.close(self._memo)

    @property
    def workers(self) -> list[Worker]:
        return [child.worker for child in self._children.values()]

    async def accept(self, port: socket.socket) -> None:
        """Until cancelled. While no worker can take a connection, it stays in the kernel's backlog."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(port)
            except OSError:  # The client has left already, or descriptors are short.
                await asyncio.sleep(_PAUSE_S)
                continue
            with connection:
                while not self._hand_over(connection):  # noqa: ASYNC110
                    await asyncio.sleep(_PAUSE_S)

    def _hand_over(self, connection: socket.socket) -> bool:
        slow_since_s = monotonic() - _SLOW_S
        loads = {
            child: (child.asked_s < slow_since_s, child.untaken, vitals.connections, child.handed_s)
            for number, vitals in self.metrics.vitals.items()
            if (child := self._children[number]).untaken < _MAX_UNTAKEN
        }
        for child in sorted(loads, key=loads.__getitem__):
            with suppress(OSError):
                socket.send_fds(child.hand_offs, [b"."], [connection.fileno()])
                child.untaken, child.handed_s = child.untaken + 1, monotonic()
                child.was_handed.set()
                return True
        return False

    async def _keep(self, number: int) -> None:
        while not self._coordinator.draining:
            try:
                ending = await self._run(number)
            except OSError as error:
                ending = f"could not be started: {error.strerror}"
            if not self._all_started.done():
                self._all_started.set_exception(ConfigError("server.workers", f"a worker {ending}"))
                return
            logger.error("Worker %d %s.", number, ending)
            self.metrics.restarts += 1
            await asyncio.sleep(_CHECK_EVERY_S)

    async def _run(self, number: int) -> str:
        """One worker's whole life. Says how it ended."""
        with ExitStack() as ours:
            with ExitStack() as theirs:
                pairs = [socket.socketpair() for _ in range(2)]
                channel_end, hand_offs = (ours.enter_context(pair[0]) for pair in pairs)
                theirs.callback(os.close, counts := open_memory_file())
                desk = Desk(self._coordinator, Counters(counts))
                inherited = [*(theirs.enter_context(pair[1]).fileno() for pair in pairs), counts, self._memo]
                process = await asyncio.create_subprocess_exec(
                    *_COMMAND,
                    *map(str, inherited),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.DEVNULL,
                    pass_fds=inherited,
                    env=self._environ,
                    start_new_session=True,  # Ctrl-C is for the main process.
                )
            hand_offs.setblocking(False)
            channel = Channel()
            child = self._children[number] = _Child(channel.stand_in(ChildWorker), hand_offs)
            desk.attach(child.worker)
            try:
                assert process.stdin is not None
                with suppress(RuntimeError):  # From uvloop, if it has exited already.
                    process.stdin.write(pickle.dumps(self._settings))
                await channel.open(socket.socket(fileno=channel_end.detach()), desk)
                await self._watch(number, channel)
            except TimeoutError:
                return f"gave no sign of life for {_STUCK_S:g} s"
            finally:
                del self._children[number]
                self.metrics.vitals.pop(number, None)
                channel.close()
                desk.abandon()
                with suppress(ProcessLookupError):
                    process.kill()
                status = await process.wait()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    async def _watch(self, number: int, channel: Channel) -> None:
        """Until its channel closes. Each answer also confirms the connections that it was handed."""
        child = self._children[number]
        channel.closed.add_done_callback(lambda _: child.was_handed.set())
        with suppress(ChannelClosed):
            while True:
                child.was_handed.clear()
                handed, child.asked_s = child.untaken, monotonic()
                async with asyncio.timeout(_STUCK_S):
                    self.metrics.vitals[number] = await child.worker.vitals()
                child.untaken, child.asked_s = child.untaken - handed, math.inf
                if len(self.metrics.vitals) == len(self._keepers) and not self._all_started.done():
                    self._all_started.set_result(None)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_EVERY_S):
                        await child.was_handed.wait()
