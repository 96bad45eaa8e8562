"""The overlays, against a real API server."""

import json
import re
from urllib.parse import urlsplit

import pytest
import pytest_asyncio
import yaml

from kvgate.config.load import load_config
from kvgate_loadtest.call import Call
from kvgate_loadtest.engine.server import EngineServer
from tests.deployment.cluster import Rejected, running_cluster
from tests.deployment.stack import CONFIG, Program, offer
from tests.support.gate import running_gate
from tests.support.vllm import free_port

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]

KUBERNETES = CONFIG / "kubernetes"
OVERLAYS = sorted(path.parent.name for path in KUBERNETES.glob("*/kustomization.yaml"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    async with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


async def build(cluster, overlay):
    """An overlay's objects, by kind and name."""
    objects = yaml.safe_load_all(await cluster.kubectl("kustomize", KUBERNETES / overlay))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pods_of(objects):
    """A pod for each workload, as its controller would make it."""
    pods = {}
    for (kind, name), workload in objects.items():
        if kind in ("Deployment", "StatefulSet"):
            template = workload["spec"]["template"]
            metadata = template["metadata"] | {"name": name}
            pods[name] = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    return pods


def mounted_files(objects, pod):
    maps = [each["configMap"]["name"] for each in pod["spec"]["volumes"] if "configMap" in each]
    return {name: text for each in maps for name, text in objects["ConfigMap", each]["data"].items()}


@pytest.mark.parametrize("overlay", OVERLAYS)
async def test_an_overlay_and_its_pods_are_accepted_as_restricted(cluster, overlay):
    objects = await build(cluster, overlay)
    await cluster.add_restricted_namespace(overlay)
    await cluster.apply(overlay, yaml.safe_dump_all(objects.values()))
    await cluster.apply(overlay, yaml.safe_dump_all(pods_of(objects).values()))


async def test_the_server_rejects_an_unknown_field_and_a_privilege(cluster):
    await cluster.add_restricted_namespace("faulty")
    manifests = yaml.safe_dump_all((await build(cluster, "central")).values())
    with pytest.raises(Rejected, match="unknown field"):
        await cluster.apply("faulty", manifests.replace("minReadySeconds", "minReadySecs"))
    with pytest.raises(Rejected, match="PodSecurity"):
        await cluster.apply("faulty", manifests.replace("Escalation: false", "Escalation: true"))


@pytest.mark.parametrize("overlay", OVERLAYS)
async def test_an_overlays_parts_name_each_other(cluster, overlay, tmp_path):
    objects = await build(cluster, overlay)
    pods = pods_of(objects)
    files = {name: text for pod in pods.values() for name, text in mounted_files(objects, pod).items()}
    (tmp_path / "kvgate.yaml").write_text(files["kvgate.yaml"])
    config = load_config(tmp_path / "kvgate.yaml", environ={})
    assert config.server.shutdown_timeout_s < pods["kvgate"]["spec"]["terminationGracePeriodSeconds"]

    selector = objects["Service", "kvgate"]["spec"]["selector"].items()
    (front,) = [pod for pod in pods.values() if selector <= pod["metadata"]["labels"].items()]
    if front["metadata"]["name"] == "kvgate-envoy":
        layout = files[front["spec"]["containers"][0]["args"][1].rpartition("/")[2]]
        gates = re.findall(r"address: (kvgate[\w-]+)", layout)
        assert gates
        assert all(("Service", name) in objects for name in gates)
    for name in filter(None, (backend.dns_name for backend in config.backends)):
        service = objects["Service", name]["spec"]
        assert (service["clusterIP"], service["selector"]) == ("None", pods[name]["metadata"]["labels"])
    for rule in (each["spec"] for (kind, _), each in objects.items() if kind == "ScaledObject"):
        pod = pods[rule["scaleTargetRef"]["name"]]["spec"]
        model = (pod.get("initContainers") or pod["containers"])[0]["args"][0]
        assert f'kvgate_model_engines_needed{{model="{model}"}}' in rule["triggers"][0]["metadata"]["query"]


async def test_vllm_router_finds_a_ready_pod_with_the_rights_that_it_is_given(cluster):
    namespace, objects = "discovery", await build(cluster, "vllm-router")
    pods = pods_of(objects)
    await cluster.add_restricted_namespace(namespace)
    await cluster.apply(namespace, yaml.safe_dump_all([*objects.values(), pods["kvgate"]]))
    ready = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
    patch = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": ready})]
    await cluster.kubectl("patch", "pod/kvgate", "--namespace", namespace, *patch)
    token = await cluster.kubectl("create", "token", "kvgate-router", "--namespace", namespace)

    async with EngineServer(speed=200) as engine, running_gate(engine) as gate:
        port, (container,) = free_port(), pods["kvgate-router"]["spec"]["containers"]
        command = [
            CONFIG / "balancer" / "vllm-router" / "start",
            *(flag.replace("$(NAMESPACE)", namespace) for flag in container["args"]),
            *("--host=127.0.0.1", f"--port={port}", f"--prometheus-port={free_port()}"),
            f"--service-discovery-port={urlsplit(gate.url).port}",
        ]
        env = {"KUBECONFIG": str(cluster.kubeconfig("router", token.strip()))}
        async with Program(command, f"http://127.0.0.1:{port}", "/readiness", env) as router:
            assert (await offer([Call(0, 10, 2)], router.url)).all.answered == 1
