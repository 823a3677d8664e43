import json
import shutil
import time
from types import SimpleNamespace

import pytest
from PIL import Image

from flcs_edge import doctor
from flcs_edge.config import load_config
from support.brokers import Amqtt, free_port
from support.services import Server, run


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server") / "data") as running:
        yield running


@pytest.fixture
def examine(cameras, tmp_path):
    def examine(timeout=60, **options):
        config = load_config(**{"state": tmp_path / "state", "size": "64x64"} | options)
        found = doctor.examine(config, timeout=timeout)
        return {finding.part: f"{finding.verdict}: {finding.detail}" for finding in found}

    cameras.plug(usb=True)
    return examine


@pytest.mark.slow
def test_a_healthy_node_passes_and_nothing_is_stored(server, cameras, tmp_path):
    cameras.plug(ribbon=["imx219"])
    options = ["--broker", server.url, "--node", "a", "--state", tmp_path / "state", "--timeout", 60]
    result = run("edge", "doctor", *options, "--picture", tmp_path / "view.png", "--json")
    assert result.returncode == 0
    verdicts = {finding["part"]: finding["verdict"] for finding in json.loads(result.stdout)}
    assert verdicts.pop("disk") in ("ok", "warning")
    assert verdicts == dict.fromkeys(("camera", "sampler", "broker", "server", "clock"), "ok")
    assert Image.open(tmp_path / "view.png").width == 640
    assert not (tmp_path / "state").exists()
    assert server.status("a") is None


@pytest.mark.slow
def test_every_fault_is_named_in_one_run(cameras, tmp_path):
    (tmp_path / "file").write_text("")
    options = ["--state", tmp_path / "file" / "state", "--sampler", tmp_path / "file"]
    result = run("edge", "doctor", *options, "--broker", f"mqtt://127.0.0.1:{free_port()}")
    assert result.returncode == 1
    lines = {line.split()[0]: line for line in result.stdout.splitlines()}
    remedies = {"camera": "cable", "disk": "owner", "sampler": "again", "broker": "flcs-server listen"}
    for part, remedy in remedies.items():
        assert lines[part].split()[1] == "failed"
        assert remedy in lines[part]
    assert lines["server"].split()[1] == "untested"


@pytest.mark.slow
def test_a_broker_without_a_server_is_told_from_no_broker(examine, tmp_path):
    with Amqtt(tmp_path) as broker:
        found = examine(timeout=2, broker=broker.url)
    assert found["broker"].startswith("ok")
    assert found["server"].startswith("failed: The broker is up, but no server answers")


def test_a_bad_ca_file_is_the_brokers_fault_and_a_bad_picture_path_stops_nothing(cameras, tmp_path):
    cameras.plug(usb=True)
    (tmp_path / "ca.pem").write_text("not a certificate")
    (tmp_path / "node.toml").write_text('ca_file = "ca.pem"\nstate = "state"\nsize = "64x64"\n')
    config = load_config(tmp_path / "node.toml", broker=f"mqtts://127.0.0.1:{free_port()}")
    found = {finding.part: finding for finding in doctor.examine(config, picture=tmp_path / "no" / "a.png")}
    assert (found["broker"].verdict, found["server"].verdict) == ("failed", "untested")
    assert "ca_file" in found["broker"].detail
    assert "--picture" in found["camera"].detail


@pytest.mark.parametrize(
    ("now", "words"), [(lambda: 86_400, "never set"), (lambda: time.time() + 3600, "60 min")]
)
def test_a_wrong_clock_fails(examine, server, monkeypatch, now, words):
    monkeypatch.setattr(doctor, "time", SimpleNamespace(**vars(time) | {"time": now}))
    found = examine(broker=server.url)["clock"]
    assert found.startswith("failed")
    assert words in found


@pytest.mark.parametrize(("free", "verdict"), [(1_000_000, "failed"), (100_000_000, "warning")])
def test_a_covered_lens_and_a_filling_card_are_pointed_out(
    examine, server, cameras, monkeypatch, free, verdict
):
    cameras.plug(usb=True, light=0.02)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    found = examine(broker=server.url)
    assert found["camera"].startswith("warning")
    assert found["disk"].startswith(verdict)


def test_a_flat_grey_frame_fails(tmp_path):
    Image.new("RGB", (64, 64), (128, 130, 128)).save(tmp_path / "grey.png")
    camera = next(doctor.examine(load_config(source=tmp_path / "grey.png", state=tmp_path / "state")))
    assert camera.verdict == "failed" and "flat colour" in camera.detail
