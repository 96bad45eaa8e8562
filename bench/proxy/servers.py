"""Starts the backend and each proxy as processes on loopback, and reads what they use."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time
import venv
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from kvgate.transport.errors import UpstreamError
from kvgate.transport.upstream import Upstream

ROUTER_VERSION = "0.1.17"

_START_TIMEOUT_S = 120
_NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 1000000; client_body_buffer_size 1m;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream engine {{ server {backend}; keepalive 256; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


class BenchError(Exception):
    """A figure cannot be trusted, so none is given."""


@dataclass
class Server:
    name: str
    url: str
    client: Upstream
    process: psutil.Process
    start_s: float

    def cpu_s(self) -> float:
        return sum(self.cpu_s_by_process().values())

    def cpu_s_by_process(self) -> dict[int, float]:
        """The main process is first."""
        # Linux's clock id for another process. The counters in /proc move only every 10 ms.
        return {process.pid: time.clock_gettime(~process.pid << 3 | 2) for process in self._family()}

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._family())

    def peak_resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


Starting = AbstractAsyncContextManager[Server]


@dataclass
class Rig:
    folder: Path

    def backend(self, step_s: float) -> Starting:
        module = [sys.executable, "-m", "bench.proxy.backend"]
        return self._start("no proxy", lambda port: [*module, port, str(step_s)])

    def gate(self, backend: Server, *flags: str) -> Starting:
        """With every default: the forecast policy, metrics, and the request log, which goes to a file."""
        serve = [
            sys.executable,
            "-m",
            "kvgate",
            "serve",
            "--backend",
            backend.url,
            "--admin-port",
            "0",
            *flags,
        ]
        return self._start("kvgate", lambda port: [*serve, "--port", port], "/ready")

    def aiohttp(self, backend: Server) -> Starting:
        module = [sys.executable, "-m", "bench.proxy.plain_aiohttp"]
        return self._start("aiohttp", lambda port: [*module, port, backend.url])

    def nginx(self, backend: Server) -> Starting:
        if not (nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
            raise BenchError("nginx is not installed. On Debian: apt-get install nginx-light")

        def command(port: str) -> list[str]:
            config = _NGINX_CONFIG.format(port=port, backend=backend.url.removeprefix("http://"))
            (self.folder / "nginx.conf").write_text(config)
            return [nginx, "-p", str(self.folder), "-c", "nginx.conf", "-e", "stderr"]

        return self._start("nginx", command)

    def router(self, backend: Server) -> Starting:
        """At its cheapest: round robin, and no line logged for a request."""
        command = [str(_installed_router()), "--worker-urls", backend.url, "--policy", "round_robin"]
        command += ["--log-level", "warning", "--worker-startup-check-interval", "1", "--host", "127.0.0.1"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        return self._start("vllm-router", lambda port: [*command, "--port", port])

    @asynccontextmanager
    async def _start(
        self, name: str, command: Callable[[str], list[str]], ready_path: str = "/health"
    ) -> AsyncIterator[Server]:
        port, started_s, errors = free_port(), time.monotonic(), self.folder / f"{name}.err"
        url = f"http://127.0.0.1:{port}"
        environ = {key: value for key, value in os.environ.items() if not key.startswith("KVGATE_")}
        with (self.folder / f"{name}.out").open("wb") as out, errors.open("wb") as err:
            process = psutil.Popen(command(port), stdout=out, stderr=err, env=environ)
        client = Upstream(url)
        try:
            while not await _answers(client, ready_path):
                if process.poll() is not None or time.monotonic() - started_s > _START_TIMEOUT_S:
                    raise BenchError(f"{name} did not start:\n{errors.read_text()[-2000:]}")
                await asyncio.sleep(0.01)
            yield Server(name, url, client, process, time.monotonic() - started_s)
        finally:
            client.close()
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
            process.wait()


async def _answers(client: Upstream, path: str) -> bool:
    try:
        with await client.send("GET", path, {}) as reply:
            return reply.status == 200
    except UpstreamError:
        return False


def free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def _installed_router() -> Path:
    """In an environment of its own, so that its pins never meet the project's."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "kvgate" / f"vllm-router-{ROUTER_VERSION}"
    if not (program := folder / "bin" / "vllm-router").exists():
        print(f"Installing vllm-router in {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, clear=True)
        pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet"]
        if subprocess.run([*pip, f"vllm-router=={ROUTER_VERSION}"], check=False).returncode:
            raise BenchError("pip could not install vllm-router")
    return program
