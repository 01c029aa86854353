"""TLS contexts made from the cluster key alone.

Each key in the ring yields the same Ed25519 authority on every host. A node mints its own
certificate under the first, and trusts all of them. A certificate therefore proves that its
holder has the cluster key, and no more. It is valid from 1970 to 9999, so that a wrong clock
locks no one out.
"""

import datetime
import ssl
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import NameOID

from nodeagent import linux_calls
from nodeagent.net.keys import KeyRing, derive

_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class Contexts:
    dialling: ssl.SSLContext
    accepting: ssl.SSLContext


def make_contexts(keys: KeyRing) -> Contexts:
    authorities = [_Authority(key) for key in keys.keys]
    trusted = b"".join(authority.certificate() for authority in authorities).decode()
    contexts = Contexts(
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    )
    # The ssl module loads a private key only from a path, and this one never touches a disk.
    with open(linux_calls.memfd_create("nodeagent-tls"), "wb") as memory:
        memory.write(authorities[0].mint())
        memory.flush()
        for context in (contexts.dialling, contexts.accepting):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname = False
            context.verify_mode = ssl.CERT_REQUIRED
            context.verify_flags |= ssl.VERIFY_X509_STRICT
            context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}")
            context.load_verify_locations(cadata=trusted)
    contexts.accepting.num_tickets = 0
    return contexts


class _Authority:
    def __init__(self, cluster_key: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(derive(cluster_key, b"authority"))
        self._identifier = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self._name = _name(f"nodeagent {self._identifier.digest.hex()[:16]}")

    def certificate(self) -> bytes:
        builder = self._draft(self._name, self._key, is_authority=True).serial_number(1)
        return builder.sign(self._key, None).public_bytes(_PEM)

    def mint(self) -> bytes:
        """A fresh private key and its certificate, in PEM."""
        key = Ed25519PrivateKey.generate()
        issuer = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._identifier)
        certificate = (
            self._draft(_name("node"), key, is_authority=False)
            .serial_number(x509.random_serial_number())
            .add_extension(issuer, critical=False)
            .sign(self._key, None)
        )
        return certificate.public_bytes(_PEM) + key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def _draft(
        self, subject: x509.Name, key: Ed25519PrivateKey, is_authority: bool
    ) -> x509.CertificateBuilder:
        usage = x509.KeyUsage(
            digital_signature=not is_authority,
            key_cert_sign=is_authority,
            crl_sign=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .not_valid_before(datetime.datetime(1970, 1, 1))
            .not_valid_after(datetime.datetime(9999, 12, 31, 23, 59, 59))
            .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
