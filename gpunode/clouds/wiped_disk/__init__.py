"""The start script of a container whose disk each stop wipes, and of which one mount lasts.

It takes the place of the image's own command, so none of the image's servers starts. It needs no
network, except to add what the image lacks at the first start. `gpunode.node.lasting` explains what
lies on the mount, and why that is sealed.
"""

import importlib.resources
import shlex
from typing import NamedTuple

from gpunode.clouds.containers import START_SERVICES, START_WATCHDOG
from gpunode.common import files
from gpunode.keys import ssh_keys
from gpunode.node.lasting import mount
from gpunode.node.limits.self_stop import SAVED_KEY
from gpunode.state.rental import Order

SEAL_VARIABLE = "GPUNODE_SEAL"
_UNCLAIMED_SECONDS = 900  # for so long a machine that has lost its watchdog waits for an `up`


class Platform(NamedTuple):
    """What the script must know of its cloud."""

    id_variable: str  # has the machine's id
    key_variable: str  # has the machine's own key
    stop: str  # a command that stops the machine, and may use both variables and python3


class Start(NamedTuple):
    script: str  # for sh; it holds no secret
    environment: dict[str, str]  # it does, and only root can read it in the container


def _read(name: str) -> str:
    return (importlib.resources.files(__name__) / name).read_text(encoding="utf-8")


def start(order: Order, gpus: int, platform: Platform) -> Start:
    """Returns what the container runs at each start. With fewer than `gpus` it stops itself."""
    folder = order.machine.LASTING_FOLDER
    assert folder
    seal = ssh_keys.seed(order.private_key, f"seal {order.token}").hex()
    values = {
        "mount": folder,
        # Another node that gets the volume has another key, and so another folder.
        "node": f"{folder}/.gpunode/{files.fingerprint(seal)}",
        "here": mount.FOLDER.as_posix(),
        "saved_key": SAVED_KEY.as_posix(),
        "public_key": ssh_keys.load(order.private_key).public,
        "gpus": str(gpus),
        "patience": str(_UNCLAIMED_SECONDS),
        "start_watchdog": START_WATCHDOG,
        "start_services": START_SERVICES,
        "signed_script": _read("signed.sh"),
    }
    lines = [
        *(f"{name}={shlex.quote(value)}" for name, value in values.items()),
        f'machine="$node/machine-${platform.id_variable}"',
        f'own_key="${platform.key_variable}" seal="${SEAL_VARIABLE}"',
        f"unset {SEAL_VARIABLE}",
        f"stop() {{ {platform.stop}; }}",
    ]
    return Start("\n".join([*lines, _read("start.sh")]), {SEAL_VARIABLE: seal})
