"""`gpunode tunnel`."""

import contextlib
import functools
import sys
import threading
import time

from gpunode.cli import endpoints
from gpunode.cli.state import Node, State
from gpunode.remote import pool
from gpunode.remote.errors import NoLogin
from gpunode.remote.tunnel import Tunnel

_WATCH_SECONDS = 2


def _tell(node: Node, text: str) -> None:
    print(f"{node.name}: {text}", file=sys.stderr, flush=True)


def _keep_connected(node: Node) -> None:
    """So that no request waits for a login, and the user hears of a lost node."""
    problem = None
    while True:
        try:
            pool.link(node.connection)
        except NoLogin as error:
            if problem != error.message:
                _tell(node, f"{error.message}; still trying")
            problem = error.message
        else:
            if problem:
                _tell(node, "connected again")
            problem = None
        time.sleep(_WATCH_SECONDS)


def serve(state: State, name: str | None) -> None:
    found = endpoints.matching(state, name)
    remote = [endpoint for endpoint in found if endpoint.needs_tunnel]
    with contextlib.ExitStack() as tunnels, contextlib.suppress(KeyboardInterrupt):
        for endpoint in remote:
            node, report = endpoint.node, functools.partial(_tell, endpoint.node)
            tunnels.enter_context(
                Tunnel(node.connection, endpoint.port, endpoint.local_port, report)
            )
        for endpoint in found:
            remark = "" if endpoint.needs_tunnel else " (on this machine; it needs no tunnel)"
            print(f"{endpoint.node.name}/{endpoint.engine}: {endpoint.url}{remark}", flush=True)
        for node in {endpoint.node.name: endpoint.node for endpoint in remote}.values():
            threading.Thread(target=_keep_connected, args=(node,), daemon=True).start()
        while remote:
            time.sleep(3600)
