"""What a person does in a browser, and checks that hold for every page."""

from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from support.brokers import wait_until

AXE = Path(__file__).parents[2] / "node_modules" / "axe-core" / "axe.min.js"
PHONE = {"viewport": {"width": 390, "height": 720}, "has_touch": True, "is_mobile": True}
NARROW = PHONE | {"viewport": {"width": 320, "height": 720}}
LAPTOP = {"viewport": {"width": 1280, "height": 660}}
PATIENCE_MS = 60_000

expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def visit(browser, home, path, *, charts=False, **device):
    """Fails on a script's error, a breach of the security policy, or a request to anywhere else.

    The chart library takes most of a page's time, so without `charts` it is left loading.
    """
    faults = []
    with browser.new_context(base_url=home, **device) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        if not charts:
            page.route("**/plotly.min.js", lambda _: None)
        own = (home, f"blob:{home}", "data:")
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.goto(path, wait_until="domcontentloaded")
        yield page
    assert faults == []


def api(page, path):
    return httpx.get(httpx.URL(page.url).join(f"/api/{path}"), timeout=60).json()


def click(page, *buttons):
    for name in buttons:
        page.get_by_role("button", name=name, exact=True).click()


def refresh(page):
    """As when one comes back to the tab."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def shows(page, frame, stage="#stage"):
    expect(page.locator(f"{stage} img")).to_have_attribute("data-frame", str(frame.id))


def says(page, words):
    expect(page.get_by_role("alert")).to_contain_text(words)


def touch(page, press, *points):
    """At fractions of the picture."""
    layer = page.locator("#corners.drawing")
    for x, y in points:
        box = layer.bounding_box()
        press(layer, position={"x": x * box["width"], "y": y * box["height"]})


def plotted(page, chart, trace, count):
    """The values of a chart's trace, once it has `count` of them."""
    values = f"document.querySelector('#{chart}-chart .plot').data?.[{trace}]?.y"
    wait_until(lambda: len(page.evaluate(values) or []) == count, 90)
    return page.evaluate(values)


def download(page, title):
    with page.expect_download() as started:
        page.get_by_role("link", name=title, exact=True).click()
    return started.value.path()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def serious_findings(page):
    if not AXE.exists():
        pytest.skip("axe-core is not installed. `make lint` installs it.")
    page.evaluate(f"window.axe || (() => {{ {AXE.read_text()}\n}})()")
    found = page.evaluate("axe.run({resultTypes: ['violations']}).then(results => results.violations)")
    serious = [rule for rule in found if rule["impact"] in ("serious", "critical")]
    return [(rule["id"], node["html"]) for rule in serious for node in rule["nodes"]]
