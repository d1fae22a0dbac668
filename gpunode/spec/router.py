"""The router, and the clients with the limits that it enforces."""

import datetime
import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from gpunode.common.errors import suggestion
from gpunode.spec.base import Section, is_blank
from gpunode.spec.machines import provider_named
from gpunode.spec.providers import registry
from gpunode.spec.values import (
    Duration,
    Line,
    Name,
    Port,
    Whole,
    Word,
    at_most,
    by_commas,
    distinct,
    listed,
    matching,
)

Positive = Annotated[Whole, Field(ge=1, le=10**15)]
ClientName = Annotated[
    Word,
    matching(
        r"[A-Za-z0-9][\w.+@-]{0,62}",
        "a client is an e-mail address, or a name of up to 63 letters, digits, dots, hyphens and "
        "underscores that starts with a letter or digit",
    ),
]


def _moment(value: Any) -> datetime.datetime:
    # Pulumi hands a date without quotes over as in `2027-03-01 00:00:00 +0000 UTC`.
    text = re.sub(r" ([+-]\d{4}) \S+$", r"\1", str(value).strip())
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{value!r} is no date; write one such as 2027-03-01") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)


Moment = Annotated[
    datetime.datetime,
    BeforeValidator(_moment),
    WithJsonSchema({"type": "string", "format": "date"}),
]


class Client(Section):
    """One client's limits. They need `gpunode:router`, which alone admits a client that has any."""

    NEVER_BLANK: ClassVar = {
        "requests_per_minute": "60",
        "concurrent": "4",
        "tokens_per_day": "2000000",
        "models": "[coder]",
        "expires": "2027-03-01",
    }

    requests_per_minute: Positive | None = None
    """How many requests it may start within any 60 seconds."""
    concurrent: Positive | None = None
    """How many of its requests may run or wait at once."""
    tokens_per_day: Positive | None = None
    """How many input and output tokens it may use in a day, which ends at midnight UTC."""
    models: (
        Annotated[
            list[Line], Field(min_length=1), listed(Line, by_commas), AfterValidator(distinct)
        ]
        | None
    ) = None
    """The models that it may use; all by default."""
    expires: Moment | None = None
    """When its key stops working. A date such as `2027-03-01` means the start of that day, in
    UTC. You can add a time and an offset, as in `2027-03-01T18:00+01:00`."""

    @property
    def has_limits(self) -> bool:
        return any(value is not None for value in vars(self).values())


def _by_name(value: Any) -> Any:
    """Turns a list of names, some of which may have limits under them, into one mapping."""
    if isinstance(value, dict):
        return value
    entries = by_commas(value) if isinstance(value, str) else value
    found: dict[str, Any] = {}
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        if is_blank(entry):
            continue
        written = str(entry).lower() if isinstance(entry, bool) else str(entry).strip()
        for name, limits in (entry if isinstance(entry, dict) else {written: {}}).items():
            if found.setdefault(name, limits) != limits:
                raise ValueError(f"has {name} twice, with different limits; remove one")
    return found


MOST_CLIENTS = 1_000
Clients = Annotated[
    dict[ClientName, Client],
    Field(min_length=1),
    at_most(
        MOST_CLIENTS, "clients", "let a team share one, or put a gateway such as LiteLLM in front"
    ),
    BeforeValidator(
        _by_name, json_schema_input_type=dict[ClientName, Client | None] | list[ClientName] | str
    ),
]


def _cloud(name: str) -> str:
    known = [provider for provider, spec in registry.specs().items() if spec.API_KEY]
    if not (provider := provider_named(name)):
        raise ValueError(f"{name!r} is no cloud; {suggestion(name, known)}")
    if provider not in known:
        raise ValueError(f"{provider} has no key to a whole account; remove it")
    return provider


Cloud = Annotated[Word, AfterValidator(_cloud)]


class Router(Section):
    """One URL for the whole stack; see [the router](router.md). `{}` is enough."""

    SHORT_FOR = "runs_on"
    NEVER_BLANK: ClassVar = {"runs_on": "edge"}

    runs_on: Name | None = None
    """A group of one node, on which the router runs as a service. Without it, you run
    `gpunode router` in the project."""
    hold: Duration = Field("10m", validate_default=True)
    """How long a request may wait for a node."""
    port: Port | None = None
    """The port of the router's URL on your machine, if that URL is on loopback. By default it is
    a fixed port from 20000 to 29999."""
    account_keys: Annotated[list[Cloud], listed(Cloud, by_commas), AfterValidator(distinct)] = []
    """The clouds whose key to the whole account may be put on the node of `runs_on`. The router
    needs that to wake a group on Hyperstack, which has no narrower key."""


def _switch(value: Any) -> Any:
    word = str(value).strip().lower()
    return {} if word in ("true", "yes") else None if word in ("false", "no") else value


RouterEntry = Annotated[
    Router | None, BeforeValidator(_switch, json_schema_input_type=Router | bool | str)
]
