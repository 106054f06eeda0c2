"""retry and rewind, repairs in bulk, and the commands that `show` suggests."""

import shlex
from collections import Counter
from types import SimpleNamespace

import anyio
import click
import pytest
from cli import orders
from cli.running import data, error, invoke, text
from cli.test_looking import AWKWARD, ids
from postgres_server import wait_until

import perdure
from perdure import Event
from perdure.definitions.arguments import encode_arguments
from perdure.describe.entities import last_start


@pytest.fixture
def ledger():
    return []


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture
def fixed(ledger):
    return orders.build(ledger, fixed=True)


def go_wrong(store, ledger, actors):
    """Run the code with the bugs until each actor, given as id: (name, *args), is stuck."""

    async def is_stuck(ref):
        pending = await ref.activities()
        return (await ref.info()).status != "running" or any(each.last_error for each in pending)

    async def run():
        async with perdure.connect(store) as client, anyio.create_task_group() as group:

            async def start(id, words):
                labels = {"kind": words[0]}
                ref = await client.spawn(*words, id=id, labels=labels, exist_ok=True)
                if words[0] == "order":
                    await ref.send_many("notes", [f"{id} first", f"{id} second"])

            for each in actors.items():
                group.start_soon(start, *each)
        async with orders.build(ledger).open(store, durability="process") as rt:
            for id in actors:
                while not await is_stuck(rt.ref(id)):
                    await anyio.sleep(0.005)

    anyio.run(run)


def suggested(store, id, name):
    advice = data("show", "--", store, id)["advice"]
    commands = (shlex.split(each["command"])[1:] for each in advice if each["command"])
    return next((words for words in commands if words[0] == name), None) or pytest.fail(str(advice))


def test_200_orders_failed_by_a_typo_finish_after_one_command(store_url, ledger, fixed, serving):
    names = [f"order-{number:03}" for number in range(200)]
    go_wrong(store_url, ledger, dict.fromkeys(names, ("order",)))
    assert ids(store_url, "--status", "failed") == names
    with serving(fixed, store_url), perdure.connect_sync(store_url) as client:
        ran = invoke("retry", store_url, "--name", "order", input="y\n")
        assert (ran.exit_code, ran.stdout.splitlines()[-1]) == (0, "Retried 200 actors.")
        assert "Retry 200 actors?" in ran.stderr
        results = [client.ref(id).result() for id in names]
        assert client.stats().dead_letters == 0
    assert results == [["home", f"{id} first", f"{id} second"] for id in names]
    assert sorted(ledger) == [("charge", id) for id in names]
    assert data("check", store_url) == {"problems": []}


def test_a_bulk_retry_counts_asks_and_groups_its_refusals(store, ledger):
    sagas = {f"saga-{number:02}": ("saga",) for number in range(12)}
    go_wrong(store, ledger, sagas | {"a": ("order",), "b": ("order",)})
    counted = data("retry", store, "--status", "failed", "--dry-run")
    assert (counted["count"], [each["id"] for each in counted["refused"]]) == (2, [*sagas])
    for answer in ("n\n", ""):
        declined = invoke("retry", store, "--status", "failed", input=answer)
        assert declined.exit_code == 1 and "12 actors cannot be retried" in declined.stderr
    assert len(ids(store, "--status", "failed")) == 14

    ran = invoke("retry", store, "--status", "failed", "--yes")
    done, group, example = ran.stdout.splitlines()
    assert (ran.exit_code, done) == (1, "Retried 2 actors.")
    assert group.startswith("12 actors cannot be retried: saga-00, saga-01,") and "2 more" in group
    assert "such as a compensation: activity 'refund'" in example
    assert ids(store, "--status", "running") == ["a", "b"]


def test_a_retry_spares_what_failed_while_its_question_was_open(store, ledger, monkeypatch):
    def answer(*_, **__):
        go_wrong(store, ledger, {"late": ("order",)})
        return True

    go_wrong(store, ledger, {"early": ("order",)})
    monkeypatch.setattr(click, "confirm", answer)
    assert data("retry", store, "--label", "kind=order")["count"] == 1
    assert ids(store, "--status", "failed") == ["late"]


def test_a_cancel_spares_what_was_spawned_while_its_question_was_open(
    store, fixed, serving, monkeypatch
):
    def answer(*_, **__):
        with perdure.connect_sync(store) as client:
            return client.spawn("divider", id="late").created

    text("spawn", store, "divider", "--id", "early")
    monkeypatch.setattr(click, "confirm", answer)
    assert data("cancel", store, "--name", "divider", "--reason", "closing")["count"] == 1
    with serving(fixed, store):
        text("send", store, "late", "numbers", "2")
        assert data("result", store, "late") == 3
        assert "closing" in error("result", store, "early")


