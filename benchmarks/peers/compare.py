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
    theirs: int  # Small, because several peers slow down as N grows.
    peers: tuple[str, ...]  # Fastest first.


STORES = {
    "sqlite": {
        "mailbox": Workload(25, 60_000, 2_000, ("duroxide", "temporal", "dbos", "restate")),
        "fleet": Workload(10, 60_000, 10_000, ("duroxide", "restate", "temporal", "dbos")),
        "workflows": Workload(4, 8_000, 2_000, ("restate", "dbos", "duroxide", "temporal")),
        "steps": Workload(2.5, 3_000, 2_000, ("restate", "dbos", "temporal", "duroxide")),
        "fanout": Workload(8, 10_000, 500, ("restate", "dbos", "duroxide", "temporal")),
        "latency": Workload(3, 1_000, 500, ("dbos", "restate", "duroxide", "temporal")),
        "streams": Workload(50, 100_000, 3_000, ("dbos",)),
    },
    "postgres": {
        "mailbox": Workload(10, 30_000, 2_000, ("duroxide", "dbos")),
        "fleet": Workload(5, 30_000, 3_000, ("duroxide", "dbos")),
        "workflows": Workload(5, 4_000, 500, ("dbos", "duroxide")),
        "streams": Workload(30, 60_000, 3_000, ("dbos",)),
    },
}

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
    spec = STORES[store][name]
    peers = spec.peers[:2] if args.best_only else spec.peers
    sizes = {"perdure": spec.ours} | dict.fromkeys(peers, spec.theirs)
    sizes = {system: max(1, round(n * args.scale)) for system, n in sizes.items()}
    samples: dict[str, list[float]] = {system: [] for system in sizes}
    unit = ""
    for _ in range(args.rounds):
        for system, n in sizes.items():
            if report := measure(system, store, name, n):
                samples[system].append(report["value"])
                unit = report["unit"]
    medians = {system: statistics.median(values) for system, values in samples.items() if values}
    ratios = {}
    if len(samples["perdure"]) == args.rounds:  # A peer may fail a round, and perdure may not.
        ours = medians["perdure"]
        for peer in medians.keys() - {"perdure"}:
            ratios[peer] = medians[peer] / ours if name == "latency" else ours / medians[peer]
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
