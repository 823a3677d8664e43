"""The dashboard's main flows in Firefox."""

import csv
import io
import shutil

import numpy as np
import pytest

from flcs_server.alerts import record
from flcs_server.crop import regions
from flcs_server.store import Store
from flcs_server.worker.observer import catch_up
from support.firefox import firefox
from support.wire import NOON

FIREFOX = shutil.which("firefox-esr")
LEFT_ARROW, ENTER = "\ue012", "\ue007"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FIREFOX, reason="Debian's firefox-esr is not installed"),
]


def test_dismiss_scrub_draw_chart_download_undo_and_compare(served, data, tmp_path):
    corners = [(0.2, 0.2), (0.7, 0.2), (0.7, 0.7)]
    with Store(data) as store, firefox(FIREFOX, tmp_path) as tab:
        frames = list(store.frames.between("east"))
        record.begin(store, "east", record.Kind.MOVED, NOON, "The view has shifted.")
        tab.open(served.url)
        tab.click("[data-dismiss]")
        tab.expect("#toast", "Dismissed")
        assert record.open_now(store) == []

        tab.open(f"{served.url}nodes/east")
        tab.expect("#position", "60 of 60")
        tab.type(LEFT_ARROW)
        tab.expect("#stage img", str(frames[-2].id), "dataset.frame")

        tab.click("#tabs [value=regions]")
        tab.click("#tools [value=polygon]")
        for x, y in corners:
            tab.click("#corners.drawing", x, y)
        tab.click("[name=label]")
        tab.type(f"bed{ENTER}")
        tab.expect("#toast", "Saved")
        assert np.allclose(regions.named(store, "east", "bed").shape.polygon, corners, atol=0.01)
        catch_up(store, "east")
        table = tab.evaluate("fetch(document.querySelector('[data-export]').href).then(got => got.text())")
        rows = [row for row in csv.DictReader(io.StringIO(table)) if row["region"] == "bed"]
        charted = tab.read(
            "#gcc-chart .plot", "data?.find(dots => dots.meta == 'bed' && dots.y.length == 60)?.y"
        )
        assert [float(row["gcc"]) for row in rows] == pytest.approx(charted, abs=1e-4)
        tab.click("#toast-undo")
        tab.expect("#toast", "Undone")
        assert regions.of_node(store, "east") == []

        tab.click("#tabs [value=compare]")
        tab.click("#zoom [value='2']")
        tab.expect("html", "zoom=2", "baseURI")
        tab.open(tab.evaluate("location.href"))
        tab.expect("#change", "in 2 days")
        assert tab.read("#first .stage", "offsetWidth") > 1.9 * tab.read("#first .screen", "clientWidth")