def test_resume_and_cancel_in_bulk(filled):
    assert text("resume", filled, "--name", "till", "--dry-run") == "Would resume 2 actors.\n"
    assert data("resume", filled, "--parent", "parent", "--yes")["count"] == 1
    assert ids(filled, "--status", "stalled") == ["stalled"]
    assert text("resume", filled, "--status", "stalled", input="y\n").endswith("Resumed 1 actor.\n")
    assert text("resume", filled, "--status", "stalled") == "Resumed 0 actors.\n"
    assert data("cancel", filled, "--contains", "AWAIT", "--yes")["count"] == 1
    assert data("cancel", filled, "--prefix", "completed", "--yes")["count"] == 0


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["retry"], "either an ID, or filters"),
        (["cancel", "--yes"], "either an ID, or filters"),
        (["resume", "stalled", "--name", "till"], "either an ID, or filters"),
        (["cancel", "idle", "--dry-run"], "goes with filters"),
        (["cancel", "--contains", "", "--yes"], "would match every actor"),
        (["cancel", "--label", "customer=", "--yes"], "not KEY=VALUE"),
        (["cancel", "--label", "a=1", "--label", "a=2", "--yes"], "one value for 'a'"),
        (["cancel", "--parent", "nobody", "--yes"], "no actor 'nobody'"),
        (["retry", "completed"], "is completed, not failed"),
        (["rewind", "idle", "soon"], "not an event's number"),
        (["rewind", "idle", "999"], "has only"),
        (["rewind", "idle", "1.1"], "is in incarnation 3"),
        (["spawn", "echo", "--key", "k"], "send"),
        (["run-schedule", "s", "--at", "2027-01-01T00:00"], "needs its offset"),
        (["pause-schedule", "s"], "no schedule 's'"),
    ],
    ids=ascii,
)
def test_a_doubtful_command_is_refused(filled, words, complaint):
    assert complaint in error(words[0], filled, *words[1:])


def test_the_suggested_commands_run_as_printed(store, ledger, fixed, serving):
    for id in ("divider", "zero"):
        text("spawn", store, "divider", "--id", id, "--send", "numbers", "0")
    text("send", store, "divider", "numbers", "3")
    actors = {"-an order": ("order",), "saga": ("saga",), "tidy": ("tidy",), "spare": ("order",)}
    go_wrong(store, ledger, actors | {"divider": ("divider",), "packer": ("packer", "box")})
    remedies = {"-an order": "retry", "saga": "rewind", "tidy": "rewind", "divider": "skip"}
    with serving(orders.build(ledger), store):
        hasten = suggested(store, "packer", "retry")
        for id in ("tidy", "divider", "zero"):  # A worker that starts has them try again.
            assert "stalled" in error("result", store, id)
    commands = {id: suggested(store, id, name) for id, name in remedies.items()} | {
        "packer": hasten
    }
    assert "Removed 1 actor" in text(*suggested(store, "spare", "delete"), input="y\n")
    assert "will try again" in text(*suggested(store, "zero", "resume"))
    text(*commands.pop("divider"))
    with serving(fixed, store):
        for command in commands.values():
            text(*command)
        results = [data("result", "--", store, id) for id in commands | remedies]
    assert results == [["home", "-an order first", "-an order second"], "home", "paid", "box", 2]
    assert set(Counter(each for each in ledger if each[0] != "refund").values()) == {1}


@pytest.mark.parametrize(("options", "folds"), [((), 1), (("--fresh-steps",), 2)])
def test_a_retry_keeps_finished_steps_unless_told(store, ledger, fixed, serving, options, folds):
    go_wrong(store, ledger, {"p": ("packer", "box", 1)})
    assert data("retry", store, "p", *options) == {"id": "p", "changed": True}
    with serving(fixed, store):
        assert data("result", store, "p") == "box"
    assert ledger == [("fold", "p")] * folds


