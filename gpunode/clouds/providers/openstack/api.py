"""Calls to one region's services. openstacksdk only logs in and finds them."""

import contextlib
import functools
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from gpunode import web
from gpunode.clouds import pace
from gpunode.clouds.errors import BadKey, CloudError, Gone, InvalidRequest, OutcomeUnknown
from gpunode.clouds.providers.openstack.credentials import Credentials
from gpunode.clouds.providers.openstack.refusals import refusal
from gpunode.clouds.providers.openstack.replies import Collection, Service
from gpunode.common import Json
from gpunode.common.errors import suggestion
from gpunode.common.node_key import Key

T = TypeVar("T")

_TRIES = 3
# Tags in a create request need the first. Selectel's own examples send them at the second.
_OLDEST_NOVA, _NEWEST_NOVA = (2, 52), (2, 72)


class Scope(NamedTuple):
    project: str
    region: str
    regions: list[str]  # all that have servers
    user: str


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    from keystoneauth1 import exceptions
    from openstack.exceptions import SDKException

    try:
        yield
    except web.ProxyProblem as error:
        raise OutcomeUnknown(f"OpenStack cannot be asked: {error}") from None
    except exceptions.HttpError as error:
        body = error.response.text if error.response is not None else error.message
        raise refusal(error.http_status, body) from None
    except (exceptions.ConnectionError, exceptions.DiscoveryFailure) as error:
        said = str(error).split(": HTTP")[0][:300]
        raise OutcomeUnknown(
            f"OpenStack does not answer ({said}); check its address, or try again"
        ) from None
    except (exceptions.ClientException, SDKException, OSError) as error:
        raise BadKey(f"OpenStack cannot be used so ({error}); check the credentials") from None


class Api:
    def __init__(self, credentials: Credentials) -> None:
        from openstack.connection import Connection  # late: it takes a second

        self._config = credentials.for_sdk()
        self._connection = Connection(config=self._config)
        with _translated():
            web.route(self._config.get_session().session)
        self._scope = pace.SingleFlightCache(self._log_in)

    @property
    def scope(self) -> Scope:
        return self._scope.get(float("inf"))

    def _log_in(self) -> Scope:
        with _translated():
            session: Any = self._connection.session
            access = session.auth.get_access(session)
        if not access.project_id:
            raise BadKey("OpenStack's credentials name no project; add one")
        endpoints = access.service_catalog.get_endpoints("compute").get("compute", [])
        regions = sorted({endpoint.get("region") or "" for endpoint in endpoints})
        region = self._config.get_region_name()
        if not region and len(regions) != 1:
            raise InvalidRequest(
                f"OpenStack has the regions {', '.join(regions)}; write one as region"
            )
        if region and region not in regions:
            raise InvalidRequest(f"OpenStack has no region {region}; {suggestion(region, regions)}")
        return Scope(access.project_id, region or regions[0], regions, access.user_id)

    @functools.cached_property
    def _nova_version(self) -> str:
        found = self._connection.compute.get_endpoint_data()
        newest = min(tuple((found and found.max_microversion) or _NEWEST_NOVA), _NEWEST_NOVA)
        if newest < _OLDEST_NOVA:
            raise CloudError("this OpenStack is older than the release Pike; use another cloud")
        return ".".join(map(str, newest))

    def endpoint(self, service: Service) -> str:
        """Returns a service's public URL, since a node is outside the internal network."""
        from keystoneauth1.adapter import Adapter

        with _translated():  # Keystone's own class gives that method another meaning
            found = Adapter.get_endpoint(getattr(self._connection, service), interface="public")
        return str(found).rstrip("/")

    @property
    def trust(self) -> Key:
        """The part of a node's key that has it check the services' certificates as we do."""
        verify = self._config.get_requests_verify_args()[0]
        if isinstance(verify, str):
            with _translated():
                return {"authority": Path(verify).read_text("ascii", "ignore")}
        return {} if verify else {"insecure": True}

    def _request(self, service: Service, method: str, path: str, request: Json) -> Any:
        """Returns the reply, as `requests` or httpx has it."""
        assert self.scope
        with _translated():
            version = {"microversion": self._nova_version} if service == "compute" else {}
            return getattr(self._connection, service).request(path, method, **request, **version)

    def _once(self, service: Service, method: str, path: str, request: Json) -> Json:
        reply = self._request(service, method, path, request)
        if reply.status_code >= 400:
            raise refusal(reply.status_code, reply.text)
        try:
            return dict(reply.json()) if reply.content else {}
        except (TypeError, ValueError):
            if method != "GET":  # some answer a 202 in plain text
                return {}
            raise OutcomeUnknown(f"OpenStack's reply to {path} cannot be read; try again") from None

    def call(self, service: Service, method: str, path: str, **request: Any) -> Json:
        """Makes a request. Unless it is a POST, it is repeated if no clear reply comes."""
        for pause in range(1, 1 if method == "POST" else _TRIES):
            with contextlib.suppress(OutcomeUnknown):
                return self._once(service, method, path, request)
            pace.sleep(pause)
        return self._once(service, method, path, request)

    def get(self, service: Service, path: str, key: str) -> Any:
        return _payload(self.call(service, "GET", path), key)

    def delete(self, service: Service, path: str) -> None:
        with contextlib.suppress(Gone):
            self.call(service, "DELETE", path)

    def one(self, collection: Collection[T], entry_id: str) -> T:
        """Reads one entry, or raises Gone."""
        path, key = f"{collection.path}/{entry_id}", collection.key.removesuffix("s")
        return cast(T, self.get(collection.service, path, key))

    def listed(self, collection: Collection[T], **query: str | int | list[str]) -> list[T]:
        """Reads all pages. Of a link it takes only the query, since proxies make the host wrong."""
        found: list[T] = []
        path, key = collection.path + collection.suffix, collection.key
        while True:
            page = self.call(collection.service, "GET", path, params=query)
            found += (items := _payload(page, key))
            links = (link["href"] for link in page.get(f"{key}_links", []) if link["rel"] == "next")
            if not items or not (following := page.get("next") or next(links, None)):
                return found
            query = {**urllib.parse.parse_qs(urllib.parse.urlsplit(following).query)}


def _payload(reply: Json, key: str) -> Any:
    """Returns a part of a reply. A missing part is an error, and never an empty list."""
    if key not in reply:
        raise OutcomeUnknown(f"OpenStack's reply has no {key}; try again")
    return reply[key]
