"""Containers as nodes, through the docker command, so that its contexts and logins count."""

import contextlib
import datetime
import json
import shutil
import subprocess
from collections.abc import Mapping

from gpunode.clouds import containers
from gpunode.clouds.base import Configured, Instance, Offer, State
from gpunode.clouds.capabilities import (
    SupportsAvailability,
    SupportsHistory,
    SupportsParking,
    Switch,
)
from gpunode.clouds.errors import CloudError, Gone, NoStock, OutcomeUnknown, Retryable
from gpunode.common import Json
from gpunode.common.software import dpkg
from gpunode.keys import ssh_keys
from gpunode.spec.providers.docker import DockerMachine
from gpunode.spec.providers.images import DEFAULT_IMAGE
from gpunode.spec.providers.rented import Place
from gpunode.state.rental import Order, Rental, slug

_LABEL = "gpunode.label"
_STATES: dict[str, State] = {
    "running": "running",
    "restarting": "broken",
    "dead": "broken",
    "removing": "deleting",
}
_NO_TOOLKIT = "install the NVIDIA Container Toolkit, or write device: cpu"
# Docker 29 has new words for two of these.
_ADVICE = {
    "could not select device driver": _NO_TOOLKIT,
    "failed to discover gpu vendor": _NO_TOOLKIT,
    "permission denied": "add your user to the docker group",
    "docker daemon": "start Docker",
    "failed to connect to the docker api": "start Docker",
}
_ENTRY_POINT = f"""\
set -e
if [ ! -e /root/onstart.sh ] && command -v apt-get; then (
    export DEBIAN_FRONTEND=noninteractive
    {dpkg.FINISH_INTERRUPTED}
) fi
if [ ! -x /usr/sbin/sshd ]; then
    if command -v apt-get; then
        apt-get -q update
        DEBIAN_FRONTEND=noninteractive apt-get -qy install --no-install-recommends openssh-server
    else
        dnf install -y openssh-server
    fi
fi
if [ ! -e /root/onstart.sh ]; then
    rm -f /etc/ssh/ssh_host_*  # an image's own keys are everyone's
    ssh-keygen -A
    printf %s "$1" >/root/onstart.sh
fi
mkdir -p /run/sshd
sh /root/onstart.sh &
exec /usr/sbin/sshd -D -e -o PasswordAuthentication=no -o PermitRootLogin=prohibit-password
"""


def _docker(*arguments: str, seconds: float = 120) -> str:
    if not shutil.which("docker"):
        raise CloudError("provider: docker needs the docker command; install Docker")
    try:
        done = subprocess.run(
            ["docker", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if arguments[0] == "logs" else subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise OutcomeUnknown(
            f"docker {arguments[0]} did not end in {seconds:g} s; try again"
        ) from None
    if not done.returncode:
        return done.stdout
    said = " ".join((done.stderr or done.stdout).split())[-400:]
    fix = next((fix for text, fix in _ADVICE.items() if text in said.lower()), "check the machine")
    kinds = {
        "no such container": Gone,
        "already in progress": Retryable,
        "already in use": OutcomeUnknown,
    }
    kind = next((kind for text, kind in kinds.items() if text in said.lower()), CloudError)
    raise kind(f"docker {arguments[0]} fails: {said}; {fix}")


def _moment(text: str) -> float:
    return datetime.datetime.fromisoformat(text).timestamp()


def _instance(found: Json) -> Instance:
    """Reads the document that `docker inspect` prints."""
    status = found["State"]["Status"]
    state, is_parked = _STATES.get(status, "stopped"), status in ("exited", "created")
    if state == "broken" or found["State"]["ExitCode"] == 1:
        status += f" ({' '.join(_docker('logs', '--tail', '2', found['Id']).split())})"
    bound = (found["NetworkSettings"].get("Ports") or {}).get("22/tcp") or []
    addresses = {"direct": f"127.0.0.1:{bound[0]['HostPort']}"} if bound else {}
    label = found["Config"]["Labels"].get(_LABEL, "")
    created = _moment(found["Created"])
    return Instance(
        found["Id"][:12], label, state, status, addresses, "", found, is_parked, created
    )


class Docker(SupportsParking, SupportsHistory, SupportsAvailability, spec=DockerMachine):
    """It names no account: a daemon's id changes when it is reset, and a container is free."""

    TRIES = 1
    LISTING_SECONDS = 0

    @staticmethod
    def access(environment: Mapping[str, str], configured: Configured, place: Place) -> tuple[()]:
        return ()

    def list_instances(self) -> list[Instance]:
        ids = _docker("ps", "--all", "--quiet", "--filter", f"label={_LABEL}").split()
        return [instance for instance in map(self.get, ids) if instance]

    def get(self, instance_id: str) -> Instance | None:
        try:
            return _instance(json.loads(_docker("container", "inspect", instance_id))[0])
        except Gone:
            return None

    def offers(self, rental: Rental, oldest: float = 60) -> list[Offer]:
        image = rental.machine_as(DockerMachine).image or DEFAULT_IMAGE
        return [Offer(image, f"a container of {image}", 0, image=image)]

    def expect_available(self, rental: Rental) -> None:
        image = self.offers(rental)[0].id
        with contextlib.suppress(CloudError):
            _docker("image", "inspect", image)
            return
        try:
            _docker("manifest", "inspect", image)
        except CloudError:
            raise NoStock(f"Docker finds no image {image}; correct it, or pull it first") from None

    def rent(self, offer: Offer, order: Order) -> str:
        options = ["--name", order.short_label, "--label", f"{_LABEL}={order.label}"]
        options += ["--hostname", slug(order.node, 63), "--publish", "127.0.0.1::22"]
        options += ["--init", "--restart", "unless-stopped", "--user", "0", "--entrypoint", "sh"]
        if (chosen := ",".join(order.machine_as(DockerMachine).gpu_ids)) or order.needs_gpu:
            # The inner quotes keep docker from reading the commas as its own.
            options += ["--gpus", f'"device={chosen}"' if chosen else "all"]
            options += [f"--env={k}={v}" for k, v in containers.GPU_ENVIRONMENT.items()]
        command = [
            "-c",
            _ENTRY_POINT,
            "sh",
            containers.onstart(ssh_keys.load(order.private_key).public),
        ]
        created = _docker("create", *options, offer.id, *command, seconds=order.boot_seconds)
        instance_id = created.strip()[:12]
        try:
            _docker("start", instance_id)
        except CloudError:
            self.destroy(instance_id)
            raise
        return instance_id

    def start(self, instance: Instance) -> None:
        _docker("unpause" if instance.status == "paused" else "start", instance.id)

    def park(self, instance: Instance, keeps_address: bool) -> None:
        _docker("stop", instance.id)

    def switches(self, instance: Instance) -> list[Switch]:
        state = instance.details["State"]
        last = (
            Switch(_moment(state["StartedAt"]), True),
            Switch(_moment(state["FinishedAt"]), False),
        )
        return sorted(switch for switch in last if switch.moment > 0)  # never is in the year 1

    def destroy(self, instance_id: str) -> None:
        _docker("rm", "--force", "--volumes", instance_id)


CLOUD = Docker
