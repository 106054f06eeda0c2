"""What the command makes of its words, and how it refuses them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cli.running import HERE, data, error, invoke, text

from perdure.cli import arguments, main

VALUE = {"name": "Zoë 日本 🎉", "ids": [2**64 - 1, -(2**63), 2**53 + 1], "price": 0.1}
SAVED = json.dumps(VALUE, ensure_ascii=False, indent=2) + "\n"
NEEDING_A_STORE = [
    *(["list"], ["stats"], ["check"], ["prune"], ["ui"], ["copy", "target.db"]),
    *(["replay", "cli.shop:app"], ["send", "a", "q", "1"], ["ask", "a", "q", "1"]),
    *(["signal", "a", "s"], ["show", "a"], ["history", "a"], ["result", "a"], ["cancel", "a"]),
    *(["terminate", "a"], ["resume", "a"], ["redrive", "a"], ["delete", "a"], ["migrate"]),
    *(["skip", "a"], ["tail", "a", "s"], ["retry", "a"], ["rewind", "a", "1"], ["workers"]),
    *(["schedules"], ["pause-schedule", "a"], ["resume-schedule", "a"], ["run-schedule", "a"]),
]


def unread(store, id="awaiting-signal"):
    return [message["value"] for message in data("show", store, id)["messages"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_comes_from_a_file_or_standard_input_as_it_was_saved(filled, tmp_path, encoding):
    saved = SAVED.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "my value.json").write_bytes(saved)
    text("send", filled, "awaiting-signal", "q", f"@{tmp_path}/my value.json")
    text("send", filled, "awaiting-signal", "q", "-", input=saved)
    assert repr(unread(filled)) == repr([VALUE, VALUE])


def test_a_negative_number_and_a_pasted_byte_order_mark_are_json(filled):
    for word in ("-5", "-0.5e1", "\ufeff[1]", '"@-"'):
        text("send", filled, "awaiting-signal", "q", word, "--key", word)
    assert repr(unread(filled)) == "[-5, -5.0, [1], '@-']"


@pytest.mark.parametrize(
    ("word", "saved", "complaint"),
    [
        ("9" * 5000, None, "digits"),
        ("9007199254740993.0", None, "would lose digits"),
        ("NaN", None, "JSON has no nan"),
        ("1e999", None, "JSON has no inf"),
        ('"\\ud800"', None, "lone surrogate"),
        ("hello", None, """as in '"hello"'"""),
        ('{"a": 1, "a": 2}', None, "the key 'a' more than once"),
        ("[" * 100_000, None, "nested too deep"),
        ("@nowhere.json", None, "cannot read nowhere.json"),
        ("-", b"", "standard input is not one JSON value"),
        ("-", b"1\n2\n", "line 2"),
        ("-", '"Zoë"'.encode("cp1252"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_that_would_not_arrive_as_written_is_refused(filled, word, saved, complaint):
    assert complaint in error("send", filled, "awaiting-signal", "q", word, input=saved)
    assert unread(filled) == []


@pytest.mark.parametrize("words", NEEDING_A_STORE, ids=lambda words: words[0])
def test_a_mistyped_path_is_an_error_and_creates_nothing(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no perdure store at" in error(words[0], "typo.db", *words[1:], code=1)
    assert list(tmp_path.iterdir()) == []


def test_every_command_that_must_not_create_a_store_is_tried_above():
    assert set(main.commands) - {w[0] for w in NEEDING_A_STORE} == {"demo", "spawn", "worker"}


def test_a_mistyped_schema_is_an_error_and_creates_nothing(postgres_server):
    url = postgres_server.store_url("mistyped")
    assert "no perdure store" in error("stats", url)
    assert "no perdure store" in error("send", url, "a", "q", "1")
    assert postgres_server.sql("SELECT 1 FROM pg_namespace WHERE nspname = 'mistyped'") == []


def test_no_password_is_printed(postgres_server, filled):
    port = re.search(r":(\d+)/", postgres_server.url)[1]
    url = f"postgresql://nobody:s3cr'et@127.0.0.1:{port}/absent"
    for words in (
        ["list", url],
        ["list", url.replace("://", "//")],
        ["list", url.replace("postgresql", "postgresq")],
        ["list", f"host=127.0.0.1 port={port} password=s3cr'et"],
        ["list", filled, url],
        ["list", filled, f"postgresql://127.0.0.1:{port}/absent?password=s3cr'et"],
        ["show", filled, url],
        ["worker", "cli.shop:app", url],
        ["copy", filled, url],
        [url, "list"],
    ):
        assert "s3cr" not in error(*words)


def test_advice_leaves_out_a_store_that_has_a_password(postgres_url):
    url = postgres_url if "password=" in postgres_url else f"{postgres_url}&sslpassword=s3cret"
    text("spawn", url, "echo", "--id", "a")
    assert "perdure worker STORE MODULE:APP" in text("show", url, "a")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["show", "nobody"], "there is no actor 'nobody'"),
        (["show", "user:ada@example.com"], "no actor 'user:ada@example.com'"),
        (["show", ""], "cannot be empty"),
        (["show", "\udcff"], "lone surrogate"),
        (["show"], "Missing argument 'ID'"),
        (["show", "-x"], "goes after --"),
        (["send", "idle", "--kye", "1"], "--key"),
        (["send", "completed", "q", "1"], "has ended"),
        (["send", "idle", "q", "{}", "--many"], "must be an array"),
        (["send", "idle", "q", '"four"', "--set-limit", "payload=3"], "the limit is 3"),
        (["spawn", "echo", "--id", "idle"], "is taken"),
        (["spawn", "echo", "--delay", "soon"], "not a duration"),
        (["history", "idle", "--incarnation", "9"], "incarnations 1 to 3"),
        (["history", "idle", "--incarnation", "1", "--all"], "not both"),
        (["list", "--status", "stuck"], "'stalled'"),
        (["list", "--after", "\udcff"], "surrogate"),
        (["stats", "--set-limit", "speed=1"], "payload, depth"),
        (["delete", "--older-than", "30"], "needs a unit"),
        (["delete", "--prefix", "", "--yes"], "would match every actor"),
        (["worker", "cli.shop"], "not of the form"),
        (["worker", "nowhere:app"], "No module named 'nowhere'"),
        (["worker", "nowhere.py:app"], "there is no file nowhere.py"),
        (["worker", "cli.shop:ap"], "no attribute 'ap'"),
        (["worker", "cli.shop:deps"], "not a perdure.App"),
    ],
    ids=ascii,
)
def test_an_expected_error_is_one_line(filled, words, complaint):
    assert complaint in error(words[0], filled, *words[1:])


def test_a_store_in_memory_or_a_foreign_file_is_refused(tmp_path):
    assert "would be lost" in error("spawn", ":memory:", "echo")
    (notes := tmp_path / "notes.txt").write_text("not a database, but precious")
    assert "not a perdure store" in error("spawn", notes, "echo")
    assert notes.read_text() == "not a database, but precious"


def test_a_module_that_raises_is_reported_with_its_line(filled, tmp_path):
    (tmp_path / "broken_app.py").write_text("print('noise')\n1 / 0\n")
    ran = invoke("replay", filled, f"{tmp_path}/broken_app.py:app")
    assert (ran.exit_code, ran.stdout) == (2, "")
    assert f"ZeroDivisionError: division by zero at {tmp_path}/broken_app.py:2" in ran.stderr


def test_durations():
    words = {"0": 0, "1.5": 1.5, "250ms": 0.25, "9s": 9, "2m": 120, "1h": 3600, "2w": 1_209_600}
    assert {word: arguments.DURATION(word) for word in words} == words
    assert (arguments.AGE("0"), arguments.AGE("1d")) == (0, 86_400)


def test_help_loads_none_of_the_slow_imports():
    command = [sys.executable, "-X", "importtime", "-m", "perdure", "--help"]
    ran = subprocess.run(command, cwd=HERE, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "click" in loaded and "Commands:" in ran.stdout
    assert not loaded & {"anyio", "asyncio", "rich", "pydantic", "perdure.runtime"}


def test_no_words_at_all_give_the_help():
    assert "Commands:" in invoke().stderr


@pytest.mark.parametrize("name", main.commands)
def test_each_command_and_option_is_documented(name):
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    assert f"`perdure {name}" in page
    assert main.commands[name].help
    for option in re.findall(r"^  (--[\w-]+)", text(name, "--help"), re.MULTILINE):
        assert re.search(rf"{option}(?![\w-])", page), option
