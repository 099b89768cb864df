"""Helpers that many tests share."""

import contextlib
import datetime
import ipaddress
import itertools
import os
import random
import socket
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from farhand.testing import wait_until as wait_until

W0 = "/job:worker/task:0"
W1 = "/job:worker/task:1"
PS = "/job:ps/task:0"

# These lie below the ports that the system hands out, and no two of xdist's workers share one.
# Their order keeps two runs on one machine apart.
_number = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_own = range(10_000 + _number, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
_ports = itertools.cycle(random.SystemRandom().sample(_own, len(_own)))


def free_port():
    """Returns a port that stays free while other tests run beside this one."""
    for port in itertools.islice(_ports, len(_own)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port on loopback is free")


def make_certificates(folder):
    """Writes a new authority and a loopback certificate. Returns the paths `ca`, `cert`, `key`."""
    folder.mkdir(parents=True, exist_ok=True)
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now = datetime.datetime.now(datetime.UTC)

    def signed(name, public_key, *extensions):
        def common_name(text):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

        builder = (
            x509.CertificateBuilder()
            .subject_name(common_name(name))
            .issuer_name(common_name("test authority"))
            .public_key(public_key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=1))
            .not_valid_after(now + datetime.timedelta(days=1))
        )
        for extension in (x509.SubjectKeyIdentifier.from_public_key(public_key), *extensions):
            is_critical = isinstance(extension, x509.BasicConstraints)
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    # From Python 3.13, `ssl` by default wants key identifiers, and an authority's key usage.
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    files = {
        "ca": signed(
            "test authority", ca_key.public_key(), x509.BasicConstraints(True, None), usage
        ),
        "cert": signed("farhand", key.public_key(), x509.SubjectAlternativeName(hosts), issuer),
        "key": key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        ),
    }
    for name, pem in files.items():
        (folder / f"{name}.pem").write_bytes(pem)
    return SimpleNamespace(**{name: str(folder / f"{name}.pem") for name in files})
