"""`gpunode audit`."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpunode import clouds
from gpunode.cli import terminal
from gpunode.cli.project import Project
from gpunode.clouds import removal
from gpunode.clouds.base import Cloud
from gpunode.clouds.errors import CloudError, NoKey
from gpunode.errors import GpunodeError, suggestion
from gpunode.plan.rental import dollars
from gpunode.spec.base import match


@dataclass(frozen=True)
class Item:
    id: str
    label: str
    status: str
    usd_per_hour: float
    stack: str | None  # whose state knows it


@dataclass
class _Knowledge:
    keys: dict[str, str] = field(default_factory=dict)
    stacks: dict[str, str] = field(default_factory=dict)  # by a claim's token or a volume's name

    def key(self, name: str) -> str | None:
        return self.keys.get(match(f"gpunode:{name}", self.keys) or "")


class _Printer:
    def progress(self, text: str) -> None:
        print(text, file=sys.stderr)

    note = warn = progress


def _knowledge(stack: str | None) -> _Knowledge:
    known = _Knowledge()
    try:
        project = Project(stack)
        with contextlib.suppress(GpunodeError):  # no stack is selected, or its state is lost
            known.keys = {key: entry.get("value") for key, entry in project.config().items()}
        for name, resources in project.all_resources().items():
            for resource in resources:
                kind = resource["type"].rpartition("/gpunode:")[2]
                if key := {"Claim": "token", "Volume": "name"}.get(kind):
                    known.stacks[resource["outputs"][key]] = name
    except GpunodeError as error:
        print(f"warning: no state was read: {error}", file=sys.stderr)
    return known


def _items(provider: str, cloud: Cloud, known: _Knowledge) -> Iterator[Item]:
    disks = cloud.disks()
    for instance in cloud.instances():
        assert instance.mark
        # Its volumes have lines of their own.
        price = cloud.price(instance) - sum(
            d.usd_per_hour for d in disks if d.attached_to == instance.id
        )
        stack = known.stacks.get(instance.mark.token)
        yield Item(
            f"{provider}:{instance.id}", instance.label, instance.status, round(price, 6), stack
        )
    for disk in disks:
        status = (
            f"{disk.size_gb} GB, {f'on {disk.attached_to}' if disk.attached_to else 'not attached'}"
        )
        price, stack = round(disk.usd_per_hour, 6), known.stacks.get(disk.name)
        yield Item(f"{provider}:volume:{disk.id}", disk.name, status, price, stack)


def _print(items: list[Item]) -> None:
    rows = [
        (item.id, item.label, item.status, dollars(item.usd_per_hour), item.stack or "UNKNOWN")
        for item in items
    ]
    terminal.print_table(("ID", "LABEL", "STATUS", "AN HOUR", "STACK"), rows)
    print(f"\n{dollars(sum(item.usd_per_hour for item in items))} an hour in all.")
    if not all(item.stack for item in items):
        print("UNKNOWN is in no stack of this project and backend. It may be someone else's.")


def _delete(ids: list[str], items: list[Item], known: _Knowledge, yes: bool) -> None:
    listed = {item.id: item for item in items}
    for wanted in ids:
        if wanted not in listed:
            raise GpunodeError(f"{wanted} is not listed; {suggestion(wanted, listed)}")
        if stack := listed[wanted].stack:
            raise GpunodeError(f"{wanted} belongs to the stack {stack}; use pulumi destroy")
    if not yes:
        _print([listed[wanted] for wanted in ids])
        terminal.confirm("Delete these, with all data on them?")
    for wanted in sorted(set(ids), key=lambda name: ":volume:" in name):
        cloud, own_id = clouds.connect(wanted.split(":")[0], known.key), wanted.split(":")[-1]
        if ":volume:" in wanted:
            cloud.delete_disk(own_id, _Printer())
        else:
            removal.destroy(cloud, own_id, _Printer())
        print(f"Deleted {wanted}.")


def run(stack: str | None, delete: list[str], yes: bool, as_json: bool) -> None:
    known, items, failures, keyless = _knowledge(stack), list[Item](), [], []
    for provider in clouds.BILLING_PROVIDERS:
        try:
            items += _items(provider, clouds.connect(provider, known.key), known)
        except NoKey as error:
            keyless.append(error.message)
        except CloudError as error:
            failures.append(error.message)
    if len(keyless) == len(clouds.BILLING_PROVIDERS):
        raise GpunodeError("\n".join(keyless))
    if delete:
        _delete(delete, items, known, yes)
    elif as_json:
        print(json.dumps(items, default=dataclasses.asdict, indent=2))
    else:
        _print(items)
        for text in keyless:
            print(f"Not asked: {text}")
    if failures:
        raise GpunodeError("\n".join(failures))
