"""Makes and reads X.509 certificates. All of them travel as PEM."""

import datetime
import hashlib
import ipaddress
import re
from collections.abc import Sequence
from typing import Literal, TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

RENEWAL = datetime.timedelta(days=30)
_LIFE, _AUTHORITYS_LIFE = datetime.timedelta(days=397), datetime.timedelta(days=3650)
_SLOW_CLOCK = datetime.timedelta(days=1)  # as much as the preflight lets pass
_MAIL_ADDRESS = re.compile(r"[\w+-]+(\.[\w+-]+)*@[\w-]+(\.[\w-]+)*", re.ASCII)
_PEM = serialization.Encoding.PEM
_USES = {"server": ExtendedKeyUsageOID.SERVER_AUTH, "client": ExtendedKeyUsageOID.CLIENT_AUTH}
_KEY_USES = "digital_signature content_commitment key_encipherment data_encipherment key_agreement"
_KEY_USES += " key_cert_sign crl_sign encipher_only decipher_only"

_Edwards = ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey
_Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey | _Edwards
_Extension = TypeVar("_Extension", bound=x509.ExtensionType)


class Unusable(ValueError):
    """A user's authority cannot be used. `key` names the stack file's key that is at fault."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(reason)
        self.key = key


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def _as_text(key: _Key) -> str:
    plain = serialization.NoEncryption()
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, plain).decode()


def new_key() -> str:
    return _as_text(ec.generate_private_key(ec.SECP256R1()))


def _key(text: str) -> _Key:
    key = serialization.load_pem_private_key(text.encode(), None)
    if not isinstance(key, _Key):
        raise ValueError("it cannot sign")
    return key


def _chain(text: str) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates(text.encode())


def _extension(certificate: x509.Certificate, kind: type[_Extension]) -> _Extension | None:
    try:
        return certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None


def _joined(chain: Sequence[x509.Certificate]) -> str:
    return "".join(certificate.public_bytes(_PEM).decode() for certificate in chain)


def only_certificates(text: str) -> str:
    """Returns the certificates in a PEM text, without any key. Raises ValueError if it has none."""
    return _joined(_chain(text))


def expiry(certificate: str) -> datetime.datetime:
    return _chain(certificate)[0].not_valid_after_utc


def key_pin(certificate: str) -> str:
    """Names the holder's key as Caddy does, and so outlasts a renewal."""
    key = _chain(certificate)[0].public_key()
    point = key.public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    )
    return hashlib.sha256(point).hexdigest()


def checked_authority(certificate: str, key: str) -> tuple[str, str]:
    """Returns a user's own authority and its key as clean PEM, or raises `Unusable`."""
    try:
        chain = _chain(certificate)
    except ValueError:
        fix = "set it with pulumi config set gpunode:ca_certificate <FILE"
        raise Unusable("ca_certificate", f"is no PEM certificate; {fix}") from None
    try:
        private = _key(key)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        fix = "set it with pulumi config set --secret gpunode:ca_key <FILE"
        raise Unusable("ca_key", f"is no PEM key without a passphrase; {fix}") from None
    if private.public_key() != chain[0].public_key():
        raise Unusable("ca_key", "is not the key of the first certificate in ca_certificate")
    limits = _extension(chain[0], x509.BasicConstraints)
    if not (limits and limits.ca):
        raise Unusable("ca_certificate", "may not sign certificates; use one with CA:TRUE")
    return _joined(chain), _as_text(private)


def _name(common: str, unit: str) -> x509.Name:
    parts = {NameOID.ORGANIZATIONAL_UNIT_NAME: unit, NameOID.COMMON_NAME: common}
    return x509.Name([x509.NameAttribute(oid, text[:64]) for oid, text in parts.items()])


def _draft(
    subject: x509.Name, key: _Key, end: datetime.datetime, *uses: str
) -> x509.CertificateBuilder:
    public, signs = key.public_key(), "key_cert_sign" in uses
    usage = x509.KeyUsage(**{use: use in uses for use in _KEY_USES.split()})
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(public)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now() - _SLOW_CLOCK)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(signs, 0 if signs else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
    )


def _signed(draft: x509.CertificateBuilder, issuer: x509.Name, key: _Key) -> x509.Certificate:
    return draft.issuer_name(issuer).sign(
        key, None if isinstance(key, _Edwards) else hashes.SHA256()
    )


def self_signed(name: str, key: str) -> str:
    subject, private = _name(name, "gpunode"), _key(key)
    draft = _draft(subject, private, now() + _AUTHORITYS_LIFE, "key_cert_sign", "crl_sign")
    return _joined([_signed(draft, subject, private)])


def _general_name(name: str) -> x509.GeneralName:
    if _MAIL_ADDRESS.fullmatch(name):
        return x509.RFC822Name(name)
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def issue(
    authority: str,
    authority_key: str,
    key: str,
    name: str,
    unit: str,
    use: Literal["server", "client"],
    names: Sequence[str],
) -> str:
    """Returns a new certificate, and then any authorities between it and the root."""
    chain, signer = _chain(authority), _key(authority_key)
    end = min(now() + _LIFE, chain[0].not_valid_after_utc)
    own = _extension(chain[0], x509.SubjectKeyIdentifier)
    identifier = own or x509.SubjectKeyIdentifier.from_public_key(signer.public_key())
    draft = _draft(_name(name, unit), _key(key), end, "digital_signature")
    for extension in (
        x509.ExtendedKeyUsage([_USES[use]]),
        x509.SubjectAlternativeName([_general_name(other) for other in names]),
        x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(identifier),
    ):
        draft = draft.add_extension(extension, critical=False)
    between = [above for above in chain if above.issuer != above.subject]
    return _joined([_signed(draft, chain[0].subject, signer), *between])


def _general_names(certificate: str) -> x509.SubjectAlternativeName:
    found = _extension(_chain(certificate)[0], x509.SubjectAlternativeName)
    return found or x509.SubjectAlternativeName([])


def names_in(certificate: str) -> list[str]:
    """Lists the hosts that the certificate is valid for."""
    names = _general_names(certificate)
    addresses = map(str, names.get_values_for_type(x509.IPAddress))
    return [*(name.lower() for name in names.get_values_for_type(x509.DNSName)), *addresses]


def is_named(host: str, certificate: str) -> bool:
    wanted = _general_name(host.lower())
    if isinstance(wanted, x509.IPAddress):
        return wanted in _general_names(certificate)
    return bool({host.lower(), f"*.{host.lower().partition('.')[2]}"} & {*names_in(certificate)})
