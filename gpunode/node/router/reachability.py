"""Finds the nodes whose SSH the router cannot reach.

A refused login or a closed proxy is no such fault, since that node's steps may still be running.
"""

from __future__ import annotations

import time
import urllib.parse
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from gpunode.node.job.context import Job
from gpunode.node.router import running, table
from gpunode.node.system import reach

_SECONDS = 15  # a cloud's firewall may be opening for us at this moment


def _problem(login: Mapping[str, object]) -> str | None:
    first_hop = str(login.get("jump") or login["address"]).partition(",")[0]
    try:
        place = urllib.parse.urlsplit(f"//{first_hop.removeprefix('ssh://')}")
        host, port = str(place.hostname), place.port or 22
    except ValueError:
        return f"{first_hop} is no address"
    problem = reach.look_at(host, port, has_tls=False).get("unreachable")
    return problem and f"port {port} of {host}: {problem}"


def _problems(logins: dict[str, Mapping[str, object]]) -> dict[str, str]:
    with ThreadPoolExecutor(32) as pool:
        found = zip(logins, pool.map(_problem, logins.values()))
    return {node: problem for node, problem in found if problem}


def warn(job: Job, port: int) -> None:
    logins = {
        replica["node"]: replica["login"]
        for replica, seen in running.replicas(job.layout, port)
        if seen["state"] == "down"
        and replica.get("login")
        and not replica.get("leaving")
        and not table.is_followed(replica)
    }
    end = time.monotonic() + _SECONDS
    while (problems := _problems(logins)) and time.monotonic() < end:
        job.progress(f"waiting for the SSH of {', '.join(problems)}")
        logins = {node: logins[node] for node in problems}
        time.sleep(1)
    for node, problem in problems.items():
        job.warn(
            f"the router cannot reach the SSH of {node} ({problem}), and sends it no requests "
            "until it can; let the router's node through to that address, "
            "or run the router on another node"
        )