def test_a_rewind_lists_the_work_and_history_marks_what_it_abandons(store, ledger):
    go_wrong(store, ledger, {"saga": ("saga",)})
    look = shlex.split(error("retry", store, "saga").rpartition(": perdure ")[2])
    before = data("history", store, "saga")
    ship, refund = (event["number"] for event in before if event["name"] in ("ship", "refund"))
    to = int(look[3])
    assert f"saga event {refund} activity 'refund'" in " ".join(text(*look).split())
    unforced = invoke("rewind", store, "saga", to)
    assert unforced.exit_code == 1 and "'refund'" in unforced.stdout
    assert "middle of a turn" in error("rewind", store, "saga", refund - 1, "--force")
    assert data("history", store, "saga") == before

    shown = text("history", store, "saga").splitlines()[to].split()[0]
    rewound = data("rewind", store, "saga", shown, "--force")
    assert (rewound["to"], [each["event"] for each in rewound["work"]]) == (to, [ship, refund])
    after = data("history", store, "saga")
    abandoned = [event["number"] for event in after if event["abandoned"]]
    assert abandoned == [*range(to + 1, len(before) + 1)]
    assert text("history", store, "saga").count("(abandoned)") == len(abandoned)
    [repair] = data("show", store, "saga")["repairs"]
    assert repair == {"event": len(after), "kind": "rewound", "time": after[-1]["time"], "to": to}
    assert f"Repairs event {len(after)} rewound" in " ".join(text("show", store, "saga").split())


def test_show_leaves_out_a_saved_state_that_a_rewind_has_abandoned():
    cut = {"to": 2, "keep": 1, "until": 2, "ops": 0, "started": True}
    states = [
        Event(kind, payload=encode_arguments((n,)))
        for n, kind in enumerate(["created", "saved", "saved"])
    ]
    history = [*states, Event("rewound", detail=cut)]
    info = SimpleNamespace(id="a", name="a", waiting_for=[])
    assert last_start(info, history).arguments == [1]


def test_spawn_places_an_actor_and_show_says_where(store, ledger, serving):
    placing = "--label", "customer=42", "--label", "a=b=c", "--group", "acme", "--priority", "-3"
    text("spawn", store, "depot", '"box"', "--id", "depot", *placing)
    for _ in range(2):
        keyed = "--exist-ok", "--send", "other", "1", "--key", "k"
        text("spawn", store, "divider", "--id", "brief", "--timeout", "1ms", *keyed)
    assert data("show", store, "brief")["unread"] == 1
    with serving(orders.build(ledger), store):
        wait_until(lambda: "attempt 2" in invoke("show", store, "packer").stdout, "it has failed")
        assert "cancelled" in error("result", store, "brief")
        [worker] = data("workers", store)
        assert "depot" in text("workers", store, "--full").partition(worker["id"])[2]
    assert data("workers", store) == []
    shown = " ".join(text("show", store, "packer").split())
    assert "labels a=b=c customer=42 parent depot group acme priority -3" in shown
    assert "finished steps pack box" in shown and "Streams box at offset 1" in shown
    assert ids(store, "--label", "customer=42", "--newest-first") == ["packer", "depot"]
    assert ids(store, "--parent", "depot") == ids(store, "--contains", "PACK") == ["packer"]


def test_schedules_are_listed_paused_resumed_and_run(store):
    with perdure.connect_sync(store) as client:
        client.schedule("nightly", "order", 7, cron="0 2 * * *")
    assert data("pause-schedule", store, "nightly")["changed"] is True
    assert "nothing changed" in text("pause-schedule", store, "nightly")
    assert "nightly 0 2 * * * UTC paused order [7]" in " ".join(text("schedules", store).split())
    assert data("resume-schedule", store, "nightly")["changed"] is True
    assert [each["paused"] for each in data("schedules", store)] == [False]
    tick = "run-schedule", store, "nightly", "--at", "2020-01-31T02:00Z"
    assert [data(*tick)["created"] for _ in range(2)] == [True, False]
    assert "not a past tick" in error(*tick[:-1], "2020-01-31T03:00Z")
    extra = text("run-schedule", store, "nightly").strip()
    assert sorted(ids(store, "--name", "order")) == sorted([data(*tick)["id"], extra])


@pytest.mark.parametrize("awkward", [*AWKWARD][:3], ids=ascii)
def test_users_text_stays_text(store, ledger, awkward):
    placing = "--label", f"{awkward}={awkward}", "--group", awkward
    text("spawn", store, "saga", "--id", awkward, *placing)
    go_wrong(store, ledger, {awkward: ("saga",), "packer": ("packer", awkward)})
    schedule = awkward.replace("/", "")
    with perdure.connect_sync(store) as client:
        client.schedule(schedule, awkward, awkward, cron="0 2 * * *")
    for command, *words in (
        ["show", awkward],
        ["show", "packer"],
        ["retry", "--name", "saga", "--dry-run"],
        ["rewind", awkward, "1", "--force"],
        ["schedules"],
    ):
        printed = text(command, store, *words)
        assert printed.replace("\n", "").isprintable() and AWKWARD[awkward] in printed
