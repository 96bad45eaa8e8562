import json
import math
import re
import subprocess
from functools import partial
from string import Template

import aiohttp
import pytest
import yaml

from kvgate_loadtest.agent import Agent, Turn
from tests.deployment.crowd import CARD, agents
from tests.deployment.stack import CONFIG, ROOT, Gate, Program, envoy, offer, until
from tests.support.vllm import free_port

pytestmark = pytest.mark.system

PROMETHEUS = CONFIG / "prometheus"
DASHBOARD = json.loads((CONFIG / "grafana" / "dashboards" / "kvgate.json").read_text())


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def prometheus(gates, folder):
    """The shipped files with fixed targets. Every window of an alert is 5 s, and every wait 10 s."""
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    (job,), (rules,) = config["scrape_configs"], config["rule_files"]
    targets = {"targets": [gate.admin_url.removeprefix("http://") for gate in gates]}
    config["scrape_configs"] = [{"job_name": job["job_name"], "static_configs": [targets]}]
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    quick = re.sub(r"\[\d+m", "[5s", re.sub(r"for: \d+m", "for: 10s", (PROMETHEUS / rules).read_text()))
    (folder / rules).write_text(quick)
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}", "--log.level=warn"]
    return Program(["prometheus", *flags, f"--web.listen-address={address}"], f"http://{address}", "/-/ready")


def shipped_queries():
    panels = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    manual = (ROOT / "docs" / "metrics.md").read_text()
    return [*panels, *(documented(question) for question in re.findall(r"^\| ([^|]*\?) \|", manual, re.M))]


def documented(question):
    return re.search(rf"{re.escape(question)} \| `([^`]+)`", (ROOT / "docs" / "metrics.md").read_text())[1]


def panel(title):
    (found,) = (each for each in DASHBOARD["panels"] if each["title"] == title)
    return found["targets"][0]["expr"]


async def results(server, query, **variables):
    """As Grafana would ask, with "All" for each variable that is not given."""
    every = {each["name"]: each.get("allValue") for each in DASHBOARD["templating"]["list"]}
    query = Template(query).substitute(every | variables, __rate_interval="1m")
    async with aiohttp.request("GET", f"{server.url}/api/v1/query", params={"query": query}) as reply:
        assert reply.status == 200, await reply.text()
        return (await reply.json())["data"]["result"]


async def values(server, query, **variables):
    figures = [float(each["value"][1]) for each in await results(server, query, **variables)]
    return [figure for figure in figures if math.isfinite(figure)]


async def ever_fired(server):
    fired = await results(server, 'max_over_time(ALERTS{alertstate="firing"}[1h])')
    return {each["metric"]["alertname"] for each in fired}


def test_promtool_accepts_the_configuration():
    promtool("check", "config", PROMETHEUS / "prometheus.yml")


def test_every_alert_fires_when_it_should():
    promtool("test", "rules", PROMETHEUS / "alerts_test.yml")
    alerts = re.findall(r"- alert: (\w+)", (PROMETHEUS / "alerts.yml").read_text())
    assert set(re.findall(r"alertname: (\w+)", (PROMETHEUS / "alerts_test.yml").read_text())) == set(alerts)


async def test_every_query_has_data_from_a_gate_under_load(gate, overload, tmp_path):
    await offer([Agent(0, [[Turn(0.1, 500 * turn, 2) for turn in range(1, 7)]])], gate.url)
    overload("chat", "search")
    empty = ['kvgate_requests_total{outcome="refused"} > 0', *shipped_queries()]
    empty += re.findall(r"kvgate_\w+(?:{.*?})?", (PROMETHEUS / "alerts.yml").read_text())

    async def none_is_empty():
        empty[:] = [query for query in empty if not await values(server, query, model="simulated")]
        return not empty

    async with prometheus([gate], tmp_path) as server:
        try:
            await until(none_is_empty)
        except TimeoutError:
            pytest.fail(f"no data for {empty}")
    async with aiohttp.request("GET", f"{gate.admin_url}/metrics") as reply:
        promtool("check", "metrics", text=await reply.text())


@pytest.mark.timeout(300)
async def test_a_pair_is_told_truly_in_calm_in_an_overload_and_in_an_outage(start_engine, send, tmp_path):
    engines = [await start_engine(CARD, speed=1) for _ in range(2)]
    (config := tmp_path / "kvgate.yaml").write_text(
        yaml.safe_dump({"backends": [{"url": each.url} for each in engines]})
    )
    pool_tokens = (CARD.blocks - 1) * CARD.block_tokens
    async with (
        Gate(None, config) as active,
        Gate(None, config) as standby,
        envoy("pair", [active.url, standby.url], tmp_path) as front,
        prometheus([active, standby], tmp_path) as server,
    ):
        ask = partial(values, server)
        send(agents(3, tenant="calm"), front.url)
        await until(partial(ask, "count_over_time(sum(kvgate_resident_sessions > 0)[1m:1s]) > 12"))
        assert await ever_fired(server) == set()
        assert await ask(panel("KV pool")) == [2 * pool_tokens]
        assert await ask(panel("More engines needed")) == [0]
        assert await ask(panel("On time")) == []
        assert 0 < (await ask(documented("How much room is left?")))[0] < 2 * pool_tokens

        send(agents(11, tenant="crowd"), front.url)
        await until(partial(ever_fired, server))
        # The standby alone would have taken the active gate's work for a bypass, for long enough.
        unexplained = "avg_over_time(kvgate_unexplained_tokens[5s]) / kvgate_pool_tokens"
        await until(partial(ask, f"min_over_time(({unexplained})[12s:]) > 0.2"))
        assert await ever_fired(server) == {"KvgateNeedsCapacity"}
        assert await ask(panel("KV pool")) == [2 * pool_tokens]
        assert await ask(panel("KV room left")) == await ask(documented("How much room is left?")) == [0]
        more = await ask(panel("More engines needed"))
        assert more in ([2], [3]), "fourteen agents fill three and a half engines"
        assert await ask(panel("KV pool"), model="another") == []
        (tokens,) = await results(server, panel("Tokens, by tenant"), tenant="crowd")
        assert tokens["metric"] == {"tenant": "crowd"}

        for engine in engines:
            await engine.stop()
        await until(partial(ask, 'count(ALERTS{alertname="KvgateBackendDown", alertstate="firing"}) == 2'))
        assert await ask(panel("More engines needed")) == await ask(panel("KV pool")) == []
        assert await ask('ALERTS{alertname=~"KvgateNeedsCapacity|KvgateBypassed|KvgateScrapesStale"}') == []
