"""The dashboard's certificate: the user's, or one that the server makes for itself."""

import logging
import socket
import ssl
from contextlib import suppress
from pathlib import Path

from flcs_server.access.roster import Access
from flcs_shared.errors import InputError
from flcs_shared.storage.files import make_private_folder, write_private

log = logging.getLogger(__name__)


def check_certificate(path: Path) -> Path:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path, password="")
    except OSError as error:
        cause = "it lacks a certificate or its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(
            f"Cannot use {path} for HTTPS: {cause}. Give --web-cert one PEM file that holds the certificate "
            "and its key, with no passphrase."
        ) from None
    return path


def own_certificate(data: Path, host: str) -> Path:
    """A file with the certificate and its key. It is kept while it serves, as browsers remember it."""
    from flcs_server.access import certificates

    access, machine = Access(data), socket.gethostname()
    private, public = access.folder / "dashboard.key", access.folder / "dashboard.pem"
    known = machine, f"{machine.partition('.')[0]}.local", "localhost", "127.0.0.1", "::1"
    hosts = [name for name in dict.fromkeys((host, *access.roster().hosts, *known)) if name.isascii()]
    pem = b""
    with suppress(InputError):
        pem = check_certificate(private).read_bytes()
    if not (pem and certificates.serves(pem, hosts)):
        key = certificates.new_key()
        pem = key + certificates.web_certificate(key, hosts)
        make_private_folder(access.folder)
        write_private(private, pem)
    write_private(public, pem[pem.index(b"-----BEGIN CERTIFICATE") :])
    log.info(
        "A browser will warn of the dashboard's own certificate. Accept it if its SHA-256 fingerprint is %s.",
        certificates.fingerprint(pem),
    )
    return private
