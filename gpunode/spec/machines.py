"""The kinds of machine. Each says which nodes a group has, and how they differ from the group."""

import functools
import operator
from collections.abc import Callable, Mapping
from types import GenericAlias
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from gpunode.common.errors import suggestion
from gpunode.spec.addresses import Address, parse_destination
from gpunode.spec.base import Section, is_blank, match
from gpunode.spec.hosts import Host, HostEntry, SshOptions, numbered
from gpunode.spec.providers import registry
from gpunode.spec.providers.rented import RentedMachine
from gpunode.spec.values import Name, by_commas, one_of

MOST_ENTRIES = 20


def _named_hosts(value: Any) -> Any:
    """Hosts in a list are named after their addresses, since names must not follow positions."""
    if isinstance(value, str):
        value = by_commas(value)
    if not isinstance(value, list):
        return value
    named = {}
    for address in TypeAdapter(list[Address]).validate_python(value):
        if (name := parse_destination(address).host) in named:
            raise ValueError(f"lists {name} twice; write a mapping from names to addresses")
        named[name] = address
    return named


class LocalMachine(Section):
    """This machine, through a private sshd on loopback. All files are under `.gpunode/`."""

    ON_THIS_MACHINE: ClassVar[bool] = True
    IS_ON_LOOPBACK: ClassVar[bool] = True
    HAS_OWN_KERNEL: ClassVar[bool] = False

    provider: Annotated[Literal["local"], one_of("local")]

    def nodes(self, group: str, count: int | None) -> dict[str, Host]:
        return numbered(group, count, Host(sudo=False))


class SshMachine(SshOptions):
    """Hosts that you own. They keep their models after `destroy`."""

    ON_THIS_MACHINE: ClassVar[bool] = False
    IS_ON_LOOPBACK: ClassVar[bool] = False
    HAS_OWN_KERNEL: ClassVar[bool] = True

    provider: Annotated[Literal["ssh"], one_of("ssh")]
    hosts: Annotated[
        dict[Name, HostEntry],
        Field(min_length=1),
        BeforeValidator(
            _named_hosts, json_schema_input_type=dict[Name, HostEntry] | list[str] | str
        ),
    ]
    """Each node's name and its host. In a list, a node is named after its address."""

    def nodes(self, group: str, count: int | None) -> dict[str, Host]:
        if count not in (None, len(self.hosts)):
            raise ValueError(f"is {count}, but hosts names {len(self.hosts)}; remove count")
        shared = {key: getattr(self, key) for key in SshOptions.model_fields}
        return {
            name: host.model_copy(
                update={
                    key: value
                    for key, value in {**shared, "address": name}.items()
                    if getattr(host, key) is None
                }
            )
            for name, host in self.hosts.items()
        }


AnyMachine = LocalMachine | SshMachine | RentedMachine


def kinds() -> dict[str, type[AnyMachine]]:
    """Returns the model of each provider's keys."""
    return {"local": LocalMachine, "ssh": SshMachine, **registry.specs()}


def names_where(condition: Callable[[type[AnyMachine]], bool]) -> str:
    """Names, for a message, the providers whose models meet a condition."""
    return registry.either([name for name, kind in kinds().items() if condition(kind)])


def provider_named(written: object) -> str | None:
    """Returns the provider that is meant, in whichever spelling."""
    others = (name for name, spec in registry.specs().items() if match(written, spec.SPELLINGS))
    return match(written, registry.provider_names()) or next(others, None)


def _machine(value: Any) -> Any:
    if isinstance(value, str):
        value = {"provider": value}
    if not isinstance(value, dict):
        if isinstance(value, AnyMachine):
            return value
        raise ValueError("must be a mapping, as in {provider: local}")
    written = next((value[key] for key in value if match(key, ["provider"])), None)
    known = kinds()
    if is_blank(written):
        raise ValueError(f"has no provider; add one of: {', '.join(known)}")
    if not (provider := provider_named(written)):
        raise ValueError(
            f"the provider {written!r} is not known; {suggestion(str(written), known)}"
        )
    return known[provider].model_validate(value)


def _written_forms(models: Mapping[str, type[AnyMachine]]) -> Any:
    """Returns the JSON Schema's type: any model, or the name of one that needs no other key."""
    complete = tuple(
        name
        for name, kind in models.items()
        if sum(field.is_required() for field in kind.model_fields.values()) == 1
    )
    return functools.reduce(operator.or_, models.values()) | Literal[complete]


def _entry(value: Any) -> Any:
    if not isinstance(machine := _machine(value), RentedMachine):
        raise ValueError(f"{machine.provider} is not rented, so it cannot be in a list; remove it")
    return machine


def _entries(value: Any) -> Any:
    if not isinstance(value, list):
        return [_machine(value)]
    if not 0 < len(value) <= MOST_ENTRIES:
        raise ValueError(f"has {len(value)} entries; write 1 to {MOST_ENTRIES}")
    each = BeforeValidator(_entry if value[1:] else _machine)  # a list of one is a mapping
    entries = TypeAdapter(list[Annotated[Any, each]]).validate_python(value)
    for index, entry in enumerate(entries[:-1]):
        if entry.PLUGIN:
            raise ValueError(
                f"has {entry.provider} as entry {index}, but {entry.TITLE} tells no stock, so no "
                "entry after it would be tried; move it to the end"
            )
    return entries


_WRITTEN_FORMS = _written_forms(kinds()) | GenericAlias(list, _written_forms(registry.specs()))
Machines = Annotated[
    list[AnyMachine], BeforeValidator(_entries, json_schema_input_type=_WRITTEN_FORMS)
]
