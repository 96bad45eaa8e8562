import re
import shutil

import aiohttp
import pytest
from playwright.async_api import async_playwright, expect

from tests.deployment.crowd import CARD, agents
from tests.support.gate import running_gate

pytestmark = pytest.mark.system

MARKUP = "<img src=x onerror=alert(1)>" + "w" * 80
LOOKS = [("light", 1280), ("dark", 800), ("light", 320)]
CUT_OFF = """() => [...document.querySelectorAll("td, dd, .card, #verdict")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.textContent)"""

expect.set_options(timeout=60_000)


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors = await browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.message))
        yield page
        await browser.close()
    assert errors == []


def figure(page, name):
    return page.locator("#figures div", has=page.get_by_text(name, exact=True)).locator("dd")


async def check_every_look(page, folder):
    backgrounds = set()
    for scheme, width in LOOKS:
        await page.emulate_media(color_scheme=scheme)
        await page.set_viewport_size({"width": width, "height": 800})
        await page.screenshot(path=folder / f"{scheme}-{width}.png", full_page=True)
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
        assert await page.evaluate(CUT_OFF) == []
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


async def test_an_overload_is_obvious(gate, overload, page, tmp_path):
    problems, fetched = [], set()
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: fetched.add(request.url))
    await page.goto(gate.admin_url)
    await expect(page.locator("#condition")).to_have_text("Healthy")

    overload(MARKUP)
    await expect(page.locator("#condition")).to_have_text("Overloaded")
    await expect(figure(page, "On time")).to_contain_text("%")
    await expect(page.locator("#waiters")).to_contain_text(MARKUP)
    await expect(page.locator("#refusals")).to_contain_text(MARKUP)
    await expect(page.locator("#refusals")).to_contain_text("deadline_unreachable")
    await expect(page.locator(".gpus")).to_contain_text("4.2 GiB free of 80.0 GiB")
    await expect(page.locator("#timelines svg:has(polyline, rect)")).to_have_count(4)
    await page.wait_for_function("() => document.querySelector('.bar .held').offsetWidth > 0")
    assert await page.locator("main img").count() == 0

    await check_every_look(page, tmp_path)
    assert problems == []
    assert all(url.startswith(f"{gate.admin_url}/") for url in fetched)


async def test_a_gate_that_has_gone_does_not_look_healthy(gate, page):
    await page.goto(gate.admin_url)
    await expect(page.locator("#condition")).to_have_text("Healthy")
    await gate.stop()
    await expect(page.locator("#condition")).to_have_text("Unreachable")
    await expect(page.locator("#explanation")).to_contain_text(re.compile(r"These figures are [\d.]+ s old"))
    await gate.start()
    await expect(page.locator("#condition")).to_have_text("Healthy")


@pytest.mark.timeout(300)
async def test_agents_that_outgrow_the_pool_and_then_an_outage(start_engine, send, page, tmp_path):
    engine = await start_engine(CARD, speed=1)
    async with running_gate(engine, sessions={"max_wait_s": 300}) as gate:
        await page.goto(gate.admin_url)
        send(agents(2, tenant="research-agents"), gate.url)
        await expect(page.locator("#backends")).to_contain_text("2 resident sessions")
        send(agents(12, tenant="research-batch"), gate.url)
        await expect(page.locator("#condition")).to_have_text("Overloaded")
        await expect(page.locator("#advice")).to_have_text(re.compile(r"simulated needs \d+ more engines"))
        await expect(page.locator("#explanation")).to_contain_text(re.compile(r"\d+ sessions wait for room"))
        await expect(figure(page, "KV cache")).to_have_text("Full")
        await expect(page.locator("#waiters caption")).to_have_text(re.compile(r"the 8 oldest of \d+"))
        await expect(page.locator("#waiters th")).to_contain_text(["Request", "Session"])
        await expect(page.locator("#timelines polygon.kept")).to_have_count(1)
        assert "on time" not in (await page.inner_text("body")).lower()
        await check_every_look(page, tmp_path / "agents")

        await engine.stop()
        await expect(page.locator("#condition")).to_have_text("No backend")
        await expect(page.locator("#models .badge.bad")).to_have_text("no engine up")
        await expect(page.locator("main .badge.good")).to_have_count(0)
        await check_every_look(page, tmp_path / "outage")

        await engine.start()
        await expect(page.locator("#advice")).to_contain_text("more engine")


async def test_a_tenant_at_its_limit_shows_and_is_no_overload(engine, page, tmp_path):
    tenants = {"research-batch": {"key_env": "KEYS", "requests_per_minute": 2}}
    async with running_gate(engine, tenants=tenants, environ={"KEYS": "secret"}) as gate:
        async with aiohttp.ClientSession(gate.url, headers={"Authorization": "Bearer secret"}) as client:
            for model in ["simulated"] * 15 + ["misspelt"]:
                body = {"model": model, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
                async with client.post("/v1/chat/completions", json=body) as reply:
                    await reply.read()
        await page.goto(gate.admin_url)
        await expect(page.locator("#explanation")).to_contain_text("13 requests were refused at a tenant's")
        await expect(figure(page, "Refused, last minute")).to_have_text("13")
        await expect(page.locator("#condition")).to_have_text("Healthy")
        await expect(page.locator("#timelines rect.slow").first).to_be_attached()
        await expect(page.locator("#refusals tr", has_text="model_not_found")).to_contain_text("misspelt")
        await expect(page.locator("#refusals [data-title=Prompt]")).to_have_text(["not counted"] * 8)
        await check_every_look(page, tmp_path)

        await page.evaluate('getSelection().selectAllChildren(document.querySelector("#refusals td + td"))')
        await expect(page.locator("#refusals")).to_have_class("paused")
        await expect(page.locator("#about")).not_to_have_text(await page.inner_text("#about"))
        assert (await page.evaluate("String(getSelection())")).strip() == "misspelt"


async def test_long_times_are_told_apart_and_axes_have_round_steps(engine, page):
    async with running_gate(engine) as gate:
        await page.goto(gate.admin_url)
        draw = """async (seconds) => {
            const { duration } = await import("./dom.js");
            const { showTimelines } = await import("./timelines.js");
            showTimelines({ history: [{ at: 0, queued: 1, oldest_wait_s: seconds }] });
            const axis = document.querySelectorAll(".scale")[2].children;
            return [duration(seconds), ...[...axis].map((each) => each.textContent)];
        }"""
        assert await page.evaluate(draw, 59.6) == ["1 min", "1 min", "30 s", "0"]
        assert await page.evaluate(draw, 104) == ["1 min 44 s", "2 min", "1 min", "0"]
        assert await page.evaluate(draw, 132) == ["2 min 12 s", "4 min", "2 min", "0"]
        assert await page.evaluate(draw, 3725) == ["1 h 2 min", "2 h", "1 h", "0"]
