"""Reads keys and certificates in the formats that ssh reads."""

import base64
import contextlib
import functools
import io
import subprocess
import threading
import time
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from paramiko.pkey import PublicBlob

CERTIFICATE = "-cert-v01@openssh.com"  # the end of such a type's name

_OPENSSH = b"OPENSSH PRIVATE KEY-----"
_MAGIC = b"openssh-key-v1\0"
_CURVES = ("secp256r1", "secp384r1", "secp521r1")
_asking = threading.Lock()  # all nodes log in at once


class Unusable(Exception):
    """A key file cannot be used. The text says why, and what to do."""


class Locked(Unusable):
    """A key file has a passphrase."""


def private_key(path: Path, passphrase: bytes | None = None) -> paramiko.PKey:
    """Reads a private key. paramiko's reader lacks PKCS#8, and takes a certificate for the key."""
    by_agent = f"run ssh-add {path}"
    try:
        data = path.read_bytes()
        if _OPENSSH in data:
            key: object = serialization.load_ssh_private_key(data, passphrase)
        else:
            key = serialization.load_pem_private_key(data, passphrase)
    except FileNotFoundError:
        raise Unusable(f"{path} does not exist; correct it") from None
    except OSError as error:
        raise Unusable(f"{path} cannot be read ({error.strerror}); correct it") from None
    except TypeError:
        raise Locked(f"{path} has a passphrase; {by_agent}") from None
    except UnsupportedAlgorithm:
        key = None
    except ValueError:
        if passphrase:
            raise Unusable(f"{path} has another passphrase; {by_agent}") from None
        fix = "correct it, or add the key to the ssh agent"
        raise Unusable(f"{path} is no private key; {fix}") from None
    if isinstance(key, rsa.RSAPrivateKey):
        return paramiko.RSAKey(key=key)
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES:
        return paramiko.ECDSAKey(vals=(key, key.public_key()))
    if isinstance(key, ed25519.Ed25519PrivateKey):
        text = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
        return paramiko.Ed25519Key.from_private_key(io.StringIO(text.decode()))
    raise Unusable(f"{path} is of a kind that only the ssh agent can sign with; {by_agent}")


def unlocked(path: Path, program: str) -> paramiko.PKey:
    with _asking:
        return private_key(path, _passphrase(path, program))


@functools.cache
def _passphrase(path: Path, program: str) -> bytes | None:
    with contextlib.suppress(OSError):
        command = [program, f"Enter passphrase for key '{path}': "]
        said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
        return said.rstrip(b"\r\n") or None
    return None


def public_blob(path: Path) -> bytes | None:
    """Reads a public key, a certificate, or the public half of even a locked OpenSSH key."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        data = path.read_bytes()
        if _OPENSSH not in data:
            return PublicBlob.from_string(data.decode()).key_blob
        body = base64.b64decode(data.split(b"-----")[2])
        fields = paramiko.Message(body.removeprefix(_MAGIC))
        for _ in ("cipher", "key derivation", "its options"):
            fields.get_binary()
        fields.get_int()  # the number of keys, which is one
        return fields.get_binary()
    return None


def type_of(blob: bytes) -> str:
    return paramiko.Message(blob).get_text()


def is_of_key(blob: bytes, key: bytes) -> bool:
    """Says whether `blob` is that public key, or a certificate of it."""

    def from_its_numbers_on(encoded: bytes) -> bytes:
        fields = paramiko.Message(encoded)
        if fields.get_text().endswith(CERTIFICATE):
            fields.get_binary()  # the nonce
        return fields.get_remainder()

    return from_its_numbers_on(blob).startswith(from_its_numbers_on(key))


def as_line(blob: bytes) -> str:
    return f"{type_of(blob)} {base64.b64encode(blob).decode()}"


def certificate(blob: bytes) -> serialization.SSHCertificate | None:
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        found = serialization.load_ssh_public_identity(as_line(blob).encode())
        return found if isinstance(found, serialization.SSHCertificate) else None
    return None


def lapse(found: serialization.SSHCertificate) -> str | None:
    """Says why the certificate is not valid now, if it is not."""
    if time.time() >= found.valid_before:
        return "has expired"
    return "is not valid yet" if time.time() < found.valid_after else None
