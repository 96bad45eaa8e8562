import shutil

import pytest
from playwright.async_api import async_playwright, expect

pytestmark = pytest.mark.system

MARKUP = "<img src=x onerror=alert(1)>" + "w" * 80
LOOKS = [("light", 1280), ("dark", 1280), ("light", 360)]

expect.set_options(timeout=60_000)


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield await browser.new_page()
        await browser.close()


async def test_an_overload_is_obvious(gate, overload, page, tmp_path):
    problems, fetched = [], set()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("request", lambda request: fetched.add(request.url))
    await page.goto(gate.admin_url)
    await expect(page.locator("#condition")).to_have_text("Healthy")

    overload(MARKUP)
    await expect(page.locator("#condition")).to_have_text("Overloaded")
    await expect(page.locator("#models .badge")).to_contain_text("×")  # noqa: RUF001
    await expect(page.locator("#waiters")).to_contain_text(MARKUP)
    await expect(page.locator("#refusals")).to_contain_text(MARKUP)
    await expect(page.locator("#refusals")).to_contain_text("deadline_unreachable")
    await expect(page.locator(".gpus")).to_contain_text("4.2 GiB free of 80.0 GiB")
    await expect(page.locator("#timelines svg:has(polyline, rect)")).to_have_count(4)
    await page.wait_for_function("() => document.querySelector('.bar .held').offsetWidth > 0")
    assert await page.locator("main img").count() == 0

    backgrounds = set()
    for scheme, width in LOOKS:
        await page.emulate_media(color_scheme=scheme)
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        await page.screenshot(path=tmp_path / f"{scheme}-{width}.png", full_page=True)
    assert len(backgrounds) == 2
    assert problems == []
    assert all(url.startswith(f"{gate.admin_url}/") for url in fetched)


async def test_a_gate_that_has_gone_does_not_look_healthy(gate, page):
    await page.goto(gate.admin_url)
    await expect(page.locator("#condition")).to_have_text("Healthy")
    await gate.stop()
    await expect(page.locator("#condition")).to_have_text("Unreachable")
    await gate.start()
    await expect(page.locator("#condition")).to_have_text("Healthy")
