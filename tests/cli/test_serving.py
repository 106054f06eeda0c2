"""worker and ui, as real processes."""

import json
import re
import signal
import sys
from urllib.request import ProxyHandler, build_opener

import pytest
from cli import shop
from cli.running import data, error, process, read_until, text
from postgres_server import wait_until


def start_holding(store, gate):
    text("spawn", store, "hold", json.dumps(str(gate)), "--id", "held")
    wait_until(gate.exists, "the activity has started")


@pytest.mark.parametrize(
    ("backend", "stop"), [("asyncio", signal.SIGTERM), ("trio", signal.SIGINT)]
)
def test_a_worker_lets_its_activities_finish_before_it_exits(tmp_path, serving, backend, stop):
    store, gate = tmp_path / "store.db", tmp_path / "gate"
    options = "--backend", backend, "--deps", "shop:deps", "--grace", "1m"
    with process("worker", store, "shop:app", *options) as worker:
        read_until(worker.stderr, "ready")
        start_holding(store, gate)
        worker.send_signal(stop)
        read_until(worker.stderr, f"draining on {stop.name}")
        gate.unlink()
        assert worker.wait() == 0
    assert data("stats", store)["workers"] == 0
    with serving(shop.app, store):
        assert data("result", store, "held") == [worker.pid, "the deps"]


def test_a_second_signal_ends_a_worker_at_once(tmp_path):
    store = tmp_path / "store.db"
    with process("worker", store, "shop.py:app", "--grace", "1h") as worker:
        start_holding(store, tmp_path / "gate")
        worker.send_signal(signal.SIGINT)
        read_until(worker.stderr, "draining")
        worker.send_signal(signal.SIGINT)
        assert worker.wait() == -signal.SIGINT


def test_a_worker_takes_its_options_and_escapes_its_log(filled):
    text("spawn", filled, "parrot", '"q"', "--send", "q", r'"\u001b[2J\nforged"')
    options = "--tag", "gpu", "--retention", "0", "--max-resident", "2", "--durability", "process"
    with process("worker", filled, "shop:app", *options) as worker:
        log = read_until(worker.stderr, "forged")
        assert "\\u001b[2J\n" in log and "\x1b" not in log
        assert not re.search("^forged", log, re.MULTILINE)
        kept = {"failed", "needs-gpu"}
        wait_until(lambda: not kept & {i["id"] for i in data("list", filled)}, "both are removed")


def test_a_bad_option_or_a_missing_extra_is_one_line(filled, monkeypatch):
    with process("worker", filled, "shop:app", "--max-resident", "0") as worker:
        assert worker.stderr.read() == "Error: max_resident is a whole number from 1, not 0\n"
    monkeypatch.setitem(sys.modules, "trio", None)
    assert "perdure[trio]" in error("worker", filled, "cli.shop:app", "--backend", "trio")


def test_ui_serves_the_inspector(filled):
    with process("ui", filled, "--port", "0") as ui:
        url = read_until(ui.stdout, "http://127.0.0.1:").split()[-1]
        with build_opener(ProxyHandler({})).open(url) as page:
            assert b"stalled" in page.read()


def test_a_worker_runs_a_file_of_any_name_and_says_which_actor_logged(tmp_path):
    store, file = tmp_path / "store.db", tmp_path / "my-app.py"
    file.write_text(
        "import perdure\napp = perdure.App()\n"
        "@app.actor\nasync def greet(ctx): ctx.log.info('%d%% here', 100)\n"
    )
    text("spawn", store, "greet", "--id", "%s")
    with process("worker", store, f"{file}:app") as worker:
        assert "perdure.actor: '%s': 100% here\n" in read_until(worker.stderr, "perdure.actor")
