"""Which local accounts see a dashboard that has no password."""

import grp
import pwd
import socket
import sys
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest

from flcs_server.access import accounts
from flcs_server.web.password import Password
from support.clients import as_nobody


@pytest.mark.slow
def test_another_account_gets_only_the_metrics_until_it_has_the_password(served, web, data):
    def status(path, **headers):
        with closing(HTTPConnection("127.0.0.1", httpx.URL(served.url).port, timeout=60)) as connection:
            with as_nobody():
                connection.connect()
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status

    assert web.get("/api/nodes").status_code == 200
    assert [status(path) for path in ("/", "/api/nodes", "/metrics")] == [403, 403, 200]
    Password(data).set("green tomatoes")
    assert status("/api/nodes", Authorization="Bearer green tomatoes") == 200
    Password(data).remove()


def test_an_administrator_is_trusted(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with as_nobody():
            client = socket.socket()
        with client:
            client.connect(server.getsockname())
            assert not accounts.is_trusted(client.getsockname(), server.getsockname())
            monkeypatch.setattr(
                accounts, "_ADMINISTRATORS", [grp.getgrgid(pwd.getpwuid(65534).pw_gid).gr_name]
            )
            assert accounts.is_trusted(client.getsockname(), server.getsockname())


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_peer_that_has_gone_is_not_taken_for_root():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), server.getsockname()
            assert accounts.is_trusted(*ends)
        assert not accounts.is_trusted(*ends)
