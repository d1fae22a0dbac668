"""`gpunode status` prints how far each node has come, and what it serves, once or live."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from gpunode.cli.options import AsJson, Nodes, Stack, open_project, read_state

if TYPE_CHECKING:
    from gpunode.control.nodes.live import Live
    from gpunode.control.nodes.status import Report

_LOOK_SECONDS = 0.5


def command(
    nodes: Nodes = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it live.")] = False,
    as_json: AsJson = False,
    stack: Stack = None,
) -> None:
    """Show each node's stage, readiness, engines and room, and the router's load.

    The exit status is 1 unless each node is ready, or parked on purpose.
    """
    from gpunode.cli import status_view, terminal
    from gpunode.control.nodes import status

    if watch:
        _watch(nodes or [], as_json, stack)
        return
    report = status.of_nodes(read_state(stack), nodes or [])
    if as_json:
        print(json.dumps(status_view.as_json(report), indent=2))
    else:
        terminal.print_table(*status_view.table(report))
        for line in status_view.remarks(report):
            print(f"\n{line}")
    raise typer.Exit(0 if all(entry.ok for entry in report.nodes.values()) else 1)


def _watch(names: list[str], as_json: bool, stack: str | None) -> None:
    from gpunode.control.nodes.live import Live

    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(Live(open_project(stack), names)) as live,
    ):
        if sys.stdout.isatty() and not as_json:
            _redraw(live)
        else:
            _print_changes(live, as_json)


def _reports(live: "Live") -> "Iterator[Report]":
    while True:
        if report := live.look():
            yield report
        time.sleep(_LOOK_SECONDS)


def _redraw(live: "Live") -> None:
    import rich.live
    from rich.console import Group
    from rich.text import Text

    from gpunode.cli import status_view, terminal

    with rich.live.Live(Text("Asking the nodes..."), auto_refresh=False) as screen:
        screen.refresh()
        for report in _reports(live):
            lines = filter(None, [*status_view.remarks(report), live.problem])
            below = Text("".join(f"\n{line}" for line in lines))
            screen.update(Group(terminal.table(*status_view.table(report)), below), refresh=True)


def _print_changes(live: "Live", as_json: bool) -> None:
    from gpunode.cli import status_view

    before: dict[str, str] = {}
    for report in _reports(live):
        now = status_view.summaries(report) | ({"the state": live.problem} if live.problem else {})
        gist = {name: status_view.without_countdowns(text) for name, text in now.items()}
        changed = {name: text for name, text in now.items() if gist[name] != before.get(name)}
        changed |= dict.fromkeys(before.keys() - {*now, "the state"}, "it has left the stack")
        before = gist
        if changed and as_json:
            print(json.dumps(status_view.as_json(report)), flush=True)
        elif changed:
            when = time.strftime("%Y-%m-%d %H:%M:%S")
            print(*(f"{when} {n}: {text}" for n, text in changed.items()), sep="\n", flush=True)
