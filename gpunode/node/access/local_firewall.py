"""Keeps the node's other users from its engines, which trust whoever connects.

An engine's helper processes listen at random ports, so the rule goes by user: what the engines'
user serves answers only root, that user and the agents. The proxies' own ports are the exception.
"""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from gpunode.common import files
from gpunode.common.host import ENGINE_USER
from gpunode.common.step_errors import StepError, Stopped
from gpunode.node import services
from gpunode.node.access.base_job import BaseJob
from gpunode.node.job.context import Job
from gpunode.node.serving import proxy
from gpunode.node.system import accounts, packages
from gpunode.node.system.nftables import Table

_STRANGER = "0x20000000"  # a bit of a connection's mark


def _table(job: Job) -> Table:
    return Table(job, "loopback", "gpunode_loopback")


def _memory(job: Job) -> Path:
    """Returns the file that lists the rules. Each engine's step changes them, so no record can."""
    return job.layout.state / "loopback.json"


def is_in_place(job: Job) -> bool:
    return job.layout.kind == "systemd" and _memory(job).exists()


def _listed(numbers: set[int]) -> str:
    return f"{{ {', '.join(map(str, sorted(numbers)))} }}"


def chains(engine: int, trusted: set[int], proxies: dict[int, int | None]) -> str:
    """Returns the rules for the user id `engine`, which the ids in `trusted` may reach.

    `proxies` maps the port of each proxy to that of its engine.
    """
    stranger = f'oifname "lo" meta skuid != {_listed({0, engine, *trusted})}'
    rules = ["type filter hook output priority 0"]
    if behind := set(filter(None, proxies.values())) - proxies.keys():  # refused at once
        place = f"ip daddr 127.0.0.1 tcp dport {_listed(behind)}"
        rules += [f"{stranger} {place} tcp flags syn reject with tcp reset"]
    rules += [f"{stranger} tcp flags & (syn | ack) == syn ct mark set ct mark | {_STRANGER}"]
    if proxies:
        rules += [f"ip saddr 127.0.0.1 tcp sport {_listed(set(proxies))} accept"]
    rules += [f"meta skuid {engine} ct direction reply ct mark & {_STRANGER} != 0 drop"]
    # llama.cpp fetches any image that a request names, and a cloud has its metadata there.
    for link_local in ("ip daddr 169.254.0.0/16", "ip6 daddr fe80::/10"):
        rules += [f"meta skuid {engine} ct direction original {link_local} tcp dport != 53 reject"]
    return "    chain local {\n" + "".join(f"        {rule}\n" for rule in rules) + "    }\n"


def _wanted(job: Job) -> str:
    """Returns the rules for the proxies that exist. After a failed `up` the plan names others."""
    manager = services.manager(job.layout)
    names = [name for name in manager.names() if name.startswith("proxy.")]
    proxies: dict[int, int | None] = {}
    for name in names:
        with contextlib.suppress(LookupError, TypeError, ValueError):  # its own step mends the file
            proxies.update([proxy.ports_of(files.read_json(manager.folder(name) / proxy.FILE))])
    engine, agent = accounts.find(ENGINE_USER), accounts.find(accounts.AGENT)
    assert engine
    return chains(engine.pw_uid, {agent.pw_uid} if agent else set(), proxies)


def _keep(job: Job) -> None:
    with job.exclusively("loopback-guard"):
        table, wanted, known = _table(job), _wanted(job), files.read_json(_memory(job))
        if known.get("chains") != wanted or not table.is_as_left(known["loaded"]):
            files.write_json(_memory(job), {"chains": wanted, "loaded": table.keep(wanted)})


def refresh(job: Job) -> None:
    """Brings the rules up to date after a proxy has come, gone or moved."""
    if is_in_place(job):
        _keep(job)


def check(job: BaseJob) -> list[str]:
    if is_in_place(job):
        is_kept = _table(job).is_as_left(files.read_json(_memory(job)).get("loaded", "?"))
        return [] if is_kept else ["the rules that keep other users from the engines were changed"]
    is_wanted = job.params.get("engines") and job.layout.kind == "systemd"
    if is_wanted and packages.can_install(job) and not shutil.which("nft"):
        return ["nftables, which keeps other users from the engines, is not installed"]
    return []


def apply(job: BaseJob) -> None:
    """Loads the rules. They stay when the last engine leaves, since it runs until the `up` ends."""
    access = job.params.get("engines")
    if job.layout.kind != "systemd" or not (access or is_in_place(job)):
        return
    if access and access["agents"]:
        accounts.ensure(job, accounts.AGENT)
    try:
        _keep(job)
    except StepError as error:
        if isinstance(error, Stopped) or is_in_place(job):
            raise
        _table(job).remove()
        job.warn(
            f"nftables cannot keep this host's other users from the engines: {error}. "
            "Each gets a key or a socket instead, but Ollama has neither"
        )
