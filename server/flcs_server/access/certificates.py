"""The server's own certificate authority, and the certificates of the broker and the dashboard."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from flcs_shared.mqtt.broker import ip_address

# A node's clock may say 1970 or any other year, and nobody visits it to renew anything. So the certificates
# hold at all times, and trust rests on the pinned key alone. 9999-12-31 is RFC 5280's "never expires".
_FROM = datetime(1950, 1, 1, tzinfo=UTC)
_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_PEM = serialization.Encoding.PEM

_WEB_LIFE = timedelta(days=820)  # Apple's systems refuse a server's certificate that holds for over 825.
_WEB_RENEWAL = timedelta(days=180)


def new_key() -> bytes:
    """A P-256 private key as PEM. Its handshake is far smaller than RSA's, which matters on metered links."""
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def authority(ca_key: bytes) -> bytes:
    """The self-signed certificate that nodes pin."""
    key = _load(ca_key)
    name = _authority_name(key)
    return _issue(name, key, name, key, (_FROM, _UNTIL), hosts=None)


def broker_certificate(ca_key: bytes, broker_key: bytes, hosts: Sequence[str]) -> bytes:
    """A certificate that holds for each of the names and addresses in `hosts`."""
    signer = _load(ca_key)
    return _issue(
        _name("flcs broker"), _load(broker_key), _authority_name(signer), signer, (_FROM, _UNTIL), hosts
    )


def web_certificate(web_key: bytes, hosts: Sequence[str]) -> bytes:
    """Self-signed and no authority, so a browser that trusts it trusts no other site on its word."""
    key, name, start = _load(web_key), _name("flcs dashboard"), datetime.now(UTC) - timedelta(days=1)
    return _issue(name, key, name, key, (start, start + _WEB_LIFE), hosts)


def serves(pem: bytes, hosts: Sequence[str]) -> bool:
    """Whether a `web_certificate` names all of `hosts`, and is not near its end."""
    known = x509.load_pem_x509_certificate(pem)
    names = known.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    current = known.not_valid_before_utc < datetime.now(UTC) < known.not_valid_after_utc - _WEB_RENEWAL
    return current and set(_names(hosts)) <= set(names)


def fingerprint(pem: bytes) -> str:
    return x509.load_pem_x509_certificate(pem).fingerprint(hashes.SHA256()).hex(":").upper()


def _issue(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuer: x509.Name,
    signer: ec.EllipticCurvePrivateKey,
    life: tuple[datetime, datetime],
    hosts: Sequence[str] | None,
) -> bytes:
    """Signed PEM. An authority has no `hosts`. The extensions are those that Python 3.13 demands."""
    is_ca = hosts is None
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(life[0])
        .not_valid_after(life[1])
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if hosts is not None:
        builder = builder.add_extension(x509.SubjectAlternativeName(_names(hosts)), critical=False)
        builder = builder.add_extension(
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False
        )
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def _names(hosts: Sequence[str]) -> list[x509.GeneralName]:
    return [x509.IPAddress(ip) if (ip := ip_address(host)) else x509.DNSName(host) for host in hosts]


def _authority_name(key: ec.EllipticCurvePrivateKey) -> x509.Name:
    return _name(f"flcs CA {x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest[:4].hex()}")


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _load(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key
