"""What the chart renders, given to the programs that would read it."""

import json
import re
import tomllib
from urllib.parse import urlsplit

import pytest
import pytest_asyncio
import yaml

from kvgate.config.load import load_config
from tests.deployment.chart import CHART, EVERY_OPTION, IMAGE, LAYOUTS, RELEASE, helm, render, selects
from tests.deployment.stack import CONFIG, ROOT, Rejected, output_of

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rendered():
    return {layout: await render(values) for layout, values in LAYOUTS.items()}


def gate_config(objects, folder):
    (path := folder / "kvgate.yaml").write_text(objects["ConfigMap", "gate"]["data"]["kvgate.yaml"])
    return load_config(path, environ={})


def pods_of(objects):
    return {
        name: each["spec"]["template"]
        for (_, name), each in objects.items()
        if "template" in each.get("spec", {})
    }


def containers_of(pod):
    return {each["name"]: each for each in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]}


def pre_stop_s(container):
    return container["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in container else 0


def service_at(objects, url):
    host, port = urlsplit(url).hostname, urlsplit(url).port
    service = objects["Service", host.removeprefix(f"{RELEASE}-")]
    assert (service["metadata"]["name"], service["spec"]["ports"][0]["port"]) == (host, port)
    return service["spec"]


@each_layout
async def test_helm_lint_passes(layout):
    await helm("lint", LAYOUTS[layout], "--strict")


async def test_the_chart_has_the_version_of_the_package():
    package = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] == package["version"]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"layuot": "sidecars"}, "layuot"),
        ({"layout": "sidecar"}, "'central', 'sidecars'"),
        ({"engine": {"hostTierGib": 400}}, "hostTierGib"),
        ({"engine": {"model": "other"}}, "model"),
        ({"models": [{"name": "a", "model": "m", "replica": 3}]}, "replica"),
        ({"models": [{"name": "a"}]}, "missing property 'model'"),
        ({"models": [{"name": "a", "model": "m"}] * 2}, "named a"),
        ({"models": []}, "no engine"),
        ({"engine": {"args": ["--kv-offloading-size", 400]}}, "hostTierGiB"),
        ({"gate": {}}, "gate.image is missing"),
        ({"gate": IMAGE | {"cpus": None}}, "missing property 'cpus'"),
        ({"gate": IMAGE | {"cpus": "500m"}}, "gate/cpus"),
        ({"gate": IMAGE | {"config": {"server": {"workers": 4}}}}, "gate.cpus"),
        ({"router": "none"}, "layout: sidecars"),
        ({"layout": "sidecars", "models": []}, "exactly one"),
        ({"httpRoute": {"enabled": True}}, "parentRefs"),
        ({"keda": {"enabled": True}}, "prometheusUrl"),
        (
            {
                "limitStore": {"enabled": True},
                "gate": IMAGE | {"config": {"limits": {"store": "redis://mine"}}},
            },
            "two limit stores",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_wrong_value_is_named(values, said):
    with pytest.raises(Rejected, match=said):
        await render(values)


async def test_a_list_or_a_section_may_be_left_blank(rendered):
    blank = {"engine": {"args": None, "env": None}, "gate": IMAGE | {"config": None}}
    assert await render(LAYOUTS["vllm-router"] | blank) == rendered["vllm-router"]


@each_layout
async def test_the_gate_loads_its_config_and_can_reach_what_that_names(rendered, layout, tmp_path):
    objects = rendered[layout]
    config, pods = gate_config(objects, tmp_path), pods_of(objects)
    containers = containers_of(pods.get("gate") or pods["pods"])
    ports = [port["containerPort"] for port in containers["gate"]["ports"]]
    assert ports == [config.server.port, config.server.admin_port]
    assert containers["gate"]["resources"]["requests"]["cpu"] == str(config.server.workers)
    if "limitStore" in LAYOUTS[layout]:
        assert selects(service_at(objects, config.limits.store)["selector"], pods["limits"])

    urls = [backend.url for backend in config.backends]
    if "vllm" in containers:
        assert urls == ["http://127.0.0.1:8000"]
        assert {"--host=127.0.0.1", "--port=8000"} < {*containers["vllm"]["args"]}
    elif layout == "own-engines":
        assert urls == ["dns+http://mine:8000"]
    else:
        services = [service_at(objects, url) for url in urls]
        assert {service["clusterIP"] for service in services} == {"None"}
        engines = [pod for pod in pods.values() if "vllm" in containers_of(pod)]
        assert [each["selector"] for each in services] == [pod["metadata"]["labels"] for pod in engines]


async def test_a_users_settings_reach_the_gate_unchanged(rendered, tmp_path):
    (own := tmp_path / "own.yaml").write_text(yaml.safe_dump(EVERY_OPTION["gate"]["config"]))
    meant, config = load_config(own, environ={}), gate_config(rendered["central-in-full"], tmp_path)
    assert (config.queue, config.slo, config.tenants) == (meant.queue, meant.slo, meant.tenants)
    assert config.server.idle_timeout_s == meant.server.idle_timeout_s


@each_layout
async def test_every_pod_outlasts_the_answers_that_pass_through_it(rendered, layout, tmp_path):
    answer_s = gate_config(rendered[layout], tmp_path).server.shutdown_timeout_s
    for pod in pods_of(rendered[layout]).values():
        (main,) = pod["spec"]["containers"]
        if main["name"] == "vllm":  # without this flag, SIGTERM ends it at once
            assert f"--shutdown-timeout={answer_s:.0f}" in main["args"]
        if main["name"] == "envoy":  # SIGTERM always does
            assert answer_s < pre_stop_s(main) < pod["spec"]["terminationGracePeriodSeconds"]
        elif main["name"] != "valkey":
            assert answer_s + pre_stop_s(main) < pod["spec"]["terminationGracePeriodSeconds"]


@pytest.mark.parametrize(
    ("layout", "hosts"), [("central", ["llm-active", "llm-standby"]), ("sidecars-in-full", ["llm-pods"])]
)
async def test_envoy_accepts_its_config_which_names_the_gates(rendered, layout, hosts, tmp_path):
    config = rendered[layout]["ConfigMap", "envoy"]["data"]["envoy.yaml"]
    (path := tmp_path / "envoy.yaml").write_text(config)
    await output_of("envoy", "--mode", "validate", "--config-path", path)
    assert re.findall(r"address: ([a-z-]+), port_value: 8080", config) == hosts
    assert all(service_at(rendered[layout], f"//{host}:8080") for host in hosts)


async def test_the_host_tier_has_its_shared_memory(rendered):
    pods = pods_of(rendered["central-in-full"])
    for name, tier_flags, size in ("chat", [], "24Gi"), ("code", ["--kv-offloading-size=400"], "424Gi"):
        vllm = containers_of(pod := pods[f"engine-{name}"])["vllm"]
        (mount,) = [each["name"] for each in vllm["volumeMounts"] if each["mountPath"] == "/dev/shm"]
        assert [flag for flag in vllm["args"] if "offloading" in flag] == tier_flags
        assert {"name": mount, "emptyDir": {"medium": "Memory", "sizeLimit": size}} in pod["spec"]["volumes"]
        assert vllm["resources"]["requests"]["memory"] == size
        assert vllm["args"][-2:] == ["--max-model-len", "1048576"]


@pytest.mark.parametrize(("router", "prefix"), [("envoy", "/"), ("vllm-router", "/v1")])
async def test_the_route_has_no_timeout_and_hides_the_routers_own_routes(router, prefix):
    objects = await render(LAYOUTS["sidecars-in-full"] | {"router": router})
    (rule,) = objects["HTTPRoute", RELEASE]["spec"]["rules"]
    assert rule["timeouts"] == {"request": "0s", "backendRequest": "0s"}
    assert rule["matches"] == [{"path": {"type": "PathPrefix", "value": prefix}}]
    service = service_at(objects, "//{name}:{port}".format(**rule["backendRefs"][0]))
    assert selects(service["selector"], pods_of(objects)[router])


async def test_monitoring_gets_the_shipped_rules_and_dashboard_and_the_job_that_they_expect(rendered):
    objects = rendered["central-in-full"]
    alerts, dashboard = (
        CONFIG / "prometheus" / "alerts.yml",
        CONFIG / "grafana" / "dashboards" / "kvgate.json",
    )
    assert objects["PrometheusRule", RELEASE]["spec"] == yaml.safe_load(alerts.read_text())
    assert objects["ConfigMap", "dashboard"]["data"]["kvgate.json"] == dashboard.read_text()
    monitor = objects["ServiceMonitor", RELEASE]["spec"]
    (service,) = [each for each in objects.values() if selects(monitor["selector"]["matchLabels"], each)]
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "kvgate"
    assert service["spec"]["ports"][0]["name"] == monitor["endpoints"][0]["port"]


async def test_keda_adds_up_the_documented_figure_over_this_releases_gates(rendered, tmp_path):
    scaler = rendered["central-in-full"]["ScaledObject", "engine-code"]["spec"]
    assert scaler["scaleTargetRef"]["name"] == "llm-engine-code"
    query = scaler["triggers"][0]["metadata"]["query"]
    assert re.sub("{.*}", '{model="MODEL"}', query) in (ROOT / "docs" / "metrics.md").read_text()

    def needs(engines, pod, model="coder", service="llm-admin"):
        labels = f'model="{model}", namespace="default", service="{service}", pod="{pod}"'
        return {"series": f"kvgate_model_engines_needed{{{labels}}}", "values": f"{engines}x5"}

    case = {
        "input_series": [needs(3, "a"), needs(1, "b"), needs(9, "a", model="m"), needs(9, "c", service="s")],
        "promql_expr_test": [{"expr": query, "eval_time": "4m", "exp_samples": [{"value": 4}]}],
    }
    (path := tmp_path / "test.yml").write_text(json.dumps({"tests": [case | {"interval": "1m"}]}))
    await output_of("promtool", "test", "rules", path)
