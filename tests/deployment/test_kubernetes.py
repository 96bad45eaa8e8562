"""The chart, installed by Helm on a real control plane."""

import json
from urllib.parse import urlsplit

import pytest
import pytest_asyncio

from kvgate_loadtest.call import Call
from kvgate_loadtest.engine.server import EngineServer
from tests.deployment.chart import EVERY_OPTION, IMAGE, LAYOUTS, RELEASE, selects
from tests.deployment.cluster import running_cluster
from tests.deployment.stack import Program, Rejected, offer, until
from tests.support.gate import running_gate
from tests.support.vllm import free_port

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    async with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


async def install(cluster, namespace, values):
    """Gives the pods, once the controllers have made them all and pod security has admitted them."""
    await cluster.add_restricted_namespace(namespace)
    await cluster.install(namespace, values)
    wanted = sum(
        each["spec"]["replicas"] for each in await cluster.get(namespace, "deployments,statefulsets")
    )

    async def all_pods():
        pods = await cluster.get(namespace, "pods")
        return len(pods) == wanted and pods

    return await until(all_pods)


def selectors_in(spec):
    """Of a Service, a PodDisruptionBudget or a NetworkPolicy."""
    peers = [peer["podSelector"] for rule in spec.get("ingress", []) for peer in rule["from"]]
    return [each.get("matchLabels", each) for each in (spec.get("selector") or spec["podSelector"], *peers)]


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_a_layouts_pods_are_admitted_as_restricted_and_find_what_they_need(cluster, layout):
    pods = await install(cluster, layout, LAYOUTS[layout])
    for each in await cluster.get(layout, "services,poddisruptionbudgets,networkpolicies"):
        for selector in selectors_in(each["spec"]):
            assert any(selects(selector, pod) for pod in pods), each
    mounted = {
        each["configMap"]["name"]
        for pod in pods
        for each in pod["spec"].get("volumes", [])
        if "configMap" in each
    }
    assert mounted <= {each["metadata"]["name"] for each in await cluster.get(layout, "configmaps")}


async def test_the_server_rejects_an_unknown_field_and_a_privileged_pod(cluster):
    await cluster.add_restricted_namespace("faulty")
    with pytest.raises(Rejected, match="nodeSelecter"):
        await cluster.install("faulty", {"engine": {"podSpec": {"nodeSelecter": {"gpu": "h100"}}}})
    await cluster.add_restricted_namespace("privileged")
    await cluster.install("privileged", {"engine": {"podSpec": {"hostIPC": True}}})

    async def a_pod_was_refused():
        return "violates PodSecurity" in json.dumps(await cluster.get("privileged", "replicasets"))

    await until(a_pod_was_refused)


async def test_an_upgrade_replaces_the_active_gate_first_and_turning_on_keda_keeps_the_engines(cluster):
    async def workloads():
        found = await cluster.get("upgraded", "deployments,statefulsets")
        return {each["metadata"]["name"]: each["spec"] for each in found}

    async def new_pods():
        pods = await cluster.get("upgraded", "pods")
        return [
            pod for pod in pods if pod["metadata"]["uid"] not in {each["metadata"]["uid"] for each in old}
        ]

    old = await install(cluster, "upgraded", {"engine": {"replicas": 3}})
    before = await workloads()
    await cluster.install(
        "upgraded", {"keda": EVERY_OPTION["keda"], "gate": IMAGE | {"config": {"policy": "strict"}}}
    )
    assert [name for name, spec in (await workloads()).items() if spec != before[name]] == ["llm-gate"]
    (replaced,) = await until(new_pods)
    (active,) = [
        each for each in await cluster.get("upgraded", "services") if each["metadata"]["name"] == "llm-active"
    ]
    assert selects(active["spec"]["selector"], replaced)


async def test_vllm_router_finds_a_ready_pod_with_the_rights_that_it_is_given(cluster):
    pods = await install(cluster, namespace := "discovery", LAYOUTS["vllm-router"])
    by_container = {pod["spec"]["containers"][0]["name"]: pod for pod in pods}
    ready = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
    patch = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": ready})]
    await cluster.kubectl("patch", "pod", by_container["gate"]["metadata"]["name"], "-n", namespace, *patch)
    token = await cluster.kubectl("create", "token", f"{RELEASE}-vllm-router", "-n", namespace)

    async with EngineServer(speed=200) as engine, running_gate(engine) as gate:
        port, (container,) = free_port(), by_container["router"]["spec"]["containers"]
        command = [
            *container["command"],
            *container["args"],
            *("--host=127.0.0.1", f"--port={port}", f"--prometheus-port={free_port()}"),
            f"--service-discovery-port={urlsplit(gate.url).port}",
        ]
        env = {"KUBECONFIG": str(cluster.kubeconfig("router", token.strip()))}
        async with Program(command, f"http://127.0.0.1:{port}", "/readiness", env) as router:
            assert (await offer([Call(0, 10, 2)], router.url)).all.answered == 1
