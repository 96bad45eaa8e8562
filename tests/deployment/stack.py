"""The programs of a deployment as child processes on loopback, run from the files that we ship."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import yaml

from kvgate_loadtest.live.client import AnswerLength, Endpoint
from kvgate_loadtest.live.prompts import Prompts
from kvgate_loadtest.live.runner import play
from kvgate_loadtest.run import Run
from kvgate_policies.settings import Slo
from tests.support.vllm import free_port

ROOT = Path(__file__).parents[2]
CONFIG = ROOT / "config"
SERVICE_LEVELS = CONFIG / "examples" / "service-levels.yaml"
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvgate" / "system"
"""Where `.ci/install-system-packages` puts what Debian lacks."""
SEARCH_PATH = os.pathsep.join([*sorted(map(str, TOOLS.glob("*/bin"))), os.environ["PATH"], "/usr/sbin"])
_PATIENCE_S = 60


class Program:
    """`async with` starts it, waits for a 200 from `ready_url`, and stops it afterwards."""

    def __init__(self, command, url, ready_path, env=None, tls=True):
        self.tls = tls
        self.command, self.url, self.ready_url = [str(word) for word in command], url, url + ready_path
        self.env = os.environ | {"HF_HUB_OFFLINE": "1", "PATH": SEARCH_PATH} | (env or {})

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            *self.command, env=self.env, stdout=asyncio.subprocess.DEVNULL
        )
        try:
            await until(self._is_ready)
        except BaseException:
            await self.stop()
            raise
        return self

    async def _is_ready(self):
        assert self.process.returncode is None, f"{self.command} ended with {self.process.returncode}"
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", self.ready_url, ssl=self.tls) as reply:
                return reply.status == 200

    async def stop(self):
        with suppress(ProcessLookupError):
            self.process.terminate()
        try:
            return await asyncio.wait_for(self.process.wait(), _PATIENCE_S)
        finally:
            if self.process.returncode is None:
                self.process.kill()

    __aenter__ = start

    async def __aexit__(self, *error):
        await self.stop()


class Rejected(Exception):
    pass


async def output_of(*command, given="", env=None):
    """Run a command to its end. If it fails, raise `Rejected` with what it said."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    env = os.environ | {"PATH": SEARCH_PATH} | (env or {})
    process = await asyncio.create_subprocess_exec(*map(str, command), env=env, **pipes)
    output, errors = await process.communicate(given.encode())
    if process.returncode:
        raise Rejected((output + errors).decode())
    return output.decode()


class Gate(Program):
    def __init__(self, backend_url, config=SERVICE_LEVELS, env=None):
        port, admin_port = free_port(), free_port()
        self.admin_url = f"http://127.0.0.1:{admin_port}"
        flags = ["--config", config, "--port", port, "--admin-port", admin_port]
        flags += ["--backend", backend_url] if backend_url else []
        super().__init__(
            [sys.executable, "-m", "kvgate", "serve", *flags], f"http://127.0.0.1:{port}", "/ready", env
        )

    async def status(self):
        async with aiohttp.request("GET", f"{self.admin_url}/status?history") as reply:
            return await reply.json()


def engine_process(speed):
    port = free_port()
    command = [sys.executable, "-m", "kvgate_loadtest.engine", "--port", port, "--speed", speed]
    return Program(command, f"http://127.0.0.1:{port}", "/health")


def envoy(layout, gate_urls, folder):
    """A shipped Envoy configuration, with its addresses changed. A pair's active gate comes first."""
    config, port = yaml.safe_load((CONFIG / "balancer" / "envoy" / f"{layout}.yaml").read_text()), free_port()
    (listener,), cluster = config["static_resources"]["listeners"], config["static_resources"]["clusters"][0]
    listener["address"] = _on_loopback(port)
    hosts = [{"endpoint": {"address": _on_loopback(urlsplit(url).port)}} for url in gate_urls]
    groups = cluster["load_assignment"]["endpoints"]  # other clusters refer to this same list
    for index, group in enumerate(groups):
        group["lb_endpoints"] = hosts[index :: len(groups)]
    (path := folder / "envoy.yaml").write_text(yaml.safe_dump(config))
    flags = ["--concurrency", 1, "--disable-hot-restart", "--log-level", "warn"]
    return Program(["envoy", "--config-path", path, *flags], f"http://127.0.0.1:{port}", "/health")


def _on_loopback(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


def vllm_router(worker_urls, *more_flags):
    port = free_port()
    script = CONFIG / "balancer" / "vllm-router" / "start"
    flags = ["--port", port, "--prometheus-port", free_port(), "--worker-urls", *worker_urls, *more_flags]
    return Program([script, *flags], f"http://127.0.0.1:{port}", "/readiness")


async def offer(calls, url, slo=Slo()):  # noqa: B008 (frozen)
    """Play calls at a simulated engine's URL, or at whatever stands in front of one."""
    run = Run(url, slo)
    await play(calls, run, simulated_at(url, sends_session_ids=True), Prompts())
    return run


def simulated_at(url, sends_session_ids):
    return Endpoint(
        url, "simulated", answer_length=AnswerLength.STOP_AFTER, sends_session_ids=sends_session_ids
    )


async def until(check):
    """Poll another process, which has no event to wait on, and give the first true answer."""
    async with asyncio.timeout(_PATIENCE_S):
        while True:
            if answer := await check():
                return answer
            await asyncio.sleep(0.1)
