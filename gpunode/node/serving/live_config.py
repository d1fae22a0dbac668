"""Edits the configuration of a Caddy that belongs to another step.

That step may never run in this `up`, because an earlier one fails. A revoked key must be refused
and use must be counted all the same.
"""

from __future__ import annotations

import copy
import json
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from gpunode.common import Json, files
from gpunode.common.host import ENGINE_USER
from gpunode.common.params.gateway import GatewayMemory
from gpunode.common.params.serve import ServeMemory
from gpunode.node import services
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.serving import caddy, proxy
from gpunode.node.system import accounts, processes

GATEWAY = "gateway"  # the name of the service, and of its step

_RELOAD_SECONDS = 10

Change = Callable[[Json], None]


def edit_proxies(job: Job, change: Change) -> None:
    for name in services.manager(job.layout).names():
        if name.startswith("proxy."):
            edit(job, name, change)


def edit_gateway(job: Job, change: Change) -> None:
    edit(job, GATEWAY, change)


def admit_only(keys: list[str], document: Json) -> None:
    """Makes a configuration accept these API keys, and no others."""
    for route in _key_checks(document):
        route["match"] = proxy.demand_key(keys, "")["match"]
    proxy.keep_keys_out_of_the_log(document)


def _key_checks(document: Json) -> Iterator[Json]:
    for server in document["apps"]["http"]["servers"].values():
        for route in server["routes"]:
            if proxy.REVISION_HEADER in route["handle"][0].get("headers", {}):
                yield route


def edit(job: Job, name: str, change: Change) -> None:
    """Changes the configuration of the Caddy called `name`, and makes it take effect."""
    manager, is_gateway = services.manager(job.layout), name == GATEWAY
    path = caddy.configuration_file(manager, name)
    with job.exclusively(f"configuration-{name}"):
        before = files.read_json(path)
        document = copy.deepcopy(before)
        try:
            change(document)
            server = document["apps"]["http"]["servers"]["inner" if is_gateway else "proxy"]
            port = int(server["listen"][0].rpartition(":")[2])
            headers = [route["handle"][0]["headers"] for route in _key_checks(document)]
            revision = headers[0][proxy.REVISION_HEADER][0]
        except (LookupError, TypeError, ValueError):
            return  # it is missing or damaged, so its own step writes it anew
        if document != before:
            revision, checksum = files.fingerprint(document), files.checksum(path)
            for header in headers:
                header[proxy.REVISION_HEADER] = [revision]
            user = accounts.GATEWAY if is_gateway else ENGINE_USER
            manager.write_private(path, json.dumps(document, indent=1), user)
            _tell_its_step(job, name, path, checksum, revision)
        _reload(job, name, port, revision)


def _tell_its_step(job: Job, name: str, path: Path, checksum: str, revision: str) -> None:
    """Updates the owning step's checksum, so that our edit does not show as drift.

    If someone else changed the file before us, the checksum stays, and that does show.
    """
    stored = StepFiles(job.layout, name.replace("proxy.", "serve.", 1))
    memory = cast("ServeMemory | GatewayMemory", stored.read().get("memory", {}))
    watched: dict[str, str] = memory.get("files", {})
    if watched.get(str(path)) == checksum:
        watched |= files.checksums([path])
        if name == GATEWAY:
            stored.amend_memory(GatewayMemory(revision=revision, files=watched))
        else:
            stored.amend_memory(ServeMemory(proxy_revision=revision, files=watched))


def _reload(job: Job, name: str, port: int, revision: str) -> None:
    def is_current() -> bool:
        return proxy.running_revision(port) == revision

    manager = services.manager(job.layout)
    # One that does not run reads the file when it starts.
    if not is_current() and (pid := manager.pid(name)):
        os.kill(pid, signal.SIGUSR1)
        if not processes.wait_until(is_current, _RELOAD_SECONDS):
            manager.restart(job, name)
            processes.wait_until(is_current, _RELOAD_SECONDS)
