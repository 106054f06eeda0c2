"""Run perdure and every peer in turn, and print perdure's ratio to the best peer.

Exits 1 if a ratio is under its target, or if perdure or every peer gave no result.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Workload(NamedTuple):
    target: float
    ours: int  # Large enough to run for about a second.
    peers: dict[str, int]  # Fastest first, each with a size that takes it a few seconds at most.


def sized(target: float, ours: int, **peers: int) -> Workload:
    return Workload(target, ours, peers)


STORES = {
    "sqlite": {
        "mailbox": sized(40, 60_000, duroxide=2_000, temporal=2_000, dbos=2_000, restate=2_000),
        "fleet": sized(10, 60_000, duroxide=10_000, restate=10_000, temporal=2_000, dbos=2_000),
        "workflows": sized(4, 8_000, restate=2_000, dbos=1_000, duroxide=400, temporal=300),
        "steps": sized(2.5, 3_000, dbos=2_000, restate=2_000, temporal=500, duroxide=300),
        "fanout": sized(8, 10_000, restate=500, dbos=500, temporal=500, duroxide=500),
        "latency": sized(3, 1_000, dbos=500, restate=500, duroxide=300, temporal=200),
        "entities": sized(8, 20_000, restate=3_000, dbos=640),
        "cold": sized(3, 40_000, restate=3_000, dbos=640),
        "payloads": sized(2, 200, restate=100, dbos=100),
        "streams": sized(50, 100_000, dbos=3_000),
        "jobs": sized(2, 4_000, huey=4_000),
    },
    "postgres": {
        "mailbox": sized(30, 30_000, duroxide=2_000, dbos=1_000),
        "fleet": sized(6, 30_000, duroxide=3_000, dbos=1_000),
        "workflows": sized(10, 4_000, dbos=500, duroxide=500),
        "steps": sized(2, 2_000, dbos=1_000, duroxide=200),
        "fanout": sized(2, 10_000, dbos=500, duroxide=500),
        "latency": sized(2, 500, dbos=300, duroxide=200),
        "entities": sized(25, 10_000, dbos=640),
        "cold": sized(2, 40_000, dbos=640),
        "payloads": sized(2, 100, dbos=100),
        "streams": sized(30, 60_000, dbos=3_000),
        "jobs": sized(2, 4_000, huey=4_000),
    },
}
FAR_BEHIND = 3  # A peer that the best peer beats by this factor runs no more rounds.

Row = dict[str, Any]


def measure(system: str, store: str, workload: str, n: int) -> Row | None:
    driver = Path(__file__).with_name(f"{system}_driver.py")
    run = subprocess.run(
        [sys.executable, "-B", str(driver), workload, str(n)],
        env={**os.environ, "BENCH_VARIANT": "postgres" if store == "postgres" else ""},
        capture_output=True,
        text=True,
    )
    if run.returncode:
        reason = run.stdout.strip() or run.stderr.strip()[-200:]
        print(f"{system} {workload}: no result: {reason}", file=sys.stderr)
        return None
    report: Row = json.loads(run.stdout)
    return report


def compare(store: str, name: str, args: argparse.Namespace) -> Row:
    def lead(value: float, other: float) -> float:
        return other / value if name == "latency" else value / other

    spec = STORES[store][name]
    peers = list(spec.peers.items())[: 2 if args.best_only else None]
    sizes = {
        system: max(1, round(n * args.scale)) for system, n in [("perdure", spec.ours), *peers]
    }
    samples: dict[str, list[float]] = {system: [] for system in sizes}
    running, unit = list(sizes), ""
    for _ in range(args.rounds):
        for system in running:
            if report := measure(system, store, name, sizes[system]):
                samples[system].append(report["value"])
                unit = report["unit"]
        medians = {system: statistics.median(got) for system, got in samples.items() if got}
        theirs = {peer: value for peer, value in medians.items() if peer != "perdure"}
        behind = {p for p in theirs for v in theirs.values() if lead(v, theirs[p]) > FAR_BEHIND}
        running = [system for system in running if system not in behind]
    ratios = {}
    if len(samples["perdure"]) == args.rounds:  # A peer may fail a round, and perdure may not.
        ratios = {peer: lead(medians["perdure"], value) for peer, value in theirs.items()}
    best = min(ratios, key=ratios.__getitem__, default=None)
    verdict = {"best": best, "ratio": ratios[best] if best else 0, "target": spec.target}
    figures = {"unit": unit, "sizes": sizes, "samples": samples, "medians": medians}
    return {"store": store, "workload": name} | figures | verdict


def line(row: Row) -> str:
    def figure(system: str) -> str:
        value = row["medians"].get(system)
        return "no result" if value is None else f"{value:,.{0 if value >= 100 else 2}f}"

    verdict = "met" if row["ratio"] >= row["target"] else "MISSED"
    peers = ", ".join(f"{peer} {figure(peer)}" for peer in row["sizes"] if peer != "perdure")
    return (
        f"{row['store']:<9}{row['workload']:<10}{row['ratio']:>6.1f}x{row['target']:>6g}x "
        f"{verdict:<7}{figure('perdure'):>9} {row['unit']:<13}{peers}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(STORES["sqlite"]))
    for store in STORES:
        only = {"dest": "stores", "action": "append_const", "const": store}
        parser.add_argument(f"--{store}", help="only this store", **only)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiply every size by this")
    parser.add_argument("--best-only", action="store_true", help="only the two fastest peers")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    cells = [
        (store, name)
        for store in args.stores or STORES
        for name in STORES[store]
        if name in (args.workloads or [name])
    ]
    if unknown := set(args.workloads) - {name for _, name in cells}:
        parser.error(f"no such workload for the chosen stores: {', '.join(sorted(unknown))}")

    print(f"{'store':<9}{'workload':<10}{'ratio':>7}{'target':>7}{'perdure':>17}{'':<14}peers")
    rows = []
    for store, name in cells:
        rows.append(compare(store, name, args))
        print(line(rows[-1]), flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=2) + "\n")
    return int(any(row["ratio"] < row["target"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
