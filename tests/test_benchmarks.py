"""The benchmarks run, at tiny sizes. Their cases check their own results, and no time is judged."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

# These start other processes or wait, whatever their size.
LENGTHY = "--skip=statements-* --skip=*-in-client --skip=woken-across"

TOY_SUITE = """
import sys
import gauges, suite, workloads
from suite import Case, Target

async def size(trial):
    return {"items": trial.n}

async def miscounted(rt, n):
    return await workloads.messages(rt, n, send=lambda ref, i: workloads.send_plain(ref, 1))

sys.exit(suite.main("", [
    Case("small", size, 10),
    Case("large", size, 30, versus="small", targets={"ratio": Target("<=", 2)}),
    Case("lengthy", size, 99, on_request=True),
    Case("lossy", workloads.on_runtime(miscounted), 5),
]))
"""


def run(script, *arguments, status=0):
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments],
        env={**os.environ, "PYTHONPATH": str(BENCHMARKS)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.parametrize(
    ("command", "case", "unit"),
    [
        ("mailbox_throughput.py", "send_many/many/trio", "commits/message"),
        ("load_soak.py", "soak-features", "x rows"),
        ("wide.py --skip=cli/commands --skip=*/16-threads --skip=*-at-rest", "race", "x send"),
        (f"scale.py --skip=*/10x --skip=soak* --skip=backlog {LENGTHY}", "idle", "s to open"),
        ("every_call.py --skip=cli/* --skip=*/small", "blocking/large", "ms for delete all"),
        pytest.param("every_call.py", "cli/small", "ms for check", marks=pytest.mark.deep),
        pytest.param("wide.py", "cli/commands", "ms for replay", marks=pytest.mark.deep),
        pytest.param("scale.py", "soak", "MB of WAL at most", marks=pytest.mark.deep),
    ],
)
def test_every_case_gets_the_right_result(command, case, unit, tmp_path):
    done = run(*command.split(), "--inline", "--json", "--scale=0.0002", f"--store={tmp_path}")
    figures = {row["case"]: row["figures"] for row in json.loads(done.stdout)}
    assert all(figures.values())
    assert figures[case][unit] > 0
    assert not list(tmp_path.iterdir())


def test_a_postgres_run_drops_its_schema(postgres_server):
    options = "--inline", "--scale=0.001", f"--store={postgres_server.url}"
    _, row = run("mailbox_throughput.py", "send/many/asyncio", *options).stdout.splitlines()
    assert row.split()[:2] == ["send/many/asyncio", "40"]
    assert postgres_server.sql("SELECT 1 FROM pg_namespace WHERE nspname LIKE 'bench_%'") == []


def test_scale_out_counts_what_workers_send_through_the_delay():
    options = "--postgres", "--delay=1", "--inline", "--json", "--scale=0.002"
    [row] = json.loads(run("scale_out.py", "queued/2", *options).stdout)
    figures = row["figures"]
    assert figures["statements"] > figures["trips"] > 0
    assert min(figures["workers µs"], figures["client µs"], figures["server µs"]) > 0


def test_the_table_shows_baselines_missed_targets_and_wrong_results(tmp_path):
    script = tmp_path / "toy.py"
    script.write_text(TOY_SUITE)
    done = run(script, "l*", "--scale=2", f"--store={tmp_path}", status=1)
    assert [" ".join(line.split()) for line in done.stdout.splitlines()[1:]] == [
        "small 20 20 items",
        "large 60 60 items",
        "3 x small <= 2 MISSED",
        "lossy 10 FAILED",
    ]
    assert "got [10], expected [55]" in done.stderr


@pytest.mark.parametrize(
    ("workload", "n", "unit"),
    [
        ("mailbox", 600, "msgs/s"),
        ("entities", 128, "calls/s"),
        ("cold", 20, "calls/s"),
        ("payloads", 2, "workflows/s"),
        ("jobs", 5, "jobs/s"),
    ],
)
def test_the_peer_harness_drives_perdure(workload, n, unit):
    report = json.loads(run("peers/perdure_driver.py", workload, str(n)).stdout)
    assert (report["n"], report["unit"]) == (n, unit)


def test_every_row_is_compared_with_its_best_peer_and_charted(tmp_path, monkeypatch):
    def measure(system, store, workload, n):
        seconds = {"perdure": 1, "dbos": 100, "huey": 100, "restate": 200}.get(system, 400)
        return {"value": seconds if workload == "latency" else 1 / seconds, "unit": "units"}

    figures = tmp_path / "peers.json"
    main = runpy.run_path(str(BENCHMARKS / "peers/compare.py"))["main"]
    monkeypatch.setitem(main.__globals__, "measure", measure)
    monkeypatch.setattr(sys, "argv", ["compare.py", f"--json={figures}"])
    assert main() == 0
    rows = json.loads(figures.read_text())
    assert {(row["best"], round(row["ratio"])) for row in rows} == {("dbos", 100), ("huey", 100)}
    rounds = {(system, len(got)) for row in rows for system, got in row["samples"].items()}
    assert {system for system, count in rounds if count < 3} == {"duroxide", "temporal"}
    assert run("chart.py", figures).stdout.count('class="title"') == len(rows)


def test_the_chart_draws_bars_to_scale(tmp_path):
    row = {"store": "sqlite", "workload": "mailbox", "unit": "msgs/s", "best": "dbos", "ratio": 4}
    row["sizes"] = {"perdure": 1, "dbos": 1, "temporal": 1}
    row["medians"] = {"dbos": 500, "perdure": 2000}
    (tmp_path / "peers.json").write_text(json.dumps([row]))
    svg = ElementTree.fromstring(run("chart.py", tmp_path / "peers.json").stdout)
    ours, theirs = (
        float(svg.find(f"*[@class='{c}'][@width]").get("width")) for c in ("ours", "peer")
    )
    assert ours == 4 * theirs
    assert {"2,000", "msgs/s · 4.0x DBOS", "Temporal", "no result"} <= set(svg.itertext())
