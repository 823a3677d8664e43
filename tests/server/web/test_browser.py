"""The dashboard of a real `listen`, in headless Chromium."""

import csv
import functools
import http.server
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import Locator, expect, sync_playwright

from flcs_server.alerts import record
from flcs_server.reconstruct.images import image_path
from flcs_server.store import Store
from flcs_server.times import iso
from flcs_server.web.password import Password
from support.brokers import wait_until
from support.services import Server, run
from support.wire import NOON

CHROMIUM = shutil.which("chromium")
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
HOSTILE = '=<img src=x onerror=alert(1)><a href="//x">&amp;%{y}'

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Debian's chromium is not installed")]
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def server(data):
    with Server(data, "--web-port", 0) as running:
        yield running


@contextmanager
def visit(browser, server, path, **device):
    """Fails on a script's error, a breach of the security policy, or a request to anywhere else."""
    faults, home = [], server.dashboard
    with browser.new_context(base_url=home, **device) as context:
        context.set_default_timeout(90_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda r: r.url.removeprefix("blob:").startswith(home) or faults.append(r.url))
        page.goto(path)
        yield page
    assert faults == []


def plotted(page, chart, trace, count):
    """The values of a chart's trace, once it has `count` of them."""
    values = f"document.querySelector('#{chart}-chart .plot').data?.[{trace}]?.y"
    wait_until(lambda: len(page.evaluate(values) or []) == count, 90)
    return page.evaluate(values)


def touch(page, press, *points):
    """At fractions of the picture."""
    box = page.locator("#outlines").bounding_box()
    for x, y in points:
        press(page.locator("#outlines"), position={"x": x * box["width"], "y": y * box["height"]})


def scrub_draw_and_download(page, node):
    page.get_by_role("link").filter(has=page.get_by_role("heading", name=node)).click()
    frames = page.request.get(f"/api/nodes/{node}/timeline?daylight=true").json()["frames"]
    picture, slider = page.locator("#stage img"), page.get_by_role("slider")
    expect(picture).to_have_attribute("data-frame", str(frames[-1]["id"]))
    slider.fill("10")
    slider.press("ArrowRight")
    expect(picture).to_have_attribute("data-frame", str(frames[11]["id"]))
    whole = page.request.get(f"/api/frames/{frames[11]['id']}").json()["traits"][0]
    expect(page.locator("#readings")).to_contain_text(f"{whole['gcc']:.3f}")

    page.get_by_role("button", name="Regions").click()
    page.get_by_role("button", name="Polygon").click()
    corners = [(0.1, 0.1), (0.6, 0.1), (0.6, 0.7), (0.1, 0.7)]
    touch(page, Locator.click, *corners)
    page.get_by_label("Name").fill(HOSTILE)
    page.locator("#save").click()
    page.locator("#chips").get_by_text(HOSTILE).click()
    (region,) = page.request.get(f"/api/nodes/{node}/regions").json()
    assert np.allclose(region["polygon"], corners, atol=0.01)
    charted = plotted(page, "gcc", 2, len(frames))
    page.evaluate(
        "Plotly.Fx.hover(document.querySelector('#gcc-chart .plot'), [{curveNumber: 2, pointNumber: 5}])"
    )
    expect(page.locator(".hovertext")).to_contain_text(HOSTILE)
    assert page.locator("img[src=x], .plot a").count() == 0

    with page.expect_download() as started:
        page.get_by_role("link", name="Traits", exact=True).click()
    with started.value.path().open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if HOSTILE in row["region"] and row["light"] == "day"]
    assert [float(row["gcc"]) for row in rows] == pytest.approx(charted, abs=1e-4)
    assert not rows[0]["region"].startswith("=")


def test_scrub_draw_a_region_and_download_its_traits(browser, server, tmp_path):
    mask = tmp_path / "mask.tif"
    with visit(browser, server, "/") as page:
        page.get_by_label("Find a node").fill("EA")
        expect(page.locator(".node:visible")).to_have_count(1)
        scrub_draw_and_download(page, "east")

        page.get_by_role("button", name="Edit").click()
        page.locator("[data-corner='0']").drag_to(page.locator("#outlines"), target_position={"x": 9, "y": 9})
        page.get_by_label("Name").fill("bed")
        page.locator("#save").click()
        expect(page.locator("#chips button")).to_have_text(["Whole frame", "bed"])
        assert max(page.request.get("/api/nodes/east/regions").json()[0]["polygon"][0]) < 0.03

        page.get_by_role("button", name="Mask").click()
        page.get_by_label("Name").fill("half")
        Image.linear_gradient("L").point(lambda level: 255 * (level > 127)).resize((192, 144), 0).save(mask)
        page.get_by_label("Mask file").set_input_files(mask)
        page.locator("#save").click()
        expect(page.get_by_role("alert")).to_contain_text("is 192x144, and the frames are 96x72")
        page.get_by_label("Its size").fill("192x144")
        page.locator("#save").click()
        expect(page.locator("#outlines image")).to_have_count(1)

        page.get_by_role("button", name="24 hours").click()
        plotted(page, "cover", 0, 25)
        page.get_by_role("button", name="Play").click()
        expect(page.locator("#position")).to_have_text("25 of 25")
        page.get_by_label("First day").fill("2030-01-01")
        expect(page.get_by_role("alert")).to_contain_text("first day comes after its last")


