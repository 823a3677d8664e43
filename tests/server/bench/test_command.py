import json

import pytest
from typer.testing import CliRunner

import flcs_edge.cli
import flcs_server.cli
from flcs_server.demo import tray
from flcs_shared.errors import InputError
from flcs_shared.images.files import read_image
from flcs_shared.terminal.console import for_terminal


def benchmark(*args):
    return CliRunner().invoke(flcs_server.cli.app, ["benchmark", *map(str, args)], catch_exceptions=False)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tray")
    tray.write_frames(folder, 5, (96, 64))
    return folder


@pytest.mark.slow
def test_report_counts_the_bytes_that_encode_writes(source, tmp_path):
    result = benchmark(source, "--out", tmp_path / "r", "--codecs", "flcs,jpeg,x265", "--json")
    report = json.loads(result.stdout)
    assert report == json.loads((tmp_path / "r" / "results.json").read_text())
    assert all(len(curve) >= 4 for curve in report["curves"].values())
    assert report["comparison"]["ratios"]["jpeg"]["ratio"] > 1
    for first, second in zip(report["curves"]["flcs-first"], report["curves"]["flcs"], strict=True):
        assert first["bytes"] == second["bytes"] and first["psnr"] < second["psnr"]
    for comparison in ("comparison", "first_pass_comparison"):
        assert report[comparison]["ratios"].keys() == {"jpeg", "x265"}
    assert "bytes over flcs-first's" in (tmp_path / "r" / "table.txt").read_text()
    assert "x265" in (tmp_path / "r" / "table.txt").read_text()
    assert all(read_image(tmp_path / "r" / name).std() > 5 for name in ("curves.png", "crops.png"))

    point = report["curves"]["flcs"][1]
    encode = ["encode", str(source), "--out", str(tmp_path / "p"), "--quality", str(point["setting"])]
    CliRunner().invoke(flcs_edge.cli.app, encode)
    assert sum(path.stat().st_size for path in (tmp_path / "p").iterdir()) == round(5 * point["bytes"])


@pytest.mark.slow
def test_peers_are_reused_only_for_the_same_frames(source, tmp_path):
    first = json.loads(benchmark(source, "--out", tmp_path / "a", "--codecs", "jpeg", "--json").stdout)
    again = ["--codecs", "flcs,jpeg", "--qualities", "30,70", "--peers", tmp_path / "a" / "results.json"]
    brief = "--quick", "--no-pictures", "--json"
    second = json.loads(benchmark(source, "--out", tmp_path / "b", *again, *brief).stdout)
    assert list(second["curves"]) == ["flcs", "jpeg"]
    assert second["curves"]["jpeg"] == first["curves"]["jpeg"]
    assert [point["setting"] for point in second["curves"]["flcs"]] == [30, 70]
    with pytest.raises(InputError, match="other frames"):
        benchmark(source, "--out", tmp_path / "c", *again, "--frames", 4)


@pytest.mark.parametrize("option", [("--codecs", "gif"), ("--qualities", "0,50"), ("--size", "32x32")])
def test_bad_options(source, tmp_path, option):
    with pytest.raises(InputError, match=option[0].strip("-")) as raised:
        benchmark(source, "--out", tmp_path / "r", *option)
    assert option[0] in for_terminal(raised.value)
