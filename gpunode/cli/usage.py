"""`gpunode usage` prints how many requests and tokens each client has used."""

import contextlib
import datetime
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpunode.cli.options import AsJson, ProfilePath, Stack, read_profile, read_state
from gpunode.common.errors import GpunodeError

if TYPE_CHECKING:
    from gpunode.control.profile import Profile
    from gpunode.control.state import State
    from gpunode.router.usage import Row

_ANSWER_SECONDS = 60


def command(
    since: Annotated[
        str | None, typer.Option(help="A duration such as 7d, or a date in UTC such as 2027-03-01.")
    ] = None,
    as_json: AsJson = False,
    profile: ProfilePath = None,
    stack: Stack = None,
) -> None:
    """Show the requests and tokens that the router has counted, by client and model."""
    start = moment(since) if since is not None else 0
    if profile:
        own = read_profile(profile, stack, None)
        rows = _from_the_router(own, start) if own.router else _from_the_file(own.folder, start)
    else:
        rows = rows_of(read_state(stack), start)
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        _print(rows)
    else:
        print("No request was counted. Only those through the router are.", file=sys.stderr)


def moment(text: str) -> float:
    from pydantic import TypeAdapter

    from gpunode.spec.values import Duration

    with contextlib.suppress(ValueError):
        return time.time() - TypeAdapter[float](Duration).validate_python(text)
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.datetime.fromisoformat(text.strip())
        return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
    raise GpunodeError(
        f"--since {text} is no time; write a duration of up to 366d such as 7d, "
        "or a date such as 2027-03-01"
    )


def rows_of(state: "State", since: float) -> "list[Row]":
    from gpunode.control import clients, present

    if not (state.router and state.router.get("node")):
        return _from_the_file(state.usage_folder(), since)
    state = present.look(state, [node for node in state.nodes.values() if node.router_step])
    if reason := clients.why_no_router(state):
        raise GpunodeError(reason)
    own = clients.running_profile(state)
    own.api_key = state.router_key  # which alone may read everyone's rows
    return _from_the_router(own, since)


def _from_the_file(folder: Path, since: float) -> "list[Row]":
    from gpunode.router import usage

    if not (folder / usage.FILE).exists():
        return []
    with contextlib.closing(usage.Usage(folder / usage.FILE)) as counts:
        return counts.rows(since)


def _from_the_router(profile: "Profile", since: float) -> "list[Row]":
    import httpx

    from gpunode.control.way import Way, refusal_of

    assert profile.router
    with contextlib.closing(Way(profile, profile.router)) as way:
        try:
            with way.http(_ANSWER_SECONDS) as http:
                answer = http.get("/_router/usage", params={"since": int(since)})
            if answer.status_code != 200:
                raise GpunodeError(refusal_of(answer))
            return list(answer.json())
        except (httpx.HTTPError, GpunodeError, ValueError) as error:
            raise GpunodeError(way.failure(error)) from None


def _print(rows: "list[Row]") -> None:
    from gpunode.cli import terminal

    counts = [(row["requests"], row["input_tokens"], row["output_tokens"]) for row in rows]
    counts.append((sum(c[0] for c in counts), sum(c[1] for c in counts), sum(c[2] for c in counts)))
    names = [*((row["client"], row["model"]) for row in rows), ("TOTAL", "")]
    terminal.print_table(
        ("CLIENT", "MODEL", "REQUESTS", "INPUT TOKENS", "OUTPUT TOKENS"),
        [(*who, *(f"{n:,}" for n in numbers)) for who, numbers in zip(names, counts, strict=True)],
        numbers=3,
    )
