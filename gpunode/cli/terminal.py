"""Prints tables and prices, and asks the user to confirm."""

import sys
from collections.abc import Iterable, Sequence

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpunode.common.errors import GpunodeError
from gpunode.state.rental import dollars


def price(amount: float | None) -> str:
    return "not known" if amount is None else dollars(amount)


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], numbers: int = 0) -> Table:
    """Makes a table, whose last `numbers` columns are set to the right."""
    made = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for column in made.columns[len(titles) - numbers :]:
        column.justify = "right"
    for row in rows:
        made.add_row(*map(Text, row))
    return made


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]], numbers: int = 0) -> None:
    Console(width=None if sys.stdout.isatty() else 1000).print(table(titles, rows, numbers))


def expect_terminal() -> None:
    if not sys.stdin.isatty():
        raise GpunodeError("there is no terminal to ask on; add --yes")


def confirm(question: str) -> None:
    """Asks, and ends the command unless the answer is yes."""
    expect_terminal()
    typer.confirm(question, abort=True)
