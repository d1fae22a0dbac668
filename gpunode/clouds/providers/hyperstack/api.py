"""Hyperstack's API. Most refusals are a 400, and only the message tells them apart."""

import datetime
import itertools
import math
import re
import time
from typing import Any, TypeVar

from pydantic import AliasPath, Field

from gpunode.clouds.errors import (
    CloudError,
    Gone,
    NoMoney,
    NoStock,
    OutcomeUnknown,
    Retryable,
    bad_key,
)
from gpunode.clouds.http import Api, Reply
from gpunode.common import Json
from gpunode.spec.providers.hyperstack import API_KEY, HyperstackMachine

VMS = "/core/virtual-machines"
_BILLS = "/billing/billing/history/virtual-machine"
_PAGE = 100
_GAP = 0.15  # 400 of the 500 requests a minute that an address may make
_NOT_YET = re.compile(
    "currently being|try later|still going on|currently attached|not in .*state|is being",
    re.IGNORECASE,
)


class Named(Reply):
    id: int
    name: str


T = TypeVar("T", bound=Named)


class Environment(Named):
    region: str


class Keypair(Named):
    environment: str = Field(validation_alias=AliasPath("environment", "name"))


class Size(Reply):
    name: str
    cpu: float = 0
    ram: float = 0
    disk: float = 0
    gpu: str | None = None
    gpu_count: int | None = None
    no_hibernation: bool | None = Field(
        None, validation_alias=AliasPath("features", "no_hibernation")
    )


class Link(Reply):
    """An entry of a flavor's list of images, or of an image's list of flavors."""

    flavor_name: str | None = None
    image_name: str | None = None


def _inside(*path: str) -> Any:
    return Field(None, validation_alias=AliasPath(*path))


class Flavor(Size):
    region_name: str
    stock_available: bool
    restriction: str | None = _inside("image_restrictions", "restriction_type")
    images: list[Link] | None = _inside("image_restrictions", "compatible_images")


class Image(Named):
    region_name: str
    restriction: str | None = _inside("flavor_restrictions", "restriction_type")
    flavors: list[Link] | None = _inside("flavor_restrictions", "compatible_flavors")

    @property
    def driver(self) -> str:
        found = re.search(r" R(\d+) CUDA", self.name)
        return found[1] if found else ""


class Price(Reply):
    name: str
    value: float


class SecurityRule(Reply):
    id: int | None = None
    direction: str
    protocol: str | None = None
    remote_ip_prefix: str | None = None
    port_range_min: int | None = None
    port_range_max: int | None = None
    status: str | None = None


class Attachment(Reply):
    status: str = ""
    device: str | None = None
    instance_id: int | None = None
    volume: str | None = Field(None, validation_alias=AliasPath("volume", "name"))
    volume_id: int | None = Field(None, validation_alias=AliasPath("volume", "id"))
    size: int = Field(0, validation_alias=AliasPath("volume", "size"))

    @property
    def is_current(self) -> bool:
        return self.status.upper() != "DETACHED"  # those rows stay


class Vm(Named):
    status: str
    flavor: Size | None = None
    image: str | None = Field(None, validation_alias=AliasPath("image", "name"))
    region: str | None = Field(None, validation_alias=AliasPath("environment", "region"))
    created_at: datetime.datetime | None = None
    fixed_ip: str | None = None
    floating_ip: str | None = None
    labels: list[str] | None = None
    security_rules: list[SecurityRule] | None = None
    volume_attachments: list[Attachment] | None = None


class Volume(Named):
    description: str | None = None
    environment: str = Field(validation_alias=AliasPath("environment", "name"))
    size: int
    status: str
    attachments: list[Attachment] | None = None

    @property
    def is_deleted(self) -> bool:
        return self.status.lower() in ("deleted", "deleteed")  # sic


class Bill(Reply):
    vm: int | None = _inside("attributes", "infrahub_id")
    usd: float | None = _inside("metrics", "incurred_bill")


class HyperstackApi(Api):
    TITLE = HyperstackMachine.TITLE

    def limit(self, method: str, path: str) -> tuple[str, float]:
        return "all", _GAP

    def refusal(self, status: int, body: Json) -> CloudError | None:
        if status == 429 or (status < 300 and body.get("status") is not False):
            return None
        said = f"{body.get('message', f'HTTP {status}')} {body.get('errors', '')}".strip()
        reason = body.get("error_reason")
        if status == 401 or reason == "unauthorized":
            return bad_key(self.TITLE, said, API_KEY)
        if status == 403:
            return CloudError(f"Hyperstack: {said}; give the key's user that permission")
        if status == 402 or "insufficient balance" in said.lower():
            return NoMoney(f"Hyperstack: {said}; add credit to the account")
        if "not enough stock" in said.lower():
            return NoStock(f"Hyperstack: {said}")
        if "compatibility_blocked" in f"{reason} {said}":
            return CloudError(f"Hyperstack: {said}; write another image or flavor")
        if status == 409:
            return Exists(f"Hyperstack: {said}")
        if status == 405:
            return InUse(f"Hyperstack: {said}")
        if reason == "not_found":
            return Gone(f"Hyperstack: {said}")
        if _NOT_YET.search(said):
            return Retryable(f"Hyperstack: {said}")
        return CloudError(f"Hyperstack refuses the request (HTTP {status}): {said}")

    def read(self, path: str, **params: Any) -> Any:
        return self.call("GET", path, safe=True, params=params)

    def post(self, path: str, body: Json) -> Any:
        return self.call("POST", path, safe=False, json=body)

    def delete(self, path: str) -> None:
        self.call("DELETE", path, safe=True)

    def listed(self, shape: type[T], path: str, key: str, search: str = "") -> list[T]:
        """Reads all pages. Their size may be capped, so only one that adds nothing ends a list."""
        found: dict[int, T] = {}
        params = {"pageSize": _PAGE, **({"search": search} if search else {})}
        for page in itertools.count(1):
            body = self.read(path, page=page, **params)
            rows = [self.parse(shape, row) for row in self.parse(list[Json], body, key)]
            is_new = any(row.id not in found for row in rows)
            found |= {row.id: row for row in rows}
            if not is_new or len(rows) < min(body.get("page_size") or _PAGE, 10):
                break
        return list(found.values())

    def bills(self, since: float, until: float) -> list[Bill]:
        """Reads what each VM has cost in that time."""
        start, end = (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(t)) for t in (since, until))
        found: dict[int | None, Bill] = {}
        for page in itertools.count(1):
            body = self.read(_BILLS, start_date=start, end_date=end, page=page, per_page=_PAGE)
            history = self.parse(Json, body, "billing_history_vm")
            rows = self.parse(list[Bill], history, "billing_history")
            is_new = any(row.vm not in found for row in rows)
            found |= {row.vm: row for row in rows}
            if not is_new or page >= ((history.get("pagination") or {}).get("pages") or math.inf):
                break
        return list(found.values())

    def grouped(self, shape: type[Any], body: Any, key: str, inner: str) -> list[Any]:
        groups = self.parse(list[Json], body, key)
        rows = [row for group in groups for row in self.parse(list[Json], group, inner)]
        return [self.parse(shape, row) for row in rows]


class Exists(OutcomeUnknown):
    pass


class InUse(CloudError):
    pass
