"""A gate for tests: in this process, or as `kvgate serve` in another."""

import asyncio
import re
import sys
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec

from kvgate.config.schema import Config
from kvgate.server.gate import Gate
from kvgate.transport.relay import Relay


def gate_config(*backends, **settings):
    """Each backend is a URL, anything with a `.url`, or an entry of `backends`. The rest is as in YAML."""
    entries = [each if isinstance(each, dict) else {"url": getattr(each, "url", each)} for each in backends]
    defaults = {"backends": entries, "log": {"requests": False}}
    return msgspec.convert(defaults | settings | {"server": {"port": 0} | settings.get("server", {})}, Config)


@asynccontextmanager
async def running_gate(*backends, wait=True, environ=None, **settings):
    """`async with running_gate(engine, policy="strict") as gate`, then use `gate.url` or `.admin_url`."""
    async with Gate(gate_config(*backends, **settings), {} if environ is None else environ) as gate:
        if wait:
            await eventually(lambda: gate.fleet.ready and all(map(_was_reached, gate.fleet.status())))
            await asyncio.gather(*(worker.catch_up() for worker in gate.workers))
        yield gate
    gate.scheduler.check_invariants()


def _was_reached(backend):
    return backend.state != "starting"


async def eventually(condition, timeout_s=30):
    """Wait for a state that announces itself by no event."""
    async with asyncio.timeout(timeout_s):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class KeepAlives:
    """Counts those that this process's gates send, for clients that hide them."""

    def __init__(self, monkeypatch):
        self._by_stream, insert = Counter(), Relay.insert

        def counted(relay, event):
            self._by_stream[relay] += 1
            insert(relay, event)

        monkeypatch.setattr(Relay, "insert", counted)

    async def until_sent(self, streams, timeout_s=30):
        """Until so many streams have had three more each."""
        self._by_stream.clear()
        await eventually(lambda: sum(sent >= 3 for sent in self._by_stream.values()) >= streams, timeout_s)


@dataclass
class GateProcess:
    process: asyncio.subprocess.Process
    url: str = ""
    admin_url: str = ""

    async def until_it_says(self, pattern):
        """The next match on its standard error."""
        said = []
        while line := (await self.process.stderr.readline()).decode():
            if match := re.search(pattern, line):
                return match
            said.append(line)
        raise AssertionError(f"the gate ended without saying {pattern!r}:\n{''.join(said)}")


@asynccontextmanager
async def gate_process(*arguments, **popen):
    """`kvgate serve` on free ports. It is listening, but its backends may not be measured yet."""
    command = [sys.executable, "-m", "kvgate", "serve", "--port", "0", *map(str, arguments)]
    streams = {"stdout": asyncio.subprocess.DEVNULL, "stderr": asyncio.subprocess.PIPE}
    gate = GateProcess(await asyncio.create_subprocess_exec(*command, **streams | popen))
    try:
        gate.url, gate.admin_url = (await gate.until_it_says(r"Serving on (\S+), .* on (\S+)")).groups()
        yield gate
    finally:
        if gate.process.returncode is None:
            gate.process.kill()
        await gate.process.communicate()
