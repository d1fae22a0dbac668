"""`gpunode cost` prints an estimate of what a stack's nodes have cost."""

import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

from gpunode.cli import usage
from gpunode.cli.options import AsJson, Stack, read_state
from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import spending

if TYPE_CHECKING:
    from gpunode.control.cost.report import NodeRow, Report, VolumeRow


def command(
    since: Annotated[
        str | None,
        typer.Option(
            help="A duration such as 7d, or a UTC date such as 2027-03-01; by default this month."
        ),
    ] = None,
    as_json: AsJson = False,
    stack: Stack = None,
) -> None:
    """Estimate what each node has cost, also those that are gone, and show the budgets."""
    from gpunode.control.cost.report import report

    start = spending.month_of(time.time())[0] if since is None else max(usage.moment(since), 0)
    if start > time.time():
        raise GpunodeError(f"--since {since} is in the future; write a time that has passed")
    state, notes, tokens = read_state(stack), [], None
    try:
        rows = usage.rows_of(state, start)
        tokens = sum(row["input_tokens"] + row["output_tokens"] for row in rows) or None
    except GpunodeError as error:
        notes.append(f"the router's tokens are not known: {error.message}")
    found = report(state, start, tokens)
    found["notes"] += notes
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        show(found)


def _money(usd: float | None, absent: str = "not known") -> str:
    if usd is None:
        return absent
    return "under $0.01" if 0 < usd < 0.005 else f"${usd:,.2f}"


def _node_cells(row: "NodeRow") -> list[str]:
    money = _money(row["usd"])
    if (most := _money(row["usd_at_most"])) != money:
        money += f" to {most}"
    hours = (f"{row['hours_running']:,.1f} h", f"{row['hours_parked']:,.1f} h")
    return [row["node"], row["state"], *hours, money, _money(row["cloud_usd"], "")]


def _budget_line(row: "NodeRow") -> str:
    parts = []
    if day := row["budgets"].get("hours_per_day"):
        parts.append(f"{day['left']:.1f} of {day['limit']:g} hours left today")
    if month := row["budgets"].get("usd_per_month"):
        parts.append(f"{_money(month['left'])} of {_money(month['limit'])} left this month")
    if row["spent_until"]:
        parts.append(f"spent until {row['spent_until']}")
    return f"{row['node']}: {', '.join(parts)}"


def _volume_line(row: "VolumeRow") -> str:
    from gpunode.state.rental import dollars

    price = f"{dollars(row['usd_per_hour'])} an hour" if row["usd_per_hour"] else "an unknown price"
    return (
        f"{row['volume']} ({row['size_gb']} GB) is on no machine, and still bills {price}; "
        "see gpunode audit"
    )


def show(found: "Report") -> None:
    from gpunode.cli import terminal

    nodes, volumes = found["nodes"], found["volumes"]
    print(f"An estimate from recorded hours and prices, since {found['since']}. It is no bill.")
    rows = [_node_cells(row) for row in nodes]
    rows += [[f"{one['node']}'s volume", "kept", "", "", _money(one["usd"]), ""] for one in volumes]
    total = _money(found["usd"])
    if found["usd"] is None and found["known_usd"] >= 0.005:
        total = f"more than {_money(found['known_usd'])}"
    running, parked = sum(n["hours_running"] for n in nodes), sum(n["hours_parked"] for n in nodes)
    if rows:
        hours = (f"{running:,.1f} h", f"{parked:,.1f} h")
        rows.append(["TOTAL", "", *hours, total, _money(found["cloud_usd"], "")])
        titles = ("NODE", "STATE", "RUNNING", "PARKED", "ESTIMATE", "CLOUD'S FIGURE")
        width = len(titles) - all(row["cloud_usd"] is None for row in nodes)
        terminal.print_table(titles[:width], [row[:width] for row in rows], numbers=width - 2)
    else:
        print("No node is recorded in that time.")
    lines = [*(_budget_line(row) for row in nodes if row["budgets"]), *map(_volume_line, volumes)]
    if found["usd_per_million_tokens"] is not None:
        each = _money(found["usd_per_million_tokens"])
        lines.insert(0, f"A million tokens cost {each}; the router counted {found['tokens']:,}.")
    for line in (*lines, *(f"note: {note}" for note in found["notes"])):
        print(line)
