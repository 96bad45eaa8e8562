"""The Helm chart, and the values that it is tested with."""

import json
import os

import yaml

from tests.deployment.stack import CONFIG, output_of

CHART = CONFIG / "helm"
RELEASE = "llm"
IMAGE = {"image": "kvgate:0.1.0"}
EVERY_OPTION = {
    "engine": {
        "hostTierGiB": 400,
        "gpus": 2,
        "args": ["--max-model-len", 1048576],
        "homeClaim": "models",
        "podSpec": {"nodeSelector": {"gpu": "h100"}},
    },
    "gate": {
        **IMAGE,
        "cpus": 8,
        "config": {
            "queue": {"max_bytes": 4294967296},
            "server": {"idle_timeout_s": 90},
            "slo": {"ttft_s": 5},
            "tenants": {"agents": {"key_env": "AGENT_KEYS", "slo": {"ttft_s": None}}},
        },
        "env": [{"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://collector:4318"}],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "filesSecret": "certificates",
        "podSpec": {"imagePullSecrets": [{"name": "registry"}]},
    },
    "shutdownTimeoutSeconds": 900,
    "limitStore": {"enabled": True},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}], "hostnames": ["llm.example.com"]},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"team": "ml"}},
    "keda": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
}
TWO_MODELS = [
    {"name": "chat", "model": "Qwen/Qwen2.5-7B-Instruct", "hostTierGiB": 0},
    {"name": "code", "model": "/home/vllm/coder", "servedName": "coder", "surge": 0},
]
LAYOUTS = {
    "central": {},
    "central-in-full": EVERY_OPTION | {"models": TWO_MODELS},
    "own-engines": {"models": [], "gate": IMAGE | {"config": {"backends": ["dns+http://mine:8000"]}}},
    "sidecars-in-full": EVERY_OPTION | {"layout": "sidecars"},
    "vllm-router": {"layout": "sidecars", "router": "vllm-router"},
    "own-router": {"layout": "sidecars", "router": "none"},
}


async def helm(command, values, *flags, kubeconfig=os.devnull):
    release = [] if command == "lint" else [RELEASE]
    given, env = json.dumps({"gate": IMAGE} | values), {"KUBECONFIG": str(kubeconfig)}
    return await output_of("helm", command, *release, CHART, "--values=-", *flags, given=given, env=env)


async def render(values):
    """The chart's objects, by kind and by name without the release's."""
    objects = filter(None, yaml.safe_load_all(await helm("template", values)))
    return {(each["kind"], each["metadata"]["name"].removeprefix(f"{RELEASE}-")): each for each in objects}


def selects(selector, each):
    return selector.items() <= each["metadata"].get("labels", {}).items()
