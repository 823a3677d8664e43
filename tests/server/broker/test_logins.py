"""Who is refused, over TLS, on both brokers. Mosquitto runs from deploy/mosquitto.conf."""

import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flcs_server.access.roster import Access
from flcs_server.broker.launch import open_broker
from flcs_shared.mqtt import topics
from flcs_shared.mqtt.broker import BrokerError, LoginError, connect, new_client
from support.brokers import BROKERS, free_port, wait_until
from support.clients import PATIENCE, Client


@pytest.fixture(scope="module", params=list(BROKERS))
def site(request, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    access, port = Access(data), free_port()

    def enrol(node):
        return access.enroll(node, data / node, b"", host="127.0.0.1", port=port)

    north, south = enrol("north"), enrol("south")
    with BROKERS[request.param](data) as broker, open_broker(data, str(north)) as own:
        yield SimpleNamespace(
            data=data, access=access, broker=broker, enrol=enrol, north=north, south=south, own=own.login
        )


@pytest.fixture
def server(site):
    with Client(site.own).subscribe(topics.ALL_UP) as client:
        yield client


def test_a_node_and_the_server_reach_each_other(site, server):
    with Client(site.north).subscribe(topics.down("north")) as node:
        node.publish(topics.up("north"), b"frame")
        assert server.next() == (topics.up("north"), b"frame")
        server.publish(topics.down("north"), b"ack")
        assert node.next() == (topics.down("north"), b"ack")


def test_a_wrong_or_missing_login_is_refused(site):
    for change in (
        {"password": site.south.password},
        {"password": ""},
        {"password": None},
        {"username": "stranger"},
        {"username": topics.SERVER_LOGIN},
        {"username": None, "password": None},
    ):
        with pytest.raises(LoginError, match="flcs-edge join"):
            Client(replace(site.north, **change))


def test_a_wrong_ca_or_host_is_refused_by_the_node(site, tmp_path):
    other = Access(tmp_path).enroll("north", tmp_path / "north", b"", host="127.0.0.1")
    for ca in (other.ca, None):
        with pytest.raises(BrokerError, match=r"not trusted.*enrol with this server"):
            Client(replace(site.north, ca=ca))
    with pytest.raises(BrokerError, match=r"not trusted.*--host"):
        Client(replace(site.north, host="localhost"))


def test_the_tls_port_takes_no_plain_connection(site):
    with pytest.raises(LoginError):
        Client(replace(site.north, tls=False))


@pytest.mark.parametrize("topic", [topics.up("south"), topics.down("south"), topics.down("north"), "other"])
def test_a_node_cannot_publish_as_another_or_as_the_server(site, server, topic):
    with Client(site.south).subscribe(topics.down("south")) as south:
        with Client(site.north) as north:
            north.publish(topic, b"forged")
        south.publish(topics.up("south"), b"real")
        server.publish(topics.down("south"), b"real")
        assert server.next()[1] == south.next()[1] == b"real"


@pytest.mark.parametrize("outer", [b"\xc0", b"\x40"], ids=["ping", "puback"])
def test_a_message_inside_another_packet_cannot_reach_another_nodes_topic(site, server, outer):
    body = b"\0\1" * (outer == b"\x40") + b"\x30\x15\x00\x0dflcs/south/upforged"
    north = new_client(site.north)
    connect(north, site.north, timeout=PATIENCE)
    with north.socket() as link, link.makefile("rb") as answers:
        link.settimeout(PATIENCE)
        assert answers.read(4) == b"\x20\x02\x00\x00"
        link.sendall(outer + bytes([len(body)]) + body + b"\xe0\x00")  # and then DISCONNECT
        with suppress(OSError):
            answers.read()
    with Client(site.south) as south:
        south.publish(topics.up("south"), b"real")
    assert server.next()[1] == b"real"


def test_a_will_cannot_carry_a_message_to_another_nodes_topic(site, server):
    def leave_a_will(paho):
        paho.will_set(topics.up("south"), b"forged")

    north = Client(site.north, prepare=leave_a_will)
    north.paho.socket().shutdown(2)
    assert north.dropped.wait(PATIENCE)
    with Client(site.south) as south:
        south.publish(topics.up("south"), b"real")
    assert server.next()[1] == b"real"


@pytest.mark.parametrize("topic", ["#", topics.ALL_UP, topics.ALL_DOWN, topics.down("south")])
def test_a_node_cannot_read_another(site, server, topic):
    with Client(site.north).subscribe(topics.down("north")) as north, Client(site.south) as south:
        north.subscribe(topic)
        south.publish(topics.up("south"), b"private")
        server.publish(topics.down("south"), b"private")
        server.publish(topics.down("north"), b"yours")
        wait_until(lambda: north.dropped.is_set() or not north.messages.empty())
        assert all(payload == b"yours" for _, payload in north.messages.queue)


def test_revoking_cuts_off_a_connected_node_and_nobody_else(site, server):
    def admitted(login):
        try:
            return Client(login)
        except LoginError:
            return None

    old = site.enrol("lost")
    site.broker.reload()
    node = wait_until(lambda: admitted(old))
    site.access.revoke("lost")
    site.broker.reload()
    assert node.dropped.wait(PATIENCE)
    assert not admitted(old)

    new = site.enrol("lost")
    site.broker.reload()
    with wait_until(lambda: admitted(new)) as node:
        node.publish(topics.up("lost"), b"found")
    assert server.next()[1] == b"found"
    assert not admitted(old)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("faketime"), reason="faketime is not installed")
@pytest.mark.parametrize("year", [1970, 2200])
def test_a_node_with_a_wrong_clock_still_verifies_the_broker(site, year):
    script = (
        "import pathlib, time; from flcs_shared.mqtt import broker as connection, enrolment;"
        "broker = enrolment.Enrolment.read(pathlib.Path('north')).broker;"
        "client = connection.new_client(broker);"
        "connection.connect(client, broker); print(time.gmtime().tm_year, client.socket().getpeercert())"
    )
    command = ["faketime", f"{year}-01-02 00:00:00", sys.executable, "-c", script]
    output = subprocess.check_output(command, cwd=site.data, text=True)
    assert output.startswith(str(year))
    assert "flcs broker" in output  # Python gives no certificate unless it was verified
