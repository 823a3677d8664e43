import os
import ssl
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from flcs_server.access.roster import Access
from flcs_shared.errors import InputError
from flcs_shared.mqtt.broker import Broker
from flcs_shared.mqtt.enrolment import Enrolment


@pytest.fixture
def access(tmp_path):
    return Access(tmp_path / "data")


@pytest.fixture
def enrol(access, tmp_path):
    def enrol(node, host="barn.example", **options):
        access.enroll(node, tmp_path / "out", b"sampler", host=host, **options)
        return Enrolment.read(tmp_path / "out")

    return enrol


def test_the_file_holds_all_that_a_node_needs_and_the_server_keeps_no_password(access, enrol, tmp_path):
    north = enrol("north")
    assert (north.node, str(north.broker), north.sampler) == (
        "north",
        "mqtts://barn.example:8883",
        b"sampler",
    )
    assert access.roster().admits("north", north.broker.password)
    assert stat.S_IMODE(access.folder.stat().st_mode) == 0o700
    for path in (tmp_path / "out", *access.folder.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert not any(north.broker.password in path.read_text() for path in access.folder.iterdir())


def test_later_enrolments_keep_the_ca_and_default_to_the_last_address(enrol):
    first, second = enrol("a", "[2001:db8::1]", port=9000), enrol("b", None)
    assert str(second.broker) == "mqtts://[2001:db8::1]:9000"
    assert second.broker.ca == first.broker.ca
    assert second.broker.password != first.broker.password


def test_the_certificates_pass_strict_verification_for_every_host(access, enrol):
    ca = enrol("a").broker.ca
    enrol("b", "192.0.2.7")
    node, broker = ssl.create_default_context(cadata=ca), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    node.verify_flags |= ssl.VERIFY_X509_STRICT
    broker.load_cert_chain(access.certificate, access.key)
    for host in ("barn.example", "192.0.2.7"):
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = node.wrap_bio(down, up, server_hostname=host)
        for end in (client, broker.wrap_bio(up, down, server_side=True)):
            with pytest.raises(ssl.SSLWantReadError):
                end.do_handshake()
        client.do_handshake()
        assert host in dict(client.getpeercert()["subjectAltName"]).values()


def test_a_second_enrolment_never_locks_out_a_node_by_accident(access, enrol):
    north, first = enrol("north"), access.enrolment_id("north")
    with pytest.raises(InputError, match="revoke north"):
        enrol("north")
    with pytest.raises(InputError, match="use port 8883"):
        enrol("south", port=9000)
    assert access.roster().admits("north", north.broker.password)
    access.revoke("north")
    assert access.enrolment_id("north") is None
    enrol("north")
    assert access.enrolment_id("north") not in (None, first)


@pytest.mark.parametrize("host", [None, "", "0.0.0.0", "barn:8883", "mqtts://barn", "my barn", "me@barn"])
def test_an_unusable_host_enrols_nobody(access, enrol, host):
    with pytest.raises(InputError, match="--host"):
        enrol("north", host)
    assert access.roster().nodes == []


@pytest.mark.parametrize("node", ["", "a/b", "+", "#", "a:b", "a\nuser x", "flcs_server"])
def test_a_name_cannot_change_the_meaning_of_a_topic_or_password_file(access, enrol, node):
    with pytest.raises(InputError, match="name"):
        enrol(node)
    with pytest.raises(InputError, match="not enrolled"):
        access.revoke(node)


def test_enrolments_at_the_same_time_all_count(access, tmp_path):
    def enrol(node):
        return Access(tmp_path / "data").enroll(node, tmp_path / node, b"", host="barn")

    with ThreadPoolExecutor(8) as pool:
        logins = list(pool.map(enrol, "abcdefgh"))
    assert access.roster().nodes == list("abcdefgh")
    assert len({login.ca for login in logins}) == 1


def test_listen_logs_in_with_its_own_login_or_the_users(access, enrol):
    external = Broker("barn", tls=True)
    assert access.server_login(external) == external
    access.folder.mkdir(parents=True)
    (access.folder / "login.toml").write_text('username = "me"\npassword = "mine"\n')
    (access.folder / "login.toml").chmod(0o600)
    enrol("north")
    assert access.server_login(external).password == "mine"

    (access.folder / "login.toml").unlink()
    ca = enrol("south").broker.ca
    own = access.server_login(external)
    assert own.ca == ca
    assert access.roster().admits(own.username, own.password)


@pytest.mark.parametrize(("text", "message"), [("{", "damaged"), ('{"version": 2}', "newer")])
def test_an_unreadable_record_is_never_overwritten(access, enrol, text, message):
    enrol("north")
    (access.folder / "nodes.json").write_text(text)
    with pytest.raises(InputError, match=message):
        enrol("south")
    assert (access.folder / "nodes.json").read_text() == text


@pytest.mark.parametrize("name", ["ca.key", "broker.key"])
def test_a_damaged_key_is_named_and_enrols_nobody(access, enrol, name):
    enrol("north")
    (access.folder / name).write_text("")
    with pytest.raises(InputError, match="damaged"):
        enrol("south", "shed.example")
    assert access.roster().nodes == ["north"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_enrolling_with_sudo_leaves_the_files_to_the_services_user(access, enrol, tmp_path):
    os.chown(tmp_path, 4321, 4321)
    enrol("north")
    assert {path.stat().st_uid for path in tmp_path.rglob("*")} == {4321}
