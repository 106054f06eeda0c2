"""Writing lines, tables, JSON and progress. No text is ever read as markup."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import starmap
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import click

from perdure.describe.text import dumps, escape

if TYPE_CHECKING:
    from rich.progress import Progress

_BATCH: Final = 500
_WIDEST: Final = 60  # A longer cell pushes its own row out of line, and not every row.
_COLOURS: Final = {
    "running": "cyan",
    "stalled": "bold yellow",
    "completed": "green",
    "failed": "red",
    "cancelled": "magenta",
}


class Styled(NamedTuple):
    text: str
    style: str = ""


Cell = str | Styled


def status_cell(status: str) -> Styled:
    return Styled(status, _COLOURS[status])


def print_lines(lines: Iterable[Sequence[Cell]]) -> None:
    """Lines are never wrapped or cut, so that they can be copied and searched."""
    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.style import Style

    segments = []
    for line in lines:
        for text, style in map(_styled, line):
            segments.append(Segment(escape(text), Style.parse(style) if style else None))
        segments.append(Segment.line())
    Console().print(Segments(segments), crop=False)


def say(*cells: Cell) -> None:
    print_lines([cells])


def warn(text: str) -> None:
    click.echo(escape(text), err=True)


def confirm(question: str, otherwise: str) -> None:
    with suppress(click.Abort):
        if click.confirm(question, err=True):
            return
    raise click.ClickException(f"{otherwise}. Answer y, or pass --yes")


def print_json(value: Any) -> None:
    print(dumps(value))


def report(as_json: bool, sentence: str, **fields: Any) -> None:
    print(dumps(fields) if as_json else escape(sentence))


def print_table(
    rows: Iterable[Sequence[Cell]], indent: str = "", widths: dict[int, int] | None = None
) -> None:
    """Print aligned rows. Calls that share `widths` continue one table."""
    from rich.cells import cell_len

    widths = {} if widths is None else widths
    table = [[Styled(escape(text), style) for text, style in map(_styled, row)] for row in rows]
    for row in table:
        while row and not row[-1].text:
            row.pop()
        for column, size in enumerate(cell_len(cell.text) for cell in row):
            widths[column] = max(widths.get(column, 0), size if size <= _WIDEST else 0)

    def padded(column: int, cell: Styled) -> Styled:
        return Styled(
            cell.text + " " * max(2, widths[column] + 2 - cell_len(cell.text)), cell.style
        )

    print_lines([indent, *starmap(padded, enumerate(row[:-1])), *row[-1:]] for row in table)


def headings(words: str) -> list[Cell]:
    return [Styled(word, "bold") for word in words.split()]


async def stream_table(columns: str, rows: AsyncIterable[Sequence[Cell]]) -> None:
    """Print a table a batch at a time, so that any number of rows fit in memory."""
    batch: list[Sequence[Cell]] = [headings(columns)]
    widths: dict[int, int] = {}
    async for row in rows:
        batch.append(row)
        if len(batch) == _BATCH:
            print_table(batch, widths=widths)
            batch.clear()
    print_table(batch, widths=widths)


async def stream_json(items: AsyncIterable[Any]) -> None:
    """Print one JSON array, an item to a line, as the items come."""
    started = False
    async for item in items:
        sys.stdout.write((",\n" if started else "[\n") + dumps(item))
        started = True
    print("\n]" if started else "[]")


@contextmanager
def progress() -> Iterator[Progress]:
    """Bars on standard error, if that is a terminal. They vanish when the work is done."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    done = TextColumn("{task.fields[done]}", markup=False)
    with Progress(
        *("{task.description}", BarColumn(), done, TimeElapsedColumn()),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bars:
        yield bars


@contextmanager
def working(description: str) -> Iterator[None]:
    """A bar for work whose length is not known."""
    with progress() as bars:
        bars.add_task(description, total=None, done="")
        yield


def _styled(cell: Cell) -> Styled:
    return Styled(cell) if isinstance(cell, str) else cell
