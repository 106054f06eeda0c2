"""replay, check, copy, prune and delete."""

import json
import os
import pty
import sqlite3
from contextlib import closing, suppress

import click
import pytest
from cli import shop
from cli.running import data, error, invoke, process, text

import perdure


def ids(store):
    return {info["id"] for info in data("list", store)}


def everything(store):
    """All that a client can tell of a store."""
    with perdure.connect_sync(store, read_only=True) as client:
        return [
            (info, ref.kv(), ref.peek(), ref.dead_letters(), ref.activities(), histories)
            for info in client.list()
            for ref in [client.ref(info.id)]
            for histories in [[ref.history(n + 1) for n in range(info.incarnation)]]
        ]


def test_replay_passes_code_that_matches(filled):
    assert data("replay", filled, "cli.shop:fixed") == {"replayed": 10, "mismatches": []}
    assert "Replayed 3 live actors" in text("replay", filled, "cli.shop:app", "--name", "till")


def test_replay_names_each_actor_that_new_code_would_stall(filled):
    ran = invoke("replay", filled, "cli.shop:changed", "--json")
    found = {each["id"]: each["message"] for each in json.loads(ran.stdout)["mismatches"]}
    assert ran.exit_code == 1 and "cannot replay 4 of 10 live actors" in ran.stderr
    assert set(found) == {"child", "idle", "stalled", "unregistered"}
    assert "await ctx.sleep(1)" in found["idle"]
    assert "idle: JournalMismatch" in invoke("replay", filled, "cli.shop:changed").stdout


def test_check_and_replay_find_a_damaged_journal(filled):
    assert data("check", filled) == {"problems": []}
    with closing(sqlite3.connect(filled)) as db, db:
        db.execute(
            """UPDATE journal SET body = CAST(replace(body, 'open', 'shut') AS BLOB)
            WHERE uid = (SELECT uid FROM actors WHERE id = 'child')"""
        )
    ran = invoke("check", filled)
    assert ran.exit_code == 1 and "'child'" in ran.stdout and "checksum" in ran.stdout
    ran = invoke("replay", filled, "cli.shop:fixed")
    assert ran.exit_code == 1 and ran.stdout.startswith("child: CorruptJournal")


def test_after_a_copy_there_and_back_every_actor_finishes(filled, postgres_url, tmp_path, serving):
    back, before = tmp_path / "back.db", everything(filled)
    there = data("copy", filled, postgres_url)
    assert there == data("copy", postgres_url, back) and there["actors"] == 15
    for store in (postgres_url, back):
        assert everything(store) == before
        assert data("send", store, "idle", "amounts", "1", "--key", "opening")["sent"] is False
        with serving(shop.fixed, store, tags=["gpu"]):
            for id in ("idle", "stalled", "child"):
                text("send", store, id, "amounts", "0")
            text("signal", store, "awaiting-signal", "approved", '"yes"')
            text("signal", store, "retrying", "waived")
            text("spawn", store, "echo", "1", "--id", "new")
            results = {
                **{"idle": 10, "stalled": 25, "child": 13, "parent": 1013, "with-leftovers": 4},
                **{"awaiting-signal": "yes", "retrying": [1, None], "needs-gpu": "SALE"},
                **{"unregistered": "hi", "completed": [2**64 - 1], "new": [1]},
            }
            assert data("list", store, "--status", "stalled") == []
            assert {id: data("result", store, id) for id in results} == results
            assert "too late" in error("result", store, "cancelling")
            assert "out of stock" in error("result", store, "failed")
            assert [info["id"] for info in data("list", store, "--status", "running")] == [
                "delayed"
            ]
        assert data("check", store) == {"problems": []}


def test_copy_refuses_a_running_source_and_a_target_in_use(filled, store_url, serving):
    with serving(shop.empty, filled):
        assert "Stop them first" in error("copy", filled, store_url)
    text("spawn", store_url, "echo", "--id", "precious")
    assert "not empty" in error("copy", filled, store_url)
    assert "not empty" in error("copy", filled, filled)
    assert ids(store_url) == {"precious"} and len(ids(filled)) == 15


def test_a_terminal_gets_a_progress_bar(filled, tmp_path):
    ours, theirs = pty.openpty()
    options = {"stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    with process("copy", filled, tmp_path / "copy.db", "--json", **options) as copy:
        os.close(theirs)
        drawn = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while part := terminal.read(4096):
                drawn += part
        rows = json.load(copy.stdout)["rows"]
    assert b"Verifying" in drawn and f"{rows} rows".encode() in drawn


@pytest.mark.parametrize("words", [["prune"], ["delete", "--older-than", "0"]])
def test_nothing_is_removed_without_consent(filled, words):
    def state():
        return ids(filled), data("history", filled, "idle", "--all")

    command, before = (words[0], filled, *words[1:]), state()
    expected = data(*command, "--dry-run")["count"]
    for answer in ("n\n", "\n", ""):
        ran = invoke(*command, input=answer)
        assert ran.exit_code == 1 and f"Remove {expected} " in ran.stderr and "--yes" in ran.stderr
    assert state() == before
    assert f"Removed {expected} " in text(*command, input="y\n")
    assert state() != before
    assert "Removed 0 " in text(*command)


def test_delete_takes_only_what_it_is_told_to(filled):
    before = ids(filled)
    assert "has not ended" in error("delete", filled, "idle", "--yes")
    assert "either" in error("delete", filled, "--yes")
    assert "either" in error("delete", filled, "failed", "--status", "completed", "--yes")
    assert data("delete", filled, "--older-than", "1h", "--yes")["count"] == 0
    assert data("delete", filled, "failed", "--yes") == {"count": 1, "dry_run": False}
    assert data("delete", filled, "--name", "approval", "--yes")["count"] == 2
    assert before - ids(filled) == {"failed", "cancelled", "terminated"}


def test_a_dry_run_counts_a_child_once(filled):
    for id in ("child", "parent"):
        text("terminate", filled, id)
    command = "delete", filled, "--status", "cancelled"
    assert data(*command, "--dry-run")["count"] == data(*command, "--yes")["count"] == 4


def test_what_ends_while_the_question_is_open_is_kept(filled, monkeypatch):
    monkeypatch.setattr(click, "confirm", lambda *_, **__: text("terminate", filled, "idle"))
    assert data("delete", filled, "--status", "cancelled")["count"] == 2
    assert "idle" in ids(filled)


def test_prune_takes_only_what_it_is_told_to(filled):
    assert data("prune", filled, "--older-than", "1h", "--yes")["count"] == 0
    assert data("prune", filled, "idle", "--yes")["count"] > 0
    assert data("history", filled, "idle", "--incarnation", "2") == []
    assert data("history", filled, "stalled", "--incarnation", "1") != []
