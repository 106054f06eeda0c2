"""list, show, history and stats."""

import dataclasses
import json
import os
import shlex
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio
import pytest
from cli import shop
from cli.running import data, error, invoke, process, text
from postgres_server import wait_until

import perdure
from perdure.describe.text import relative

FIELDS = [field.name for field in dataclasses.fields(perdure.Info)]
AWKWARD = {
    "[bold red]x[/] :smile: <b>&amp;": "[bold red]x[/] :smile: <b>&amp;",
    "\x1b[2J\x1b]0;t\x07\x9b1m\r\n\x7f": r"\u001b[2J\u001b]0;t\u0007\u009b1m\r\n\u007f",
    "pay\u202egpj.exe\u2066\u200b\U000e0041": r"pay\u202egpj.exe\u2066\u200b\udb40\udc41",
    "../a/b c'$(x)`y`!": "../a/b c'$(x)`y`!",
    "--json": "--json",
    "18446744073709551615": "18446744073709551615",
    "Zoë 日本 🎉": "Zoë 日本 🎉",
}


def ids(store, *options):
    return [info["id"] for info in data("list", store, *options)]


def advice(store, id):
    return text("show", store, id).partition("What to do\n")[2]


def test_json_has_the_fields_of_info(filled):
    [listed] = data("list", filled, "--prefix", "idle")
    assert list(listed) == FIELDS
    shown = data("show", filled, "idle")
    assert {field: shown[field] for field in FIELDS} == listed
    assert datetime.fromisoformat(shown["created"]).tzinfo is UTC
    assert [wait["kind"] for wait in shown["waiting_for"]] == ["worker", "message", "timer"]
    assert shown["backlog"] == [{"kind": "message", "name": "amounts", "unread": 1}]
    assert (shown["kv"], shown["custom_status"], shown["incarnation"]) == ({"last": 3}, "open", 3)
    assert "expected int" in shown["dead"][0]["reason"]
    assert data("show", filled, "stalled")["error"]["type"] == "ValueError"
    assert data("show", filled, "completed")["result"] == [2**64 - 1]


def test_list_filters(filled):
    assert ids(filled, "--status", "stalled", "--status", "failed") == [
        "child",
        "failed",
        "stalled",
    ]
    assert ids(filled, "--name", "till", "--after", "child", "--limit", "2") == ["idle", "stalled"]
    assert ids(filled, "--version", "2") == ids(filled, "--older-than", "1d") == []
    heading, row = text("list", filled, "--prefix", "stall").splitlines()
    assert row.split()[:5] == ["stalled", "till", "stalled", "2", "0"]
    assert row[heading.index("WAITING") :] == "ValueError: unlucky"


def test_stats(filled):
    assert data("stats", filled) == {
        "actors": {"running": 8, "stalled": 2, "completed": 2, "failed": 1, "cancelled": 2},
        **{"unread": 5, "dead_letters": 2, "activities": 2, "workers": 0},
    }
    assert "unread messages 5" in " ".join(text("stats", filled).split())


def test_history_by_incarnation(filled):
    def read(*options):
        events = data("history", filled, "idle", *options)
        return [(e["incarnation"], e["value"]) for e in events if e["kind"] == "message"]

    assert (read(), read("--incarnation", "2"), read("--all")) == ([], [(2, 3)], [(1, 1), (2, 3)])
    assert "carrying 2 unread" in text("history", filled, "idle", "--all")
    text("prune", filled, "--yes")
    everything = invoke("history", filled, "idle", "--all")
    assert (everything.stdout, everything.stderr) == (text("history", filled, "idle"), "")
    assert "has been pruned" in invoke("history", filled, "idle", "--incarnation", "1").stderr


def test_looking_changes_nothing(filled):
    before = Path(filled).read_bytes()
    for command, *words in (["list"], ["show", "idle"], ["history", "idle"], ["stats"], ["check"]):
        text(command, filled, *words)
    assert Path(filled).read_bytes() == before


def test_show_says_why_an_actor_is_stuck_and_what_to_do(filled, serving):
    stalled = text("show", filled, "stalled")
    assert 'raise ValueError("unlucky")' in stalled and f"resume {filled} stalled" in stalled
    assert "No running worker has registered till v1" in advice(filled, "idle")
    assert "--to OTHER_ID" in advice(filled, "with-leftovers")
    assert f"delete {filled} failed" in advice(filled, "failed")
    assert advice(filled, "completed") == ""
    text("send", filled, "awaiting-signal", "aproved", "1")
    with serving(shop.app, filled):
        wait_until(lambda: data("show", filled, "child")["status"] == "stalled", "it stalls again")
        assert "held up by child, which is stalled" in advice(filled, "parent")
        assert "MODULE:APP --tag=gpu" in advice(filled, "needs-gpu")
        assert "charge failed with ConnectionError. Attempt 2" in advice(filled, "retrying")
        assert "wake by itself in 23h 5" in advice(filled, "delayed")
        misnamed = advice(filled, "awaiting-signal")
        assert "1 message on aproved, which it is not waiting for" in misnamed
        assert f"perdure signal {filled} awaiting-signal approved JSON" in misnamed
    with serving(shop.changed, filled):
        text("send", filled, "idle", "amounts", "1")
        assert "JournalMismatch" in error("result", filled, "idle")
    assert "no longer does what its journal recorded" in advice(filled, "idle")


