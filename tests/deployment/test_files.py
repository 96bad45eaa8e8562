"""What can be checked of the shipped files with no container engine and no cluster."""

import asyncio
import json
import re
import sys

import pytest
import yaml

from kvgate.config.load import load_config
from kvgate.routes.session_ids import SESSION_HEADERS
from kvgate_loadtest.call import Call
from tests.deployment.stack import CONFIG, ROOT, Program, offer
from tests.support.vllm import free_port

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("path", sorted((CONFIG / "examples").iterdir()), ids=lambda path: path.name)
def test_an_example_loads_and_changes_something(path):
    assert load_config(path, environ={}) != load_config(environ={})


def test_compose_pins_images_binds_loopback_and_mounts_what_exists():
    for service in SERVICES.values():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        sources = [volume.partition(":")[0] for volume in service.get("volumes", [])]
        assert all((ROOT / source).exists() for source in sources if source.startswith("."))


def on_loopback(words, engine_port):
    swaps = {
        "0.0.0.0": "127.0.0.1",
        "8080": engine_port,
        "http://engine:8080": f"http://127.0.0.1:{engine_port}",
    }
    return [sys.executable, *(swaps.get(word, word) for word in words)]


async def is_healthy(port):
    _, *arguments = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)$", DOCKERFILE, re.M)[1])
    check = await asyncio.create_subprocess_exec(sys.executable, *arguments, env={"KVGATE_PORT": str(port)})
    return await check.wait() == 0


async def test_the_compose_commands_serve_and_pass_the_health_check():
    engine, gate = SERVICES["engine"], SERVICES["gate"]
    engine_port, port = free_port(), free_port()
    url = f"http://127.0.0.1:{port}"
    mounted, mount_point, _ = gate["volumes"][0].split(":")
    swaps = {mount_point: str(ROOT / mounted), "0.0.0.0": "127.0.0.1", None: "", "${GATE_CPUS:-1}": "1"}
    env = {name: swaps[value] for name, value in gate["environment"].items()}
    env |= {"KVGATE_PORT": str(port), "KVGATE_ADMIN_PORT": "0"}
    async with (
        Program(
            on_loopback(engine["entrypoint"][1:] + engine["command"], engine_port),
            f"http://127.0.0.1:{engine_port}",
            "/health",
        ),
        Program(on_loopback(["-m", "kvgate", *gate["command"]], engine_port), url, "/ready", env),
    ):
        assert (await offer([Call(0, 10, 2)], url)).all.answered == 1
        assert await is_healthy(port)
    assert not await is_healthy(port)


def test_envoy_hashes_on_the_headers_that_the_gate_reads_and_in_its_order():
    envoy = (CONFIG / "balancer" / "envoy" / "sidecars.yaml").read_text()
    assert tuple(re.findall(r"header_name: ([\w-]+)", envoy)) == SESSION_HEADERS
    assert tuple(re.findall(r"prefix: /, headers: \[{ name: ([\w-]+)", envoy)) == SESSION_HEADERS