def test_on_a_phone_compare_dates_lay_a_grid_and_set_the_scale(browser, server):
    def fits():
        return page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]

    with Store(server.data) as store:
        frames = list(store.frames.between("west"))
        image_path(store.data, frames[3]).unlink()
        record.begin(store, "west", record.Kind.MOVED, NOON, "The view has shifted.")
        store.nodes.report("west", "behind", "The scene has left the model behind.")
        row = store.nodes.id("west"), frames[-1].time, frames[-1].id, "<i>basil"
        store.db.execute("INSERT INTO labels VALUES (?, 0, ?, ?, ?, 0.93)", row)
        store.db.execute("INSERT INTO audits (node, frame, run, psnr) VALUES (?, ?, 1, 31.5)", row[::2])
    with visit(browser, server, "/", **PHONE) as page:
        assert fits()
        page.get_by_role("button", name="Dismiss").tap()
        expect(page.get_by_text("The view has shifted.")).to_have_count(0)
        page.goto("/nodes/west")
        expect(page.get_by_text("left the model behind")).to_be_visible()
        expect(page.locator("#readings")).to_contain_text("<i>basil, 93% sure")
        assert plotted(page, "psnr", 0, 1) == [31.5]

        page.get_by_role("button", name="Compare").tap()
        expect(page.locator("#change")).to_contain_text("in 2 days")
        page.get_by_label("First date").fill(iso(frames[3].time)[:16])
        expect(page.locator("#first img")).to_have_attribute("data-frame", str(frames[3].id))
        expect(page.locator("#second img")).to_have_attribute("data-frame", str(frames[-1].id))

        page.get_by_role("button", name="Regions").tap()
        page.get_by_role("button", name="Grid").tap()
        page.get_by_label("Rows").fill("1")
        expect(page.locator(".draft polygon")).to_have_count(4)
        page.get_by_label("Name").fill("Pot")
        page.locator("#save").tap()
        expect(page.locator("#region-list li")).to_have_count(4)
        page.get_by_role("button", name="Scale").tap()
        touch(page, Locator.tap, (0.25, 0.5), (0.75, 0.5))
        page.get_by_label("Its length in cm").fill("10")
        page.locator("#save").tap()
        cover, area = plotted(page, "cover", 0, 60), plotted(page, "area", 0, 60)
        assert area[0] == pytest.approx(cover[0] * 20 * 15, rel=0.03)
        assert fits()


def test_a_page_of_another_site_cannot_drive_a_signed_in_browser(browser, server, tmp_path):
    (tmp_path / "index.html").write_text(f'<iframe src="{server.dashboard}/"></iframe>')
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    Password(server.data).set("green tomatoes")
    try:
        with (
            browser.new_context() as context,
            http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as other,
        ):
            threading.Thread(target=other.serve_forever, daemon=True).start()
            page = context.new_page()
            page.goto(f"{server.dashboard}/alerts")
            page.get_by_label("Password").fill("green tomatoes")
            page.get_by_role("button", name="Sign in").click()
            expect(page.get_by_role("heading", name="Alerts")).to_be_visible()

            page.goto(f"http://127.0.0.1:{other.server_port}/")  # Another port gets the same cookies.
            assert page.frames[1].locator("nav").count() == 0
            with page.expect_navigation() as sent:
                page.evaluate(
                    "action => document.body.appendChild(Object.assign(document.createElement('form'), "
                    "{method: 'post', action})).submit()",
                    f"{server.dashboard}/logout",
                )
            assert sent.value.status == 403
            page.goto(server.dashboard)
            page.get_by_role("button", name="Sign out").click()
            expect(page.get_by_label("Password")).to_be_visible()
            other.shutdown()
    finally:
        Password(server.data).remove()


@pytest.mark.skipif("FLCS_TEST_DATA" not in os.environ, reason="FLCS_TEST_DATA is not set")
def test_the_real_time_lapses_as_three_nodes(browser, tmp_path):
    clips = sorted(Path(os.environ["FLCS_TEST_DATA"]).glob("timelapse/*/test"))
    with Server(tmp_path / "data", "--web-port", 0) as real:
        for clip in clips:
            node = clip.parent.name
            options = "--node", node, "--state", tmp_path / node, "--size", "160x120", "--interval", 0
            assert run("edge", "capture", "--source", clip, "--broker", real.url, *options).returncode == 0
            real.wait_until_settled(node, 1)
        with visit(browser, real, "/") as page:
            expect(page.locator(".node img")).to_have_count(len(clips))
            scrub_draw_and_download(page, clips[-1].parent.name)
