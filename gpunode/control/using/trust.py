"""Makes a shell trust a stack's authority, on top of all that it trusts now.

The usual variables name one file, which replaces the system's roots. So that file has both.
"""

import contextlib
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path

import httpx

from gpunode.common import files

_CERTIFICATE = re.compile(
    r"-----BEGIN [A-Z ]*CERTIFICATE-----[^-]+-----END [A-Z ]*CERTIFICATE-----"
)
_HASHED = re.compile(r"[0-9a-f]{8}\.\d+")  # OpenSSL reads only these of a folder's files


def _in_file(path: str | Path | None) -> list[str]:
    with contextlib.suppress(OSError):
        return _CERTIFICATE.findall(Path(path).read_text("latin-1")) if path else []
    return []


def _in_folders(paths: str) -> list[str]:
    folders = [Path(path) for path in paths.split(os.pathsep) if path]
    hashed = (file for f in folders for file in files.children(f) if _HASHED.fullmatch(file.name))
    return [text for file in hashed for text in _in_file(file)]


def _roots(shell: Mapping[str, str]) -> list[str]:
    """Returns what the programs that read SSL_CERT_FILE trust in this shell."""
    if written := _in_file(shell.get("SSL_CERT_FILE")) or _in_folders(
        shell.get("SSL_CERT_DIR", "")
    ):
        return written
    usual = ssl.get_default_verify_paths()
    system = _in_file(usual.openssl_cafile) or _in_folders(usual.openssl_capath)
    # The first reads Windows's store, and the second has the roots that Python's clients bring.
    contexts = (ssl.create_default_context(), httpx.create_ssl_context(trust_env=False))
    loaded = (found for context in contexts for found in context.get_ca_certs(binary_form=True))
    return [*system, *(ssl.DER_cert_to_PEM_cert(found).strip() for found in loaded)]


def _bundle(folder: Path, certificates: list[str]) -> str:
    """Writes a file that is named by its content, so that it never changes under another shell."""
    distinct = {"".join(text.split()): text for text in certificates}
    path = folder / f"trust-{files.fingerprint(sorted(distinct))[:12]}.pem"
    files.write(path, "".join(f"{distinct[key]}\n" for key in sorted(distinct)), 0o600)
    return str(path)


def variables(authority: str, folder: Path, shell: Mapping[str, str]) -> dict[str, str]:
    """Writes the bundles into `folder`, and returns the variables that name them."""
    roots, curls = _roots(shell), _in_file(shell.get("CURL_CA_BUNDLE"))
    present = {
        "SSL_CERT_FILE": roots,
        "REQUESTS_CA_BUNDLE": _in_file(shell.get("REQUESTS_CA_BUNDLE")) or curls or roots,
        "NODE_EXTRA_CA_CERTS": _in_file(shell.get("NODE_EXTRA_CA_CERTS")),  # Node adds its own
        **({"CURL_CA_BUNDLE": curls} if curls else {}),  # without it, curl reads SSL_CERT_FILE
    }
    ours = _CERTIFICATE.findall(authority)
    return {name: _bundle(folder, [*found, *ours]) for name, found in present.items()}
