"""What the benchmark scripts share: named cases, a fresh process and store for each, a table."""

import argparse
import asyncio
import json
import operator
import statistics
import subprocess
import sys
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import anyio
from peers import servers

Figures = dict[str, float]  # By unit. The first is the one that `versus` compares.
Row = dict[str, Any]

_HOLDS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}
_ON_DISK = "/var/tmp"  # /tmp is often in memory, where an fsync costs nothing.


@dataclass(frozen=True)
class Trial:
    store: str  # Nothing is there yet.
    n: int
    scale: float

    def scaled(self, size: int) -> int:
        return scaled(size, self.scale)


@dataclass(frozen=True)
class Target:
    relation: Literal["<", "<=", ">="]
    bound: float


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[Trial], Awaitable[Figures]]
    n: int
    backend: str = "asyncio"
    versus: str | None = None  # The case to divide by, which gives the figure "x NAME".
    targets: Mapping[str, Target] | None = None  # By unit, or "ratio".
    on_request: bool = False  # It runs only when named in full.


def both(
    name: str,
    run: Callable[[Trial], Awaitable[Figures]],
    n: int,
    targets: Mapping[str, Target],
    versus: str | None = None,
    slow: bool = False,
) -> list[Case]:
    """The case, and NAME/10x at ten times its size, which if `slow` runs only on request."""
    case = Case(name, run, n, versus=versus, targets=targets)
    return [case, replace(case, name=f"{name}/10x", n=10 * n, on_request=slow)]


def scaled(size: int, scale: float) -> int:
    return max(1, round(size * scale))


def main(description: str | None, cases: Sequence[Case], columns: Sequence[str] = ()) -> int:
    """With `columns`, which are units, a case takes one line of the table."""
    parser = _parser(description, cases)
    args = parser.parse_args()
    if args.delay < 0 or (args.delay and not args.postgres):
        parser.error("--delay takes a positive number, and needs --postgres")
    for pattern in args.cases + args.skip:
        if not any(_matches(case, [pattern]) for case in cases):
            parser.error(f"no case matches {pattern!r}; --help lists them")
    chosen = _choose(cases, args.cases or ["*"], baselines=not args.inline)
    chosen = [case for case in chosen if not _matches(case, args.skip)]
    width = max((len(case.name) for case in chosen), default=0)
    if not args.json:
        print(_heading(width, columns))
    rows: dict[str, Row] = {}
    with _place(args.store, args.postgres, args.delay) as place:
        for case in chosen:
            measure = _inline if args.inline else _in_fresh_process
            samples = [measure(case, place, args.scale) for _ in range(args.rounds)]
            row = rows[case.name] = _row(case, args.scale, samples, rows)
            if not args.json:
                print(*_lines(row, width, columns), sep="\n", flush=True)
    if args.json:
        print(json.dumps(list(rows.values()), indent=2))
    return int(not all(row["figures"] for row in rows.values()))


def _parser(description: str | None, cases: Sequence[Case]) -> argparse.ArgumentParser:
    names = ", ".join(case.name for case in cases)
    parser = argparse.ArgumentParser(description=description, epilog=f"Cases: {names}.")
    parser.add_argument("cases", nargs="*", help="names, or patterns such as 'send*'")
    parser.add_argument("--skip", action="append", default=[], help="a name or pattern to omit")
    parser.add_argument("--scale", type=float, default=1, help="multiply every size by this")
    parser.add_argument("--rounds", type=int, default=1, help="give the median of so many runs")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--store",
        default=_ON_DISK,
        help="a folder for SQLite files (%(default)s), or a PostgreSQL URL to make schemas at",
    )
    where.add_argument("--postgres", action="store_true", help="use a throwaway cluster")
    parser.add_argument(
        "--delay", type=float, default=0, help="with --postgres, add so many ms to each round trip"
    )
    parser.add_argument("--inline", action="store_true", help="stay in one process, to profile")
    parser.add_argument("--json", action="store_true")
    return parser


def _matches(case: Case, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(case.name, pattern) for pattern in patterns)


def _choose(cases: Sequence[Case], patterns: Sequence[str], baselines: bool) -> list[Case]:
    names = set(patterns)
    for case in reversed(cases):  # A baseline is listed before the cases that use it.
        if not case.on_request and _matches(case, patterns):
            names.add(case.name)
        if baselines and case.versus and case.name in names:
            names.add(case.versus)
    return [case for case in cases if case.name in names]


# Running


@contextmanager
def _place(store: str, postgres: bool, delay_ms: float) -> Iterator[str]:
    if not postgres:
        yield store
        return
    with TemporaryDirectory(prefix="bench-", dir=_ON_DISK) as folder, servers.running:
        yield asyncio.run(servers.postgres(Path(folder), delay_ms))


@contextmanager
def _fresh_store(place: str) -> Iterator[str]:
    if "://" not in place:
        with TemporaryDirectory(prefix="bench-", dir=place) as folder:
            yield f"{folder}/bench.db"
        return
    import psycopg

    schema = f"bench_{uuid.uuid4().hex}"
    with psycopg.connect(place, autocommit=True) as connection:
        try:
            yield f"{place}{'&' if '?' in place else '?'}schema={schema}"
        finally:
            connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")


def _inline(case: Case, place: str, scale: float) -> Figures:
    with _fresh_store(place) as store:
        trial = Trial(store, scaled(case.n, scale), scale)
        return anyio.run(case.run, trial, backend=case.backend)


def _in_fresh_process(case: Case, place: str, scale: float) -> Figures:
    """No figures if it failed. Its traceback goes to stderr."""
    options = ["--inline", "--json", f"--store={place}", f"--scale={scale}"]
    run = subprocess.run([sys.executable, sys.argv[0], case.name, *options], stdout=subprocess.PIPE)
    return {} if run.returncode else json.loads(run.stdout)[0]["figures"]


# Reporting


def _row(case: Case, scale: float, samples: list[Figures], earlier: Mapping[str, Row]) -> Row:
    units = samples[0] if all(samples) else ()
    figures = {unit: statistics.median(sample[unit] for sample in samples) for unit in units}
    ratio = f"x {case.versus}"
    if figures and case.versus in earlier and (baseline := earlier[case.versus]["figures"]):
        figures[ratio] = next(iter(figures.values())) / next(iter(baseline.values()))
    targets = {}
    for unit, target in (case.targets or {}).items():
        unit = ratio if unit == "ratio" else unit
        if unit in figures:
            met = _HOLDS[target.relation](figures[unit], target.bound)
            targets[unit] = {"target": f"{target.relation} {target.bound:g}", "met": met}
    return {"case": case.name, "n": scaled(case.n, scale), "figures": figures, "targets": targets}


def _heading(width: int, columns: Sequence[str]) -> str:
    rest = "".join(f"{unit:>17}" for unit in columns) or f"{'figure':>12} {'':<28}target"
    return f"{'case':<{width}} {'n':>10}{rest}"


def _lines(row: Row, width: int, columns: Sequence[str]) -> Iterator[str]:
    label, figures = f"{row['case']:<{width}} {row['n']:>10,}", row["figures"]
    if not figures:
        yield f"{label}{'FAILED':>12}"
    elif columns:
        yield label + "".join(f"{_number(figures[unit]):>17}" for unit in columns)
    else:
        for unit, value in figures.items():
            goal = row["targets"].get(unit)
            verdict = f"{goal['target']:<8}{'met' if goal['met'] else 'MISSED'}" if goal else ""
            yield f"{label}{_number(value):>12} {unit:<28}{verdict}".rstrip()
            label = " " * len(label)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
