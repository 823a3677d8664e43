"""The files in deploy/. Mosquitto's config is tested in server/broker/test_logins.py."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flcs_edge.config import load_config
from support.brokers import mosquitto_program

DEPLOY = Path(__file__).parents[2] / "deploy"
UNITS = sorted((DEPLOY / "systemd").iterdir())


def installed_here(unit):
    return unit.read_text().replace("/opt/flcs/bin", str(Path(sys.executable).parent))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_has_nothing_to_say_about_the_units(tmp_path):
    for unit in UNITS:
        text = installed_here(unit).replace("/usr/sbin/mosquitto", mosquitto_program())
        (tmp_path / unit.name).write_text(text)
    verify = ["systemd-analyze", "verify", "--man=no", *tmp_path.iterdir()]
    result = subprocess.run(verify, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "flcs" not in result.stdout + result.stderr


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_an_upgrade_leaves_the_units_that_the_user_has_edited():
    (folder,) = re.findall(
        r"systemd/flcs-edge\* (\S+)/$", (DEPLOY / "install-pi.sh").read_text(), re.MULTILINE
    )
    searched = subprocess.check_output(["systemd-analyze", "unit-paths"], text=True).split()
    assert searched.index(folder) > searched.index("/etc/systemd/system")  # where `systemctl edit` writes


def test_the_units_use_commands_and_options_that_exist():
    lines = re.findall(r"^ExecStart=(\S*/flcs-.*)", "".join(map(installed_here, UNITS)), re.MULTILINE)
    assert len(lines) == 3
    for line in lines:
        assert subprocess.run([*line.split(), "--help"], stdout=subprocess.DEVNULL).returncode == 0, line


@pytest.mark.parametrize("name", ["flcs-edge.service", "flcs-edge-once.service"])
def test_a_node_can_reach_its_spool_and_its_modem_for_as_long_as_its_deadline(name):
    unit = dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / "systemd" / name).read_text(), re.MULTILINE))
    script = (DEPLOY / "install-pi.sh").read_text()
    assert unit["ProtectSystem"] == "full"  # "strict" makes /var/spool read-only
    assert unit["ProtectHome"] == "read-only" and "PrivateTmp" not in unit
    assert re.search(r"install -d -o flcs .*/var/spool/flcs", script)
    assert {"video", "dialout", "spi", "gpio"} <= set(unit["SupplementaryGroups"].split())
    assert f"for group in {unit['SupplementaryGroups']};" in script
    assert unit.get("Type") != "oneshot" or unit["TimeoutStartSec"] == "infinity"


def test_the_example_settings_load_with_every_line_switched_on(tmp_path):
    text = re.sub(r"^# (\w+ = )", r"\1", (DEPLOY / "node.toml").read_text(), flags=re.MULTILINE)
    (tmp_path / "node.toml").write_text(text)
    config = load_config(tmp_path / "node.toml", state=tmp_path)
    assert (config.camera, config.daily_budget) == ("0", 1_000_000)


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_the_install_script_passes_shellcheck():
    assert subprocess.run(["shellcheck", DEPLOY / "install-pi.sh"]).returncode == 0
