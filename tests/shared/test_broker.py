import getpass
import shutil
import socket
import ssl
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flcs_shared.errors import InputError
from flcs_shared.mqtt.broker import Broker, BrokerError, connect, new_client
from support.brokers import Mosquitto, free_port
from support.clients import Client


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("mqtt://barn", Broker("barn", 1883)),
        (" MQTTS://Barn.example/ ", Broker("barn.example", 8883, tls=True)),
        ("mqtt://192.0.2.7:99", Broker("192.0.2.7", 99)),
        ("mqtts://[::1]:99", Broker("::1", 99, tls=True)),
    ],
)
def test_addresses_parse_and_print(url, expected):
    assert Broker.parse(url) == Broker.parse(str(expected)) == expected


@pytest.mark.parametrize(
    "url",
    ["", "barn:1883", "http://barn", "mqtt://", "mqtt://a:0", "mqtt://a:99999", "mqtt://a/b", "mqtt://a..b"],
)
def test_a_bad_address_is_shown_the_form(url):
    with pytest.raises(InputError, match="mqtt://HOST:PORT"):
        Broker.parse(url)


@pytest.mark.slow
@settings(derandomize=True, deadline=None)
@given(st.text() | st.text("ab1.:[]%/?#-é"))
def test_any_address_is_refused_or_survives_printing(rest):
    try:
        broker = Broker.parse(f"mqtt://{rest}")
    except InputError:
        return
    assert Broker.parse(str(broker)) == broker


def test_a_password_is_never_shown_or_sent_in_the_clear():
    with pytest.raises(InputError) as caught:
        Broker.parse("mqtt://me:hunter2@barn")
    broker = Broker("barn", tls=True, username="me", password="hunter2")
    assert "hunter2" not in f"{caught.value} {broker} {broker!r}"
    with pytest.raises(InputError, match="unencrypted"):
        replace(broker, tls=False)
    assert replace(broker, tls=False, host="127.0.0.1").private


def test_a_closed_port_names_the_remedy():
    address = Broker(port=free_port())
    with pytest.raises(BrokerError, match=f"{address}.*flcs-server listen"):
        connect(new_client(address), address)


def test_clients_do_not_evict_each_other_and_send_without_delay(broker):
    with Client(broker.address).subscribe("t") as first, Client(broker.address) as second:
        second.publish("t", b"both here")
        assert first.next() == ("t", b"both here")
        assert first.paho.socket().getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    with pytest.raises(BrokerError, match="TLS port"):
        Client(replace(broker.address, tls=True))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_a_pinned_ca_from_mosquittos_recipe_is_trusted_under_python_313s_rules(tmp_path, monkeypatch):
    def strict(**options):
        context = default(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    default, key = ssl.create_default_context, "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    monkeypatch.setattr(ssl, "create_default_context", strict)
    for step in (  # those of mosquitto-tls(7)
        f"req -new -x509 -extensions v3_ca {key} -keyout ca.key -out ca.crt -subj /CN=farm",
        f"req -new -x509 -extensions v3_ca {key} -keyout other.key -out other.crt -subj /CN=farm",
        f"req -new {key} -keyout server.key -out server.csr -subj /CN=localhost",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt",
    ):
        subprocess.run(["openssl", *step.split()], cwd=tmp_path, check=True, capture_output=True)
    settings = f"user {getpass.getuser()}\ncertfile {tmp_path}/server.crt\nkeyfile {tmp_path}/server.key"
    with Mosquitto(tmp_path, settings) as running:
        pinned = Broker("localhost", running.port, tls=True, ca=(tmp_path / "ca.crt").read_text())
        with Client(pinned) as client:
            assert client.paho.is_connected()
        for change in ({"ca": (tmp_path / "other.crt").read_text()}, {"host": "127.0.0.1"}):
            with pytest.raises(BrokerError, match="not trusted"):
                Client(replace(pinned, **change))


def test_reading_the_settings_imports_nothing_heavy():
    script = "import sys, flcs_edge.config; print(*{'paho', 'ssl', 'numpy', 'PIL'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script]).split() == []
