"""The embedded broker and a real Mosquitto, each on a free loopback port.

Given a data folder in which a node is enrolled, each also serves TLS on that enrolment's port, and Mosquitto
runs from deploy/mosquitto.conf.
"""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from flcs_server.access.roster import Access
from flcs_server.broker.launch import EmbeddedBroker
from flcs_shared.mqtt.broker import Broker

DEPLOYED_CONFIG = Path(__file__).parents[2] / "deploy" / "mosquitto.conf"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_running(pid):
    """False also for an orphan that has ended and that nobody has waited for."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def mosquitto_program():
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if program is None:
        pytest.skip("mosquitto is not installed")
    return program


def deployed_config(data, host):
    """deploy/mosquitto.conf with the enrolment's port, bound to one address."""
    text = DEPLOYED_CONFIG.read_text()
    assert "\nlistener 8883\n" in text
    text = text.replace("\nlistener 8883\n", f"\nlistener {Access(data).roster().port} {host}\n")
    return f"user {getpass.getuser()}\n{text}"


class _TestBroker:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()

    @property
    def address(self):
        return Broker("127.0.0.1", self.port)

    @property
    def url(self):
        return str(self.address)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.kill()


class Amqtt(_TestBroker):
    def __init__(self, folder):
        super().__init__(folder)
        self._embedded = EmbeddedBroker(folder, port=self.port, bind="127.0.0.1")

    def start(self):
        pytest.importorskip("amqtt")
        self._embedded.start()

    def kill(self):
        self._embedded.stop()

    def reload(self):
        """It follows the enrolments by itself."""


class Mosquitto(_TestBroker):
    """`settings` are further lines for its config, such as "message_size_limit 1000"."""

    def __init__(self, folder, settings=""):
        super().__init__(folder)
        self._settings = settings
        self._process = None

    def start(self):
        program, access = mosquitto_program(), Access(self.folder)
        access.folder.mkdir(parents=True, exist_ok=True)
        if access.roster().hosts:
            self.port, text = access.roster().port, deployed_config(self.folder, "127.0.0.1")
        else:
            text = f"listener {self.port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
        config, log = self.folder / "mosquitto.conf", self.folder / "mosquitto.log"
        config.write_text(f"{text}{self._settings}\n")
        with log.open("ab") as output:
            command = [program, "-c", config]
            self._process = subprocess.Popen(command, cwd=access.folder, stdout=output, stderr=output)
        wait_until(lambda: self._process.poll() is not None or accepts(self.port))
        assert self._process.poll() is None, log.read_text()

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def reload(self):
        self._process.send_signal(signal.SIGHUP)


BROKERS = {"amqtt": Amqtt, "mosquitto": Mosquitto}


@pytest.fixture(params=list(BROKERS))
def broker(request, tmp_path_factory):
    """A running broker of each kind that asks for no login."""
    with BROKERS[request.param](tmp_path_factory.mktemp("broker")) as running:
        yield running
