import asyncio
import signal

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
