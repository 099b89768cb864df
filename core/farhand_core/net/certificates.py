"""The certificates that a token stands for.

A token determines the key of an authority. Each daemon signs a fresh certificate with that key,
and callers trust nothing else. So a handshake succeeds only with a daemon that knows the token.

Loading `cryptography` takes 0.1 s and 9 MB, so it waits until a certificate is needed. A daemon
whose launcher hands it one never loads it.
"""

from __future__ import annotations

import datetime
import functools
import hmac
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

SERVER_NAME = "farhand"
"""What every daemon's certificate names, at whichever address it is dialled."""

_AUTHORITY_NAME = "farhand token"
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551

# They last as long as the token does, and no machine's clock can be wrong enough to matter.
_VALIDITY = (datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31, 23, 59, 59))


class Identity(NamedTuple):
    """What a daemon needs in order to serve and to call, in PEM format."""

    authority: str
    cert: str
    key: str


_adopted: dict[str, Identity] = {}


def authority(token: str) -> str:
    """Returns the certificate that callers with `token` trust."""
    return _adopted[token].authority if token in _adopted else _authority(token)[1]


def identity(token: str) -> Identity:
    """Returns what this process has adopted for `token`, or else a new certificate and key."""
    if token in _adopted:
        return _adopted[token]
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    signer, trusted = _authority(token)
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return Identity(trusted, _certify(key, signer), pem.decode())


def adopt(token: str, given: Identity) -> None:
    _adopted[token] = given


@functools.lru_cache(maxsize=64)
def _authority(token: str) -> tuple[EllipticCurvePrivateKey, str]:
    from cryptography.hazmat.primitives.asymmetric import ec

    seed = hmac.digest(token.encode(errors="replace"), b"farhand authority", "sha512")
    key = ec.derive_private_key(int.from_bytes(seed) % (_P256_ORDER - 1) + 1, ec.SECP256R1())
    return key, _certify(key, key)


def _certify(key: EllipticCurvePrivateKey, signer: EllipticCurvePrivateKey) -> str:
    from cryptography import x509
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding

    is_authority = key is signer
    issuer, subject = (
        x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        for name in (_AUTHORITY_NAME, _AUTHORITY_NAME if is_authority else SERVER_NAME)
    )
    public = key.public_key()
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    draft = (
        x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), *_VALIDITY)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(signed_by, critical=False)
    )
    if not is_authority:
        names = x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)])
        draft = draft.add_extension(names, critical=False)
    return draft.sign(signer, SHA256()).public_bytes(Encoding.PEM).decode()
