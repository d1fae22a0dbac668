"""Lambda's API. A refusal is known by its code, since the texts change."""

import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pydantic import AliasPath, Field

from gpunode.clouds import pace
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
from gpunode.spec.providers.lambda_cloud import API_KEY, LambdaMachine

TERMINATE = "/instance-operations/terminate"
_LAUNCH = "/instance-operations/launch"
_GAP = 1.1  # the limit is about one call a second
_LAUNCH_GAP = 12.5
_SHOW_SECONDS = 20

T = TypeVar("T")


class Named(Reply):
    id: str
    name: str


class InRegion(Named):
    region: str = Field(validation_alias=AliasPath("region", "name"))


class Region(Reply):
    name: str


class InstanceType(Reply):
    name: str
    gpu_description: str = ""
    price_cents_per_hour: int
    architecture: str | None = None
    gpus: int = Field(validation_alias=AliasPath("specs", "gpus"))
    storage_gib: int = Field(validation_alias=AliasPath("specs", "storage_gib"))

    @property
    def is_arm64(self) -> bool:
        """Without the field, NVIDIA's name tells: a G before the GPU's is for its Grace CPU."""
        if self.architecture:
            return self.architecture == "arm64"
        return bool(re.search(r"_g[hb]\d", self.name))


class Stock(Reply):
    instance_type: InstanceType
    regions_with_capacity_available: list[Region]


class Image(Reply):
    family: str
    architecture: str
    region: str = Field(validation_alias=AliasPath("region", "name"))


class Tag(Reply):
    key: str
    value: str


class Vm(Reply):
    """An instance. Its `jupyter_token` and `jupyter_url` open a shell, so they are never read."""

    id: str
    name: str | None = None
    status: str
    ip: str | None = None
    region: str = Field(validation_alias=AliasPath("region", "name"))
    instance_type: InstanceType
    file_system_names: list[str]
    tags: list[Tag] | None = None

    def tag(self, key: str) -> str:
        return next((tag.value for tag in self.tags or [] if tag.key == key), "")


class FirewallRule(Reply):
    protocol: str
    source_network: str
    port_range: tuple[int, int] | None = None


class Ruleset(InRegion):
    rules: list[FirewallRule]
    instance_ids: list[str]


class FileSystem(InRegion):
    mount_point: str
    bytes_used: int | None = None


class Refused(CloudError):
    """Lambda does not take the request as it is. It says the same of a name that is taken."""


class NotFound(CloudError):
    """A 404 that, unlike Gone, says nothing of the thing that was asked for."""


class LambdaApi(Api):
    TITLE = LambdaMachine.TITLE

    def __init__(self, url: str, key: str) -> None:
        # Cloudflare turns some libraries' own names away.
        super().__init__(url, {"Authorization": f"Bearer {key}", "User-Agent": "gpunode"})
        self._launching = threading.Lock()

    def limit(self, method: str, path: str) -> tuple[str, float]:
        return ("launch", _LAUNCH_GAP) if path == _LAUNCH else ("all", _GAP)

    def await_turn(self, name: str, gap: float) -> None:
        super().await_turn(name, gap)
        if name == "launch":  # which is also a call, and whose gap starts only when it is sent
            super().await_turn("all", _GAP)
            self.hold_back(name, gap)

    def refusal(self, status: int, body: Json) -> CloudError | None:
        if status < 300 or status == 429:
            return None
        if status < 400:
            return CloudError("Lambda's API has moved; set LAMBDA_API_URL to its new address")
        error = body.get("error")
        if not isinstance(error, dict) or not (code := str(error.get("code") or "")):
            return OutcomeUnknown(
                f"something in front of Lambda's API answers HTTP {status}; try again"
            )
        said = " ".join(str(error.get("message") or code).split())[:200].rstrip(".")
        match code.rpartition("/")[2]:
            case "invalid-api-key":
                return bad_key(self.TITLE, said, API_KEY)
            case "account-inactive":
                return NoMoney(f"Lambda: {said}; add a valid card, and verify your mail address")
            case "invalid-address":
                return NoMoney(f"Lambda: {said}; correct it in Lambda's console")
            case "quota-exceeded":
                return NoMoney(f"Lambda: {said}; ask Lambda to raise the account's quota")
            case "insufficient-capacity":
                return NoStock(f"Lambda: {said}")
            case "object-does-not-exist":
                return Gone(f"Lambda: {said}")
            case "not-found":
                return NotFound(f"Lambda: {said}; check LAMBDA_API_URL, or try again")
            case "conflict" | "filesystem-in-use" | "firewall-ruleset-in-use":
                return Retryable(f"Lambda: {said}")
            case "internal-error" | "unknown":
                return OutcomeUnknown(f"Lambda fails ({said}); try again")
            case "invalid-parameters" | "duplicate":
                return Refused(f"Lambda refuses the request: {said}")
        return CloudError(f"Lambda refuses the request ({code}): {said}")

    def read(self, shape: type[T], path: str) -> T:
        return self.parse(shape, self.call("GET", path, safe=True), "data")

    def rows(self, shape: type[T], path: str) -> Iterator[T]:
        """Reads a list. It asks for no pages, and follows those that come."""
        params: dict[str, str] = {}
        seen: set[str] = set()
        while True:
            body = self.call("GET", path, safe=True, params=params)
            yield from (self.parse(shape, row) for row in self.parse(list[Json], body, "data"))
            if not (token := str(body.get("page_token") or "")):
                return
            if token in seen:
                raise OutcomeUnknown(f"Lambda's list at {path} has no end; try again")
            seen.add(token)
            params = {"page_token": token}

    def post(self, path: str, body: Json) -> Any:
        return self.call("POST", path, safe=False, json=body)

    def delete(self, path: str) -> None:
        self.call("DELETE", path, safe=True)

    def launch(self, body: Json) -> str:
        with self._launching:
            return self.parse(str, self.post(_LAUNCH, body), "data", "instance_ids", 0)

    def make(self, shape: type[T], path: str, body: Json, look: Callable[[], T | None]) -> T:
        """Makes what `look` has not found. After a lost reply it looks, and never asks blindly."""
        for _ in range(3):
            try:
                return self.parse(shape, self.post(path, body), "data")
            except OutcomeUnknown as error:
                problem = error
            for _ in pace.polls(_SHOW_SECONDS):
                if found := look():
                    return found
        raise problem
