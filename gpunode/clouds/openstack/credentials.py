"""Finds credentials where pulumi-openstack does, so that both speak to the same project."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic.alias_generators import to_camel

from gpunode.clouds.errors import BadKey, NoKey
from gpunode.errors import suggestion
from gpunode.node import Json

if TYPE_CHECKING:
    from openstack.config import OpenStackConfig
    from openstack.config.cloud_region import CloudRegion


class _Setting(NamedTuple):
    argument: str  # of pulumi_openstack.Provider
    option: str  # of openstacksdk
    variables: tuple[str, ...]


def _plain(name: str) -> _Setting:
    return _Setting(name, name, (f"OS_{name.upper()}",))


_LOGIN = (
    *map(_plain, ("auth_url", "user_id", "password", "domain_id", "domain_name")),
    *(_plain(f"{of}_domain_{by}") for of in ("user", "project") for by in ("id", "name")),
    *(_plain(f"application_credential_{part}") for part in ("id", "name", "secret")),
    _Setting("user_name", "username", ("OS_USERNAME",)),
    _Setting("tenant_id", "project_id", ("OS_TENANT_ID", "OS_PROJECT_ID")),
    _Setting("tenant_name", "project_name", ("OS_TENANT_NAME", "OS_PROJECT_NAME")),
    _Setting("token", "token", ("OS_TOKEN", "OS_AUTH_TOKEN")),
    _Setting("default_domain", "default_domain_id", ("OS_DEFAULT_DOMAIN",)),
)
_TRANSPORT = (
    *map(_plain, ("insecure", "cert", "key")),
    _Setting("cacert_file", "cacert", ("OS_CACERT",)),
    _Setting("endpoint_type", "interface", ("OS_ENDPOINT_TYPE",)),
)
_SECONDS = 60


def _clouds_file(path: str | None) -> "OpenStackConfig":
    from openstack.config import loader

    files = [path, *loader.CONFIG_FILES] if path else None
    return loader.OpenStackConfig(config_files=files, load_envvars=False)


def _login(given: dict[str, str]) -> Json:
    """The kind of login, and those of the values that belong to it."""
    named = {key: given.pop(f"domain_{key}") for key in ("id", "name") if f"domain_{key}" in given}
    usual = named or {"id": given.get("default_domain_id", "default")}
    given.pop("default_domain_id", None)
    for of in ("user", "project"):
        if not any(key.startswith((f"{of}_domain_", f"{of}_id")) for key in given):
            given |= {f"{of}_domain_{key}": value for key, value in usual.items()}
    if "application_credential_secret" in given:
        if "password" in given:  # the plugin would mix the two
            raise BadKey("OpenStack has both a password and an application credential; unset one")
        kind, others = "v3applicationcredential", ["project_", "token"]
    elif "token" in given and "password" not in given:
        kind, others = "v3token", ["user", "application_"]
    else:
        kind, others = "password", ["application_", "token"]
    auth = {key: value for key, value in given.items() if not key.startswith(tuple(others))}
    return {"auth_type": kind, "auth": auth}


@dataclass(frozen=True)
class Credentials:
    cloud: str | None  # its name in clouds.yaml
    region: str | None
    file: str | None
    values: tuple[tuple[_Setting, str], ...] = field(repr=False)
    in_stack: tuple[tuple[str, str], ...] = field(repr=False)  # the provider's arguments

    @classmethod
    def find(
        cls, environment: Mapping[str, str], configured: Callable[[str], str | None], place: Json
    ) -> "Credentials":
        def first(key: str, variable: str) -> str | None:
            return place.get(key) or configured(f"openstack:{key}") or environment.get(variable)

        values, in_stack = {}, {}
        for setting in (*_LOGIN, *_TRANSPORT):
            if written := configured(f"openstack:{to_camel(setting.argument)}"):
                in_stack[setting.argument] = written
            if value := written or next(filter(None, map(environment.get, setting.variables)), ""):
                values[setting] = value
        cloud = first("cloud", "OS_CLOUD") or None
        if not cloud and _plain("auth_url") not in values:
            raise NoKey(
                "OpenStack needs credentials; name an entry of clouds.yaml with the machine's "
                "cloud or OS_CLOUD, or set the OS_ variables or the openstack: keys"
            )
        file = environment.get("OS_CLIENT_CONFIG_FILE") or None
        region = first("region", "OS_REGION_NAME") or None
        return cls(cloud, region, file, tuple(values.items()), tuple(in_stack.items()))

    def for_sdk(self) -> "CloudRegion":
        from keystoneauth1.exceptions import ClientException
        from openstack.config import OpenStackConfig
        from openstack.exceptions import SDKException

        auth = {setting.option: value for setting, value in self.values if setting in _LOGIN}
        options: dict[str, Any] = {s.option: value for s, value in self.values if s in _TRANSPORT}
        if options.pop("insecure", "").lower() in ("1", "true"):
            options["verify"] = False
        options |= {
            "api_timeout": _SECONDS,
            **({"region_name": self.region} if self.region else {}),
        }
        try:
            if self.cloud:
                return self._from_file(self.cloud, auth.get("password"), options)
            config = OpenStackConfig(load_yaml_config=False, load_envvars=False)
            return config.get_one(**_login(auth), **options)
        except (SDKException, ClientException, TypeError, OSError) as error:
            raise BadKey(
                f"OpenStack's credentials cannot be used ({error}); correct them"
            ) from None

    def _from_file(self, name: str, password: str | None, options: Json) -> "CloudRegion":
        config = _clouds_file(self.file)
        if name not in (names := config.get_cloud_names()):
            known = [other for other in names if other != "defaults"]
            where = os.path.basename(self.file or "clouds.yaml")
            fix = suggestion(name, known) if known else "check that it exists and is valid YAML"
            raise BadKey(f"{where} has no cloud {name}; {fix}")
        entry = config.cloud_config["clouds"][name]
        if self.region:  # the SDK would refuse all but those that the entry names
            entry["regions"] = [*entry.get("regions", []), self.region]
        # The file that a console offers lacks the password.
        if password and not entry.get("auth", {}).get("password"):
            options = {**options, "auth": {"password": password}}
        return config.get_one(name, **options)
