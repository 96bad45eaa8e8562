import asyncio
import signal
from contextlib import AsyncExitStack

import pytest

from kvgate.limits.settings import LimitSettings
from kvgate.limits.tenants import TenantLimits
from tests.deployment.stack import TOOLS
from tests.support.vllm import free_port


class Valkey:
    """It saves nothing, so it comes back empty."""

    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    async def start(self, *flags):
        command = [
            TOOLS / "valkey/bin/valkey-server",
            "--bind",
            "127.0.0.1",
            "--port",
            self.port,
            "--save",
            "",
        ]
        self.process = await asyncio.create_subprocess_exec(
            *map(str, [*command, *flags]), stdout=asyncio.subprocess.PIPE
        )
        await self.process.stdout.readuntil(b"Ready to accept connections")

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    async def stop(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.communicate()


@pytest.fixture
async def valkey():
    server = Valkey()
    await server.start()
    yield server
    await server.stop()


@pytest.fixture
def patient(monkeypatch):
    """So that a busy machine is not taken for a store that hangs."""
    monkeypatch.setattr("kvgate.limits.store.TIMEOUT_S", 30)


@pytest.fixture
async def join(valkey, patient):
    """`await join()` gives the limits of one more gate."""
    async with AsyncExitStack() as stack:

        async def join(url=valkey.url):
            limits = TenantLimits()
            stack.push_async_callback(limits.close)
            await limits.configure(LimitSettings(url))
            return limits

        yield join
