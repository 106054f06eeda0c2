"""Starting, messaging and repairing actors."""

import json

import pytest
from cli import shop
from cli.running import data, error, invoke, text


def test_an_actor_is_spawned_messaged_and_awaited(store_url, serving):
    spawned = invoke("spawn", store_url, "till", "100", "--send", "amounts", "1")
    assert "a worker that has registered till" in spawned.stderr
    id = spawned.stdout.strip()
    assert data("spawn", store_url, "till", "--id", id, "--exist-ok") == {
        "id": id,
        "created": False,
    }
    assert data("send", store_url, id, "amounts", "20", "--key", "k")["sent"] is True
    assert "Sent nothing" in text("send", store_url, id, "amounts", "20", "--key", "k")
    assert "Sent 2 messages" in text("send", store_url, id, "amounts", "[300, 0]", "--many")
    assert "still running" in error("result", store_url, id, "--timeout", "10ms")
    with serving(shop.app, store_url):
        assert text("result", store_url, id) == "421\n"
    assert text("result", store_url, id, "--timeout", "0") == "421\n"


def test_a_signal_and_a_request_are_answered(filled, serving):
    text("spawn", filled, "oracle", "--id", "delphi")
    text("spawn", filled, "approval", "--id", "second")
    assert "has not replied" in error("ask", filled, "delphi", "other", "1", "--timeout", "0.01")
    with serving(shop.app, filled):
        text("signal", filled, "awaiting-signal", "approved", '{"by": "ada"}')
        text("signal", filled, "second", "approved")
        assert data("result", filled, "awaiting-signal") == {"by": "ada"}
        assert data("result", filled, "second") is None
        assert json.loads(text("ask", filled, "delphi", "questions", '"why"')) == ["why", 42]


@pytest.mark.parametrize(
    ("id", "why"),
    [("failed", "Fail: out of stock"), ("stalled", "unlucky"), ("cancelled", "changed my mind")],
)
def test_a_result_that_will_not_come_is_an_error(filled, id, why):
    assert why in error("result", filled, id, code=1)


def test_cancel_needs_a_worker_and_terminate_does_not(filled, serving):
    assert data("terminate", filled, "stalled", "--reason", "enough")["changed"] is True
    assert "enough" in error("result", filled, "stalled")
    assert data("cancel", filled, "idle", "--reason", "closing")["changed"] is True
    assert data("show", filled, "idle")["status"] == "running"
    with serving(shop.app, filled):
        assert "closing" in error("result", filled, "idle")
    for command in ("cancel", "terminate", "resume"):
        assert "nothing changed" in text(command, filled, "idle")


def test_resume_has_a_stalled_actor_try_again(filled):
    assert data("resume", filled, "stalled") == {"id": "stalled", "changed": True}
    assert data("show", filled, "stalled")["status"] == "running"


def test_redrive_moves_dead_letters_to_a_mailbox(filled):
    assert "has ended" in error("redrive", filled, "with-leftovers")
    assert data("redrive", filled, "with-leftovers", "--to", "idle")["moved"] == 1
    assert "Moved 1 dead letter to the mailbox of idle" in text("redrive", filled, "idle")
    shown = data("show", filled, "idle")
    assert ([m["value"] for m in shown["messages"]], shown["dead"]) == ([6, 9, "two"], [])
