"""Nova's servers: their states, and the requests that make and wake them."""

import base64
import datetime
import json
import re
from typing import NotRequired, TypedDict, cast

from gpunode.clouds import pace
from gpunode.clouds.base import Instance, State, epoch
from gpunode.clouds.capabilities import Switch
from gpunode.clouds.errors import CloudError, NoStock, OutcomeUnknown
from gpunode.clouds.lifecycle import first_login
from gpunode.clouds.providers.openstack import replies
from gpunode.clouds.providers.openstack.api import Api
from gpunode.clouds.providers.openstack.replies import Flavor, Server
from gpunode.keys import ssh_keys
from gpunode.spec.providers.openstack import OpenStackMachine
from gpunode.state.rental import PREFIX, Order

USER = "gpuadmin"  # images differ in their own user, so cloud-init adds this one
PREEMPTIBLE = "preemptible"
PRICE, LABELS = f"{PREFIX}_usd_per_hour", f"{PREFIX}_labels"
SHELVED = ("SHELVED", "SHELVED_OFFLOADED", "EXPIRED")  # the last is Selectel's, when preempted

_WAKING = {
    **dict.fromkeys(SHELVED, "unshelve"),
    "SHUTOFF": "os-start",
    "PAUSED": "unpause",
    "SUSPENDED": "resume",
}
_RUNNING = ("ACTIVE", "MIGRATING", "PASSWORD", "VERIFY_RESIZE")
_RUNS = {"create": True, "unshelve": True, "shelve": False}  # after each of these actions
_NO_CAPACITY = re.compile(r"No valid host|Insufficient compute resources", re.IGNORECASE)
_SCHEDULING_SECONDS = 50
_RELEASE_SECONDS = 600


class Attached(TypedDict):
    """The ids of what the components have made for a server."""

    port: str
    boot: str
    data: NotRequired[str]


class Settings(TypedDict):
    address: str
    key_name: str


def attached(order: Order) -> Attached:
    return cast(Attached, order.attached)


def settings(order: Order) -> Settings:
    return cast(Settings, order.settings)


def _task(server: Server) -> str | None:
    return server.get("OS-EXT-STS:task_state")


def _state(server: Server) -> State:
    status = server["status"]
    if _task(server) in ("deleting", "soft-deleting") or status == "SOFT_DELETED":
        return "deleting"
    if status == "ERROR":
        return "broken"
    if status in _WAKING and not _task(server):
        return "stopped"
    is_leaving = (_task(server) or "").startswith(("shelving", "powering-off"))
    return "running" if status in _RUNNING and not is_leaving else "starting"


def instance(server: Server) -> Instance:
    status = server["status"]
    if status == "ERROR":
        reason = " ".join(server.get("fault", {}).get("message", "").split())[:300].rstrip(".")
        status += f" ({reason or 'Nova gives no reason'})"
    state = _state(server)
    is_parked = state == "stopped" and status in SHELVED  # one that is only off bills in full
    created = epoch(datetime.datetime.fromisoformat(server["created"]))
    return Instance(server["id"], server["name"], state, status, {}, "", server, is_parked, created)


def details(found: Instance) -> Server:
    return cast(Server, found.details)


def get(api: Api, server_id: str) -> Instance:
    return instance(api.one(replies.SERVERS, server_id))


def act(api: Api, server_id: str, action: str) -> None:
    api.call("compute", "POST", f"/servers/{server_id}/action", json={action: None})


def volume_ids(order: Order) -> list[str]:
    parts = attached(order)
    return [volume_id for volume_id in (parts["boot"], parts.get("data")) if volume_id]


def tags(order: Order) -> list[str]:
    return [PREFIX, *([PREEMPTIBLE] if order.machine.is_spot else []), *order.machine.own_labels]


def metadata(order: Order) -> dict[str, str]:
    return {
        f"{PREFIX}_node": f"{order.project}/{order.stack}/{order.node}"[:255],
        PRICE: str(order.machine_as(OpenStackMachine).usd_per_hour or 0),
        LABELS: ",".join(order.machine.own_labels),
    }


