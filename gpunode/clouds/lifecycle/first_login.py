"""Proves that a new machine lets us in, and learns its host key and the best way to it."""

from collections.abc import Callable
from typing import NamedTuple

from gpunode.clouds import pace
from gpunode.clouds.base import Cloud, Instance, Report
from gpunode.clouds.errors import BootFailed, CloudError
from gpunode.common import Json
from gpunode.keys import ssh_keys
from gpunode.remote.errors import Refused, TurnedAway, Unreachable
from gpunode.remote.ssh import penalties
from gpunode.remote.ssh.key_wait import KEY_ARRIVAL_SECONDS, KeyWait
from gpunode.state.login import Login
from gpunode.state.rental import Order

_BEST_ROUTE_SECONDS = 45  # a direct port may open a while after the proxy works
_HOST_KEY = "/etc/ssh/ssh_host_ed25519_key"


class SshEndpoint(NamedTuple):
    """Where a machine lets us in. `route` is the cloud's name for that address."""

    route: str
    address: str
    host_key: str


def planted_key(order: Order) -> ssh_keys.KeyPair:
    """Returns a machine's first host key. It is derived, so that an adopting `up` knows it too."""
    return ssh_keys.derive(order.private_key, f"planted host key {order.token}")


def planting(order: Order) -> Json:
    """Returns the part of a cloud-config that gives a new machine the planted host key."""
    planted = planted_key(order)
    return {"ssh_keys": {"ed25519_private": planted.private, "ed25519_public": planted.public}}


def _lasting_key(order: Order) -> ssh_keys.KeyPair:
    return ssh_keys.derive(order.private_key, f"host key {order.token}")


def address_of(cloud: Cloud, instance: Instance, order: Order, route: str) -> str:
    user = order.machine.login_user or cloud.user(instance)
    return f"{user}@{cloud.routes(instance, order)[route]}"


def _replacement(order: Order) -> str:
    """Returns a script that replaces the planted key, which any process can read from metadata."""
    pair = _lasting_key(order)
    return f"""\
set -e
umask 077
cat >{_HOST_KEY}.new <<'END'
{pair.private}END
mv {_HOST_KEY}.new {_HOST_KEY}
echo '{pair.public}' >{_HOST_KEY}.pub
# A reload ends an sshd that was started from its socket. Open logins outlast a restart.
systemctl try-restart ssh || systemctl try-restart sshd
"""


def _try(address: str, order: Order) -> str:
    """Logs in once, and returns the host key that the machine showed."""
    from gpunode.remote.ssh.link import Link  # late, like all that needs paramiko

    jump = order.machine.jump_hosts
    link = Link(Login(address=address, is_rented=True, private_key=order.private_key, jump=jump))
    try:
        status, lines = link.run("sh", "echo ready\n")
        if status or "ready" not in lines:
            raise Unreachable(f"{address} runs no command ({' '.join(lines)[:200]})")
        if script := order.machine.FIRST_LOGIN_SCRIPT:
            status, lines = link.run("sudo -n sh", script)
            if status:
                said = " ".join(lines)[:200]
                raise BootFailed(f"what its image leaves open could not be closed ({said})")
        if link.host_keys[-1] == planted_key(order).public:
            link.run("sudo -n sh", _replacement(order))
        return link.host_keys[-1]
    finally:
        link.close()


def find_way(
    cloud: Cloud, look: Callable[[], Instance], order: Order, report: Report
) -> SshEndpoint:
    """Waits until a new machine lets us in by one of its routes. `look` reads it afresh."""
    key_wait = KeyWait(pace.now)
    first: dict[str, float] = {}  # when each thing was first seen
    said = "it has no address"

    def lasts(what: str, seconds: float) -> bool:
        return pace.now() - first.setdefault(what, pace.now()) >= seconds

    for waited in pace.polls(float("inf")):
        instance, is_silent = look(), True
        for route in cloud.routes(instance, order):
            address = address_of(cloud, instance, order, route)
            try:
                way = SshEndpoint(route, address, _try(address, order))
            except Refused as error:
                is_silent, said = False, f"{address} refuses our key"
                if not key_wait.goes_on_after_refusal():
                    raise BootFailed(said) from error
                pace.sleep(key_wait.pause)
                continue
            except TurnedAway as error:
                # The machine is up, and the fault may be another's who shares our address.
                is_silent, said = False, error.message.partition("; ")[0]
                if lasts("penalty", penalties.LONGEST_SECONDS + order.ssh_seconds):
                    raise CloudError(
                        f"{said}; stop what else fails to log in from this address, and try again"
                    ) from error
                continue
            except Unreachable as error:
                said = error.message
                continue
            is_silent = False
            if cloud.PLANTS_HOST_KEY and way.host_key != _lasting_key(order).public:
                said = "it does not show the planted host key yet"
                if not lasts("other host key", KEY_ARRIVAL_SECONDS):
                    break
                report.warn("the planted host key did not take, so the one shown is trusted")
            if route not in cloud.LAST_RESORTS or lasts("last resort", _BEST_ROUTE_SECONDS):
                return way
        if is_silent and waited > order.ssh_seconds:
            if cloud.SILENT_BOOT_FAILS:
                raise BootFailed(f"SSH did not answer in {waited:.0f} s: {said}")
            break
        report.progress(f"waiting for SSH ({waited:.0f} s): {said}")
    raise CloudError(
        f"{said}; check that gpunode:allow_from has your address, or raise timeouts.ssh"
    )
