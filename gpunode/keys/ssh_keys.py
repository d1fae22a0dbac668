"""Makes, reads and derives Ed25519 keys in OpenSSH's formats."""

import base64
import hashlib
import textwrap
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)

# Where a file with one unencrypted Ed25519 key has a random number twice.
_CHECK_NUMBERS = slice(98, 106)


class KeyPair(NamedTuple):
    private: str
    public: str


def _pair(key: Ed25519PrivateKey) -> KeyPair:
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    return KeyPair(private.decode(), public.decode())


def _load(private: str) -> Ed25519PrivateKey:
    key = load_ssh_private_key(private.encode(), None)
    assert isinstance(key, Ed25519PrivateKey)
    return key


def generate() -> KeyPair:
    return _pair(Ed25519PrivateKey.generate())


def load(private: str) -> KeyPair:
    return _pair(_load(private))


def seed(private: str, purpose: str) -> bytes:
    return hashlib.blake2s(purpose.encode(), key=_load(private).private_bytes_raw()).digest()


def _repeatable(private: str) -> str:
    """Zeroes the file's random numbers, which only serve to tell a wrong passphrase."""
    first, *lines, last = private.splitlines()
    content = bytearray(base64.b64decode("".join(lines)))
    content[_CHECK_NUMBERS] = bytes(8)
    return "\n".join([first, *textwrap.wrap(base64.b64encode(content).decode(), 70), last, ""])


def derive(private: str, purpose: str) -> KeyPair:
    """Returns a key that can be made again from `private`, and does not give it away.

    Its text is the same each time, so a resource that holds it shows no change.
    """
    pair = _pair(Ed25519PrivateKey.from_private_bytes(seed(private, purpose)))
    return pair._replace(private=_repeatable(pair.private))
