"""Vast.ai's client."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from gpunode.clouds import containers, pace
from gpunode.clouds.base import Configured, Instance, Offer, Report, State, Transition
from gpunode.clouds.capabilities import (
    SupportsCharges,
    SupportsPrices,
    SupportsRouterKeys,
    SupportsSelfStop,
    Then,
)
from gpunode.clouds.errors import CloudError, NoStock, no_key
from gpunode.clouds.pricing import expiry
from gpunode.clouds.providers.vast import gpu_names
from gpunode.clouds.providers.vast import offers as vast_offers
from gpunode.clouds.providers.vast.api import InstanceRow, OfferRow, VastApi
from gpunode.common import Json
from gpunode.common.node_key import Call, Key, RouterKey
from gpunode.keys import ssh_keys
from gpunode.node.limits.self_stop import SAVED_KEY
from gpunode.spec.providers.images import DEFAULT_IMAGE
from gpunode.spec.providers.rented import Place
from gpunode.spec.providers.vast import API_KEY, VastMachine
from gpunode.state.rental import Order, Rental

_STATES: dict[str | None, State] = {
    "running": "running",
    "exited": "stopped",
    "stopped": "stopped",
    "frozen": "stopped",
    "offline": "broken",
    "unknown": "broken",
}
_FATAL = re.compile(
    "error response from daemon|failed to pull image|no space left on device|manifest unknown"
    r"|unauthorized|unexpected eof|oci runtime create failed|docker_build\(\) error",
    re.IGNORECASE,
)


def _addresses(row: InstanceRow) -> dict[str, str]:
    found = {}
    bound = (row.ports.get("22/tcp") if isinstance(row.ports, dict) else None) or []
    ports = [str(entry["HostPort"]).strip() for entry in bound if entry and entry.get("HostPort")]
    if ports and row.public_ipaddr:
        host = f"[{row.public_ipaddr}]" if ":" in row.public_ipaddr else row.public_ipaddr
        found["direct"] = f"{host}:{ports[0]}"
    if row.ssh_host and row.ssh_port:
        found["proxy"] = f"{row.ssh_host}:{row.ssh_port + ('jupyter' in (row.image_runtype or ''))}"
    return found


def _transition(row: InstanceRow, state: State, is_parked: bool) -> Transition | None:
    if state == "running":  # its ports lag behind
        return None if row.ports else "starting"
    if row.intended_status == "running":
        return "queued" if row.cur_state in ("stopped", "unloaded") else "starting"
    return "stopping" if row.intended_status == "stopped" and not is_parked else None


def _instance(row: InstanceRow) -> Instance:
    state = _STATES.get(row.actual_status, "starting")
    if state == "starting" and _FATAL.search(row.status_msg or ""):
        state = "broken"
    # One that has crashed, is frozen or waits for its GPU may bill again at any time.
    is_idle = state == "stopped" or (state != "broken" and row.cur_state == "stopped")
    is_parked = is_idle and row.intended_status == "stopped"
    said = " ".join((row.status_msg or "").split())[-200:]
    status = (row.actual_status or "being set up") + (f" ({said})" if said else "")
    if state in ("starting", "running") and row.intended_status in ("stopped", "exited"):
        state, status = "stopped", f"{status}, and meant to stop"  # it will not come up by itself
    host, times = str(row.machine_id or ""), (row.start_date, row.end_date)
    label, addresses = row.label or "", _addresses(row)
    transition = _transition(row, state, is_parked)
    return Instance(
        str(row.id), label, state, status, addresses, host, row, is_parked, *times, transition
    )


def _label(order: Order) -> str:
    return " ".join([order.label, *order.machine.own_labels])


class Vast(SupportsRouterKeys, SupportsPrices, SupportsCharges, SupportsSelfStop, spec=VastMachine):
    TRIES = 4
    IS_MARKETPLACE = True
    SHARES_HOSTS = True
    AFTER_THE_END = "it cannot start again, and its disk may be deleted 48 hours later"
    LAST_RESORTS = ("proxy",)
    RENTS_BESIDE = True

    def __init__(self, url: str, key: str, may_list: bool = True) -> None:
        super().__init__()
        self._api = VastApi(url, {"Authorization": f"Bearer {key}"})
        self._url, self._key, self._may_list = url.rstrip("/"), key, may_list
        self._watched: set[str] = set()
        self._glances = pace.SingleFlightCache(lambda: self._api.instances(self._watched.copy()))
        self._known_gpus = pace.SingleFlightCache(self._api.gpu_names)
        self._searches: dict[str, pace.SingleFlightCache[list[OfferRow]]] = {}

    @staticmethod
    def access(
        environment: Mapping[str, str], configured: Configured, place: Place
    ) -> tuple[str, str]:
        key = environment.get(API_KEY.variable) or configured(API_KEY.name)
        folder = Path(environment.get("XDG_CONFIG_HOME") or Path.home() / ".config", "vastai")
        for path in (
            folder / "vast_tfa_key",
            folder / "vast_api_key",
            Path.home() / ".vast_api_key",
        ):
            with contextlib.suppress(OSError):
                key = key or path.read_text().strip()
        if not key or not key.isascii():
            raise no_key(VastMachine.TITLE, API_KEY)
        return environment.get("VAST_URL") or "https://console.vast.ai", key.strip()

    def find_account(self) -> str:
        return str(self._api.account())

    def list_instances(self) -> list[Instance]:
        return [*map(_instance, self._api.instances())]

    def get(self, instance_id: str) -> Instance | None:
        row = self._api.instance(instance_id)
        return _instance(row) if row else None

    def glance(self, instance_id: str, oldest: float = 0) -> Instance | None:
        """One call of the list serves all nodes, and it alone is sure to have their ports."""
        self._watched.add(instance_id)
        rows = self._glances.get(oldest) if self._may_list else []
        listed = (_instance(row) for row in rows if str(row.id) == instance_id)
        return next(listed, None) or self.get(instance_id)

    def _search(self, query: Json, oldest: float) -> list[OfferRow]:
        search = pace.SingleFlightCache(lambda: self._api.search(query))
        return self._searches.setdefault(json.dumps(query), search).get(oldest)

    def _gpu_names(self, rental: Rental, *more: str) -> list[str]:
        written = rental.machine_as(VastMachine).gpu
        if written and (known := self._known_gpus.get(float("inf"))):
            return gpu_names.resolve(written, [*known, *more])
        return [name for one in written for name in gpu_names.guess(one)]

    def offers(self, rental: Rental, oldest: float = 60) -> list[Offer]:
        names, rows = self._gpu_names(rental), dict[int, OfferRow]()
        narrow = vast_offers.query(rental, names)
        for query in (narrow, vast_offers.widened(narrow)):
            rows |= {row.id: row for row in self._search(query, oldest)}
            found = vast_offers.ranked(rows.values(), rental, names)
            if any(o.id not in self.taken and not expiry.is_near(o.ends) for o in found):
                break
        return found

    def rent(self, offer: Offer, order: Order) -> str:
        machine = order.machine_as(VastMachine)
        body = {
            "client_id": "me",
            "image": machine.image or DEFAULT_IMAGE,
            "disk": machine.disk_gb,
            "runtype": "ssh_direc ssh_proxy",  # sic
            "env": containers.GPU_ENVIRONMENT,
            "onstart": containers.onstart(
                ssh_keys.load(order.private_key).public, keeps_mending=True
            ),
            "label": _label(order),
            "price": offer.details,
            "cancel_unavail": True,
        }
        return self._api.create(offer.id, body)

    def start(self, instance: Instance) -> None:
        try:
            self._api.change(instance.id, state="running")
        except NoStock:
            # The start stays queued, and would begin to bill at some later time.
            self._api.change(instance.id, state="stopped")
            raise
        except CloudError as error:
            if type(error) is CloudError and expiry.has_passed(instance.ends):
                raise NoStock(error.message) from None  # its GPU is as good as taken
            raise

    def park(self, instance: Instance, keeps_address: bool) -> None:
        self._api.change(instance.id, state="stopped")

    def node_key(self, instance_id: str, token: str, then: Then, keeps_address: bool) -> Key:
        probe: Call = {"method": "GET", "url": f"{self._url}/api/v0/instances/{instance_id}/"}
        act: Call = {**probe, "method": "PUT", "body": {"state": "stopped"}}
        if then == "destroy":
            act = {**probe, "method": "DELETE", "body": {}}
        return {
            "title": self.TITLE,
            "variable": containers.KEY_VARIABLE,
            "probe": probe,
            "act": act,
        }

    def router_key(self, instance_id: str, token: str, read: Callable[[str], str]) -> RouterKey:
        """Only the container has its key, since the reply to its creation is never stored."""
        secret = read(SAVED_KEY.as_posix()).strip()
        if not re.fullmatch(r"[!-~]{1,500}", secret):
            raise CloudError(f"the container got no {containers.KEY_VARIABLE}")
        return {"scope": "own", "url": self._url, "secret": secret}

    def account_key(self) -> RouterKey:
        return {"scope": "account", "url": self._url, "secret": self._key}

    @classmethod
    def with_router_key(cls, key: RouterKey) -> Self:
        return cls(key["url"], key["secret"], may_list=key["scope"] == "account")

    def charges(self, since: float, until: float) -> dict[str, float]:
        found: dict[str, float] = {}
        for charge in self._api.charges(since, until):
            instance_id = charge.source.removeprefix("instance-")
            found[instance_id] = found.get(instance_id, 0) + charge.amount
        return found

    def balance(self) -> float:
        return self._api.credit()

    def price_if(self, instance: Instance, rental: Rental, is_parked: bool) -> float:
        row: InstanceRow = instance.details
        return (row.storage_total_cost if is_parked else row.dph_total) or 0

    def destroy(self, instance_id: str) -> None:
        self._api.destroy(instance_id)

    def price(self, instance: Instance) -> float:
        row: InstanceRow = instance.details
        is_parked = row.intended_status == "stopped" and row.storage_total_cost is not None
        return (row.storage_total_cost if is_parked else row.dph_total) or 0

    def _shortfall(self, instance: Instance, rental: Rental) -> str | None:
        row: InstanceRow = instance.details
        # Its own GPU may have left the market, and so the list of names.
        return vast_offers.shortfall(row, rental, self._gpu_names(rental, row.gpu_name or ""))

    def satisfied_keys(self, instance: Instance | None, before: Rental, rental: Rental) -> set[str]:
        if not instance or self._shortfall(instance, rental):
            return set()
        return {"gpu", "gpu_count", "min_vram_gb", "disk_gb"}

    def offer_mismatch(self, instance: Instance, order: Order) -> str | None:
        if self.price(instance) > order.cap + 1e-6:
            return "it costs more than max_usd_per_hour"
        return self._shortfall(instance, order)

    def configure(self, instance: Instance, order: Order, report: Report) -> None:
        # Both ways: this one sometimes has no effect, and Vast later drops what onstart added.
        self._api.attach_key(instance.id, ssh_keys.load(order.private_key).public)
        if instance.label != _label(order):
            self._api.change(instance.id, label=_label(order))

    def drift(self, instance: Instance, order: Order) -> list[str]:
        return [] if instance.carries(order.token) else ["its label was changed"]


CLOUD = Vast
