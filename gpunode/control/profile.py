"""Holds all that one client needs to use a stack's endpoints. Its file is a stored format."""

import ssl
import tempfile
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gpunode.common import files
from gpunode.common.errors import GpunodeError, suggestion
from gpunode.control.endpoints import Endpoint, Forward
from gpunode.plan.prometheus import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE

FILE, FORMAT = "profile.json", 1
ROUTER_PORT = 18400  # of `gpunode router`, where the stack has no router with a port of its own


def file_of(path: Path) -> Path:
    """Returns a profile's file, given either that or its folder."""
    return path.expanduser() / FILE if path.expanduser().is_dir() else path.expanduser()


class Profile(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)

    format: int = FORMAT
    stack: str
    client: str
    api_key: str = Field(repr=False)
    endpoints: list[Endpoint]
    metrics: list[Forward] = []
    router: Endpoint | None = None  # in a file, only one that runs on a node
    pools: dict[str, list[str]] = {}  # by each name of a pool's endpoint, its models at the router
    is_limited: bool = False  # the router alone admits the client then
    authority: str = ""
    certificate: str = ""
    key: str = Field("", repr=False)
    folder: Path = Field(Path(), exclude=True)  # where its other files belong
    is_operators: bool = Field(False, exclude=True)  # it then has the stack's own logins
    # The operator's endpoints that cannot be used now, each with the reason and the fix.
    parked: list[tuple[Endpoint, str]] = Field([], exclude=True)
    why_none: str = Field("", exclude=True)  # if it has no endpoints because nodes are parked

    @property
    def router_on_a_node(self) -> Endpoint | None:
        return self.router if self.router and self.router.node else None

    @property
    def router_port(self) -> int:
        """Returns the port on which `gpunode router` listens by default."""
        return self.router.local_port if self.router else ROUTER_PORT

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a profile from its file, or from the folder that holds the file."""
        file = file_of(path)
        try:
            profile = cls.model_validate_json(file.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise GpunodeError(f"{file}: {error.strerror}; correct --profile") from None
        except (ValidationError, UnicodeError):
            raise GpunodeError(f"{file} is no profile; make one with gpunode client") from None
        if profile.format > FORMAT:
            raise GpunodeError(f"{file} has format {profile.format}; upgrade gpunode to read it")
        profile.folder = file.parent.absolute()
        return profile

    def write_tls_files(self, folder: Path) -> dict[str, Path]:
        """Writes the certificates and the key that it has, and returns their paths by field."""
        names = {"authority": AUTHORITY_FILE, "certificate": CERTIFICATE_FILE, "key": KEY_FILE}
        paths = {field: folder / name for field, name in names.items() if getattr(self, field)}
        for field, path in paths.items():
            files.write(path, getattr(self, field), 0o600)
        return paths

    def tls(self, endpoint: Endpoint) -> ssl.SSLContext:
        is_public = endpoint.has_public_certificate or not self.authority
        context = ssl.create_default_context(cadata=None if is_public else self.authority)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the authority may be no root
        if self.certificate:
            with tempfile.TemporaryDirectory(prefix="gpunode-") as folder:
                paths = self.write_tls_files(Path(folder))
                context.load_cert_chain(paths["certificate"], paths["key"])
        return context

    def matching(self, name: str | None) -> list[Endpoint]:
        """Returns the endpoints that go by `name`, or all of them. It fails if there is none."""
        if self.is_limited:
            raise GpunodeError(
                f"{self.client} has limits, so only the router admits it; name no endpoint"
            )
        if found := [entry for entry in self.endpoints if name is None or name in entry.names]:
            return found
        if name in self.pools or (name is None and self.pools):
            what = f"{name} is" if name else "all models are"
            raise GpunodeError(f"{what} served through the router alone; start gpunode router")
        self.expect_not_parked(name, None)
        if not (self.endpoints or self.pools):
            raise GpunodeError(self.why_none or "the stack serves nothing yet; see gpunode status")
        known = [*(other for endpoint in self.endpoints for other in endpoint.names), *self.pools]
        raise GpunodeError(f"no endpoint {name} is served; {suggestion(str(name), known)}")

    def is_pooled(self, model: str | None) -> bool:
        return any(model in models for models in self.pools.values())

    def expect_not_parked(self, name: str | None, model: str | None) -> None:
        """Fails if only parked nodes go by this name and have this model, outside a pool."""

        def fits(one: Endpoint) -> bool:
            return name in (None, *one.names) and model in (None, *one.models)

        is_woken = self.is_pooled(model) if model else bool(self.pools)
        if any(map(fits, self.endpoints)) or (is_woken and (name is None or name in self.pools)):
            return
        if why := next((why for one, why in self.parked if fits(one)), None):
            raise GpunodeError(why)

    def choices(self, name: str | None, model: str | None) -> list[Endpoint]:
        """Returns the router unless an endpoint is named, or else one engine on each of its nodes.

        A pool's name also leads to the router. The nodes that the last `up` reached come first.
        """
        if not self.is_limited:
            self.expect_not_parked(name, model)
        if self.router and name is None:
            return [self.router]
        is_direct = any(
            name in one.names and model in (None, *one.models) for one in self.endpoints
        )
        if self.router and name in self.pools and not is_direct:
            return [self.router.model_copy(update={"models": self.pools[name]})]
        found = self.matching(name)
        # A model that was put there by hand is not in the state, and may still be asked for.
        found = [endpoint for endpoint in found if model in endpoint.models] or found
        if len(choices := dict.fromkeys(endpoint.names[0] for endpoint in found)) > 1:
            raise GpunodeError(f"several endpoints fit; name one of: {', '.join(choices)}")
        return sorted(found, key=lambda endpoint: endpoint.had_a_problem)

    def choose(self, name: str | None, model: str | None) -> Endpoint:
        return self.choices(name, model)[0]
