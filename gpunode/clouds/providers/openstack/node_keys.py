"""Application credentials whose access rules name one server. Their names are stored data."""

import contextlib
import secrets
import urllib.parse

from gpunode.clouds.capabilities import Then
from gpunode.clouds.errors import CloudError, OutcomeUnknown
from gpunode.clouds.providers.openstack.api import Api
from gpunode.common.node_key import Call, Key
from gpunode.common.step_errors import StepError
from gpunode.node.limits import self_stop
from gpunode.state.rental import PREFIX


def _credentials(api: Api) -> str:
    return f"/users/{api.scope.user}/application_credentials"


def _rule(call: Call) -> dict[str, str]:
    path = urllib.parse.urlsplit(call["url"]).path
    return {"service": "compute", "method": call["method"], "path": path}


def _is_let_in(key: Key, call: Call) -> bool:
    try:
        self_stop.send(key, call)
    except self_stop.KeyRefused:
        return False
    except StepError as error:
        raise OutcomeUnknown(f"{error}; try again") from None
    return True


def make(api: Api, server_id: str, token: str, then: Then) -> Key:
    """Makes a credential that can do only `then` to one server."""
    probe: Call = {"method": "GET", "url": f"{api.endpoint('compute')}/servers/{server_id}"}
    act: Call = {"method": "POST", "url": f"{probe['url']}/action", "body": {"shelve": None}}
    if then == "destroy":
        act = {**probe, "method": "DELETE"}
    name = f"{PREFIX}-{token}-{secrets.token_hex(3)}"
    key = restricted(api, name, f"Lets the server {server_id} {then} itself.", [probe, act])
    key["act"] = act
    return key


def restricted(api: Api, name: str, purpose: str, calls: list[Call]) -> Key:
    """Makes a credential for these calls, of which the first only reads, and proves it narrow."""
    servers, probe, secret = (
        f"{api.endpoint('compute')}/servers",
        calls[0],
        secrets.token_urlsafe(48),
    )
    wish = {"name": name, "secret": secret, "access_rules": [*map(_rule, calls)]}
    wish["description"] = purpose
    reply = api.call("identity", "POST", _credentials(api), json={"application_credential": wish})
    if not (made := reply.get("application_credential")):
        raise OutcomeUnknown("OpenStack's reply names no credential; try again")
    proof = {"id": made["id"], "secret": secret}
    identity = {"methods": ["application_credential"], "application_credential": proof}
    login: Call = {"method": "POST", "url": f"{api.endpoint('identity')}/auth/tokens"}
    key: Key = {"title": "OpenStack", "name": name, "probe": probe}
    key.update(api.trust)
    key["login"] = {**login, "body": {"auth": {"identity": identity}}}
    # An old Keystone takes the rules and ignores them, and a Nova that is not set up for them
    # refuses every call.
    if _is_let_in(key, {"method": "GET", "url": f"{servers}?limit=1"}):
        raise CloudError("this OpenStack does not hold a credential to its access rules")
    if not _is_let_in(key, probe):
        raise CloudError("this OpenStack refuses credentials that have access rules")
    return key


def revoke(api: Api, token: str, but: str | None) -> None:
    revoke_named(api, f"{PREFIX}-{token}-", but)


def revoke_named(api: Api, prefix: str, but: str | None) -> None:
    for found in api.get("identity", _credentials(api), "application_credentials"):
        if found["name"].startswith(prefix) and found["name"] != but:
            api.delete("identity", f"{_credentials(api)}/{found['id']}")
            for rule in found.get("access_rules") or []:
                with contextlib.suppress(CloudError):  # its successor may share the rule
                    api.delete("identity", f"/users/{api.scope.user}/access_rules/{rule['id']}")
