"""Vast.ai's API. Its HTTP statuses say little, so errors are read from the body."""

import json
import re
from collections.abc import Collection
from typing import Any

from gpunode.clouds.errors import (
    BadKey,
    CloudError,
    Gone,
    NoMoney,
    NoStock,
    OutcomeUnknown,
    bad_key,
)
from gpunode.clouds.http import Api, Reply
from gpunode.common import Json
from gpunode.spec.providers.vast import API_KEY, VastMachine

_GAPS = {"PUT asks": 4.5, "DELETE instances": 3, "GET instances": 2, "GET list": 1}
_PAGE = 25
_DAY = 86_400


class Row(Reply):
    """What offers and instances share."""

    id: int
    machine_id: int | None = None
    gpu_name: str | None = None
    num_gpus: int | None = None
    gpu_ram: float | None = None
    disk_space: float | None = None
    dph_base: float | None = None
    dph_total: float | None = None
    storage_cost: float | None = None
    min_bid: float | None = None
    geolocation: str | None = None
    end_date: float | None = None


class OfferRow(Row):
    inet_down: float | None = None
    inet_up: float | None = None
    inet_down_cost: float | None = None
    reliability: float | None = None
    reliability2: float | None = None
    verification: str | None = None
    driver_version: str | None = None
    compute_cap: int | None = None  # 890 is 8.9
    gpu_arch: str | None = None
    duration: float | None = None
    rentable: bool | None = None


class InstanceRow(Row):
    label: str | None = None
    actual_status: str | None = None
    intended_status: str | None = None
    cur_state: str | None = None
    status_msg: str | None = None
    image_runtype: str | None = None
    public_ipaddr: str | None = None
    ports: Any = None  # a map in the list; reading one instance may give another form
    ssh_host: str | None = None
    ssh_port: int | None = None
    storage_total_cost: float | None = None
    start_date: float | None = None


class Charge(Reply):
    source: str  # such as instance-4711
    amount: float


class VastApi(Api):
    TITLE = VastMachine.TITLE

    def limit(self, method: str, path: str) -> tuple[str, float]:
        name = f"{method} {'list' if '/v1/' in path else path.split('/')[3]}"
        return name, _GAPS.get(name, 1)

    def refusal(self, status: int, body: Json) -> CloudError | None:
        code = str(body.get("error") or "")
        said = str(body.get("msg") or body.get("detail") or body.get("message") or code or status)
        text = f"{code} {said}".lower()
        if "quota" in text:
            return CloudError(f"Vast.ai's search quota is spent ({said}); it returns at 00:00 UTC")
        if "spend_rate_limit" in text:
            return NoMoney(
                f"Vast.ai limits what a new account may spend ({said}); verify its email address, "
                "then wait some hours or choose a cheaper GPU"
            )
        if status == 429 or (status < 300 and body.get("success") is not False):
            return None
        if re.search("two factor|session expired", text):
            return bad_key(self.TITLE, f"{said}; run vastai tfa login", API_KEY)
        if status == 403 and "not your own" in text:
            return CloudError(f"Vast.ai: {said.rstrip('.')}; use the key of a client's account")
        if status == 401 or (status == 403 and code != "invalid_args") or "auth_error" in text:
            return bad_key(self.TITLE, said, API_KEY)
        if "already associated" in text:
            return None
        if "insufficient_credit" in text:
            return NoMoney(f"Vast.ai: {said}; add credit to the account")
        if body.get("new_contract") or re.search("no_such_ask|resources_unavailable", text):
            refused = NoStock(f"Vast.ai: {said}")
            refused.leftover = str(body.get("new_contract") or "") or None
            return refused
        if code in ("no_such_instance", "not_found"):
            return Gone(f"Vast.ai: {said}")
        return CloudError(f"Vast.ai refuses the request (HTTP {status}): {said}")

    def account(self) -> int:
        return self.parse(int, self.call("GET", "/api/v0/users/current", safe=True), "id")

    def credit(self) -> float:
        return self.parse(float, self.call("GET", "/api/v0/users/current", safe=True), "credit")

    def gpu_names(self) -> list[str]:
        """Lists the GPUs' names, or none if that is refused, since no document promises it."""
        try:
            body = self.call("GET", "/api/v0/gpu_names/unique/", safe=True)
        except (OutcomeUnknown, BadKey):
            raise
        except CloudError:
            return []
        return [name for name in self.parse(list[str | None], body, "gpu_names") if name]

    def search(self, query: Json) -> list[OfferRow]:
        body = self.call("POST", "/api/v0/bundles/", safe=True, json=query)
        return self.parse(list[OfferRow], body, "offers")

    def _pages(self, path: str, key: str, params: Json) -> list[Json]:
        rows: list[Json] = []
        while True:
            body = self.call("GET", path, safe=True, params=params)
            rows += self.parse(list[Json], body, key)
            if not (token := body.get("next_token")):
                return rows
            if token == params.get("after_token"):
                raise OutcomeUnknown(f"Vast.ai's list of {key} does not end; try again")
            params = params | {"after_token": token}

    def instances(self, ids: Collection[str] = ()) -> list[InstanceRow]:
        """Lists all instances, or those with these ids."""
        params = {"limit": _PAGE, "order_by": json.dumps([{"col": "id", "dir": "asc"}])}
        if ids:
            params["select_filters"] = json.dumps({"id": {"in": sorted(map(int, ids))}})
        return self.parse(list[InstanceRow], self._pages("/api/v1/instances/", "instances", params))

    def charges(self, since: float, until: float) -> list[Charge]:
        days = {"gte": int(since - since % _DAY), "lte": int(until)}  # it counts whole days
        filters = json.dumps({"day": days, "type": {"in": ["instance"]}})
        params = {"select_filters": filters, "format": "table", "limit": 100}
        return self.parse(list[Charge], self._pages("/api/v0/charges/", "results", params))

    def instance(self, instance_id: str) -> InstanceRow | None:
        try:
            body = self.call("GET", f"/api/v0/instances/{instance_id}/", safe=True)
        except Gone:
            return None
        found = self.parse(object, body, "instances")
        if found is None or found == []:
            return None
        return self.parse(InstanceRow, found[0] if isinstance(found, list) else found)

    def create(self, offer_id: str, body: Json) -> str:
        reply = self.call("PUT", f"/api/v0/asks/{offer_id}/", safe=False, json=body)
        return str(self.parse(int, reply, "new_contract"))

    def change(self, instance_id: str, **changes: str) -> None:
        self.call("PUT", f"/api/v0/instances/{instance_id}/", safe=True, json=changes)

    def attach_key(self, instance_id: str, key: str) -> None:
        self.call("POST", f"/api/v0/instances/{instance_id}/ssh/", safe=True, json={"ssh_key": key})

    def destroy(self, instance_id: str) -> None:
        self.call("DELETE", f"/api/v0/instances/{instance_id}/", safe=True, json={})