def test_show_finds_actors_that_wait_for_each_other(tmp_path, serving):
    store = tmp_path / "ring.db"
    for id, other in ("ab", "bc", "ca"):
        text("spawn", store, "asker", "--id", id, "--send", "whom", f'"{other}"')
    with serving(shop.app, store):
        wait_until(lambda: text("list", store).count("reply") == 3, "all have asked")
        assert "held up by c, which in turn waits for it" in advice(store, "a")


def test_show_shortens_only_what_it_says_it_does(filled):
    values = ["x" * 1000, *range(11)]
    text("send", filled, "awaiting-signal", "q", json.dumps(values), "--many")
    brief = text("show", filled, "awaiting-signal")
    assert "(10 of 12;" in brief and "842 more characters" in brief
    whole = text("show", filled, "awaiting-signal", "--full", "--limit", "12")
    assert " of 12" not in whole and "x" * 1000 in whole


def test_show_works_without_the_plugin_that_sealed_the_store(tmp_path, serving):
    store = tmp_path / "sealed.db"
    plugin = "--plugin", "cli.shop:sealer"
    text("spawn", store, "till", "--id", "a", "--send", "amounts", "71", *plugin)
    with serving(shop.app, store, plugins=[shop.sealer]):
        wait_until(lambda: data("show", store, "a", *plugin)["kv"] == {"last": 71}, "it has read")
    blind = invoke("show", store, "a")
    assert blind.exit_code == 0 and "a is running" in blind.stdout and "plugin" in blind.stderr


@pytest.mark.parametrize("awkward", AWKWARD, ids=ascii)
def test_ids_and_payloads_are_shown_as_the_text_they_are(tmp_path, serving, awkward):
    store, literal = tmp_path / "awkward.db", json.dumps(awkward)
    printed = [
        text("spawn", store, "parrot", literal, "--id", awkward),
        text("send", "--many", "--", store, awkward, awkward, f"[0, {literal}]"),
    ]
    with serving(shop.app, store):
        printed.append(invoke("result", "--", store, awkward).stderr)
    for command, *words in (["list"], ["show", awkward], ["history", awkward]):
        printed += (text(command, *flag, "--", store, *words) for flag in ([], ["--json"]))
    printed.append(invoke("replay", store, "cli.shop:empty").stdout)
    for output in printed:
        assert output.replace("\n", "").isprintable()
        assert AWKWARD[awkward] in output
    shown = data("show", "--", store, awkward)
    assert shown["id"] == shown["custom_status"] == shown["error"]["message"] == awkward
    assert shown["kv"] == {awkward: {awkward: [awkward, 2**64 - 1, -(2**63), 2**53 + 1]}}
    assert "18446744073709551615,-9223372036854775808,9007199254740993" in text(
        "show", "--", store, awkward
    )

    # The suggested command, as a shell would pass it on.
    [command] = (each["command"] for each in shown["advice"] if "give it up" in each["text"])
    script = f"perdure() {{ printf '%s\\0' \"$@\"; }}; {command}"
    words = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    assert "has been terminated" in text(*words.decode().split("\0")[:-1])


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    store = tmp_path_factory.mktemp("crowd") / "crowd.db"

    async def spawn_all():
        async with (
            perdure.connect(store, durability="process") as client,
            anyio.create_task_group() as group,
        ):
            for number in range(1200):
                group.start_soon(lambda n=number: client.spawn("echo", id=f"{n:04}"))

    anyio.run(spawn_all)
    return store


def test_a_list_of_several_pages_is_whole(crowd):
    expected = [f"{number:04}" for number in range(1200)]
    assert ids(crowd) == expected
    assert [line.split()[0] for line in text("list", crowd).splitlines()] == ["ID", *expected]


@pytest.mark.parametrize("words", ["list", "list --json", "stats --json"])
def test_a_closed_pipe_is_a_quiet_exit(crowd, words):
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    with process(*shlex.split(words), crowd, stdout=writer, env=environment) as command:
        os.close(writer)
        assert (command.stderr.read(), command.wait()) == ("", 1)


def test_relative_times():
    now = datetime.now(UTC)
    assert relative(now - timedelta(days=40, minutes=5)) == "40d ago"
    assert relative(now + timedelta(hours=3, minutes=20, seconds=59)) == "in 3h 20m"
