"""A real Vault on loopback, which is the secrets provider of most test stacks.

With a passphrase, each `pulumi` command would first spend up to a second on deriving a key.
"""

import atexit
import base64
import contextlib
import functools
import secrets
import subprocess
from http import HTTPStatus

from gpunode.node.serving import loopback
from gpunode.node.system import processes
from tests.support import assets
from tests.support.ports import free_port

PROVIDER = "hashivault://gpunode"

_TOKEN = secrets.token_hex(16)


@assets.cached("vault.hcl")
def _config(path):
    """Vault would otherwise also listen on the next port, which may be taken."""
    path.write_text("disable_clustering = true\n")


@functools.cache
def _port():
    """Starts the server, which runs until this process ends."""
    command = [assets.conda("vault") / "bin/vault", "server", "-dev", "-dev-no-store-token"]
    port = free_port()
    server = subprocess.Popen(
        [*command, f"-dev-listen-address=127.0.0.1:{port}", f"-config={_config()}"],
        env={"HOME": str(assets.CACHE), "VAULT_DEV_ROOT_TOKEN_ID": _TOKEN},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    atexit.register(server.wait)
    atexit.register(server.kill)

    def mount_transit():
        path, body = "/v1/sys/mounts/transit", {"type": "transit"}
        with (
            contextlib.suppress(loopback.NoAnswer),
            loopback.request(port, path, body, key=_TOKEN, timeout=5) as response,
        ):
            return response.status == HTTPStatus.NO_CONTENT
        return False

    assert processes.wait_until(mount_transit, 120), "Vault did not start"
    return port


def environment():
    return {"VAULT_SERVER_URL": f"http://127.0.0.1:{_port()}", "VAULT_SERVER_TOKEN": _TOKEN}


@functools.cache
def data_key(encrypted_key):
    """The key of a stack's secrets, from the `encryptedkey` in its state."""
    body = {"ciphertext": base64.b64decode(encrypted_key).decode()}
    reply = loopback.call(_port(), "/v1/transit/decrypt/gpunode", body, key=_TOKEN, timeout=5)
    return base64.b64decode(reply["data"]["plaintext"])