def _user_data(order: Order) -> str:
    config = {**order.cloud_config, **first_login.planting(order)}
    if not order.machine.login_user:
        account = {
            "name": USER,
            "shell": "/bin/bash",
            "sudo": "ALL=(ALL) NOPASSWD:ALL",
            "ssh_authorized_keys": [ssh_keys.load(order.private_key).public],
        }
        config["users"] = [*config.get("users", ["default"]), account]
    return base64.b64encode(f"#cloud-config\n{json.dumps(config)}\n".encode()).decode()


def _await_release(api: Api, order: Order) -> None:
    """Waits for the port and the volumes, which a deleted server lets go of a little later."""
    for _ in pace.polls(_RELEASE_SECONDS):
        port = api.one(replies.PORTS, attached(order)["port"])
        disks = [api.one(replies.VOLUMES, i) for i in volume_ids(order)]
        busy = [
            f"the volume {d['id']} is {d['status']}" for d in disks if d["status"] != "available"
        ]
        busy += [f"the port is on the server {port['device_id']}"] if port["device_id"] else []
        if not busy:
            return
    raise CloudError(f"{' and '.join(busy)}; free that in the cloud's console")


def create(api: Api, order: Order, flavor: Flavor, zone: str | None) -> str:
    _await_release(api, order)
    disks = [
        {
            "uuid": volume_id,
            "source_type": "volume",
            "destination_type": "volume",
            "boot_index": -1 if index else 0,
            "delete_on_termination": False,
        }
        for index, volume_id in enumerate(volume_ids(order))
    ]
    body = {
        "name": order.short_label,
        "flavorRef": flavor["id"],
        "networks": [{"port": attached(order)["port"]}],
        "block_device_mapping_v2": disks,
        "key_name": settings(order)["key_name"],
        "user_data": _user_data(order),
        "tags": tags(order),
        "metadata": metadata(order),
        **({"availability_zone": zone} if zone else {}),
    }
    if "server" not in (reply := api.call("compute", "POST", "/servers", json={"server": body})):
        raise OutcomeUnknown("OpenStack's reply names no server; try again")
    server_id: str = reply["server"]["id"]
    # Nova accepts a server first, and only then looks for room.
    for _ in pace.polls(_SCHEDULING_SECONDS):
        found = get(api, server_id)
        if found.state == "broken" and _NO_CAPACITY.search(found.status):
            error = NoStock(f"OpenStack has no capacity for {flavor['name']}: {found.status}")
            error.leftover = server_id
            raise error
        if found.state != "starting" or _task(details(found)) not in (None, "scheduling"):
            break
    return server_id


def wake(api: Api, server: Instance) -> None:
    action = _WAKING[details(server)["status"]]
    act(api, server.id, action)
    # Without capacity Nova accepts, records no fault, and leaves the server as it was.
    for _ in pace.polls(
        _SCHEDULING_SECONDS if action == "unshelve" else 0, pace.QUICK_POLL_SECONDS
    ):
        found = get(api, server.id)
        if found.state == "stopped" and action == "unshelve" and _has_failed(api, server.id):
            raise NoStock(f"OpenStack has no capacity to resume it, so it stays {found.status}")
        if found.state != "stopped" and _task(details(found)) != "unshelving":
            return


def _actions(api: Api, server_id: str) -> list[replies.Action]:
    """Lists what was asked of a server, the newest first."""
    found = api.get("compute", f"/servers/{server_id}/os-instance-actions", "instanceActions")
    return cast(list[replies.Action], found)


def switches(api: Api, server_id: str) -> list[Switch]:
    return [
        Switch(epoch(datetime.datetime.fromisoformat(done["start_time"])), _RUNS[done["action"]])
        for done in reversed(_actions(api, server_id))
        if done["action"] in _RUNS and not done["message"]
    ]


def _has_failed(api: Api, server_id: str) -> bool:
    actions = _actions(api, server_id)
    return bool(actions and actions[0]["action"] == "unshelve" and actions[0]["message"])
