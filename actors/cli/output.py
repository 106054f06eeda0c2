"""Writing lines, tables, JSON and progress. No text is ever read as markup."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import click

from perdure.cli.text import dumps, escape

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


def print_json(value: Any) -> None:
    print(dumps(value))


def report(as_json: bool, sentence: str, **fields: Any) -> None:
    print(dumps(fields) if as_json else escape(sentence))


class Table:
    """Aligned rows, printed a batch at a time, so that any number fit in memory."""

    def __init__(self, *headings: str, indent: str = "") -> None:
        self._rows: list[list[Styled]] = []
        self._widths: dict[int, int] = {}
        self._indent = indent
        if headings:
            self.add(*(Styled(heading, "bold") for heading in headings))

    def add(self, *cells: Cell) -> None:
        row = [Styled(escape(text), style) for text, style in map(_styled, cells)]
        while row and not row[-1].text:
            row.pop()
        self._rows.append(row)
        if len(self._rows) == _BATCH:
            self.flush()

    def flush(self) -> None:
        from rich.cells import cell_len

        rows, self._rows, widths = self._rows, [], self._widths
        sizes = [[cell_len(cell.text) for cell in row] for row in rows]
        for row_sizes in sizes:
            for column, size in enumerate(row_sizes):
                widths[column] = max(widths.get(column, 0), size if size <= _WIDEST else 0)
        lines = []
        for row, row_sizes in zip(rows, sizes, strict=True):
            line: list[Cell] = [self._indent]
            for column, (text, style) in enumerate(row[:-1]):
                line.append(
                    Styled(text + " " * max(2, widths[column] + 2 - row_sizes[column]), style)
                )
            lines.append(line + row[-1:])
        print_lines(lines)


def print_table(rows: Iterable[Sequence[Cell]], indent: str = "") -> None:
    table = Table(indent=indent)
    for row in rows:
        table.add(*row)
    table.flush()


class JsonArray:
    """One JSON array, printed an item to a line as the items come."""

    def __init__(self) -> None:
        self._started = False

    def add(self, item: Any) -> None:
        sys.stdout.write((",\n" if self._started else "[\n") + dumps(item))
        self._started = True

    def close(self) -> None:
        print("\n]" if self._started else "[]")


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
