"""Held writes, withdrawn asks and deadlocks."""

import json

from perdure.journal import writes as w
from perdure.journal.held import Prior
from perdure.journal.notices import Claimed
from perdure.journal.rows import Address
from perdure.mailbox.envelope import WITHDRAWALS
from perdure.testing.conformance.rig import INBOX, Rig, message


def _ask(rig: Rig, asker: str, target: str) -> w.Dependency:
    """Ask as operation 1 of an actor of the worker `a`."""
    rig.a.turn(asker, w.Post(1, message(target), ask=True))
    rig.now += 1
    return w.Dependency(target, INBOX, Address(rig.row(asker).uid, 1, 1).ticket)


def _withdrawals(rig: Rig, id: str) -> list[w.Withdrawal]:
    return [w.Withdrawal(*json.loads(each.body)) for each in rig.mail(id, WITHDRAWALS)]


class Asks:
    def test_g15_a_trial_answers_after_its_prior_writes_and_changes_nothing(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.client.spawn("y")
        spawn = w.Spawn("z", "actor", b"start")
        trials: list[tuple[w.Send | w.Spawn, Prior, w.Outcome]] = [
            (message("y", key="k"), Prior(), w.OK),
            (message("y", key="k"), Prior(repeat=True), w.DUPLICATE),
            (spawn, Prior(), w.OK),
            (spawn, Prior("actor"), w.EXISTS),
            (message("z"), Prior(), w.NOT_FOUND),
            (message("z"), Prior("actor"), w.OK),
        ]
        rig.a.turn("x", *(w.Trial(op, *each[:2]) for op, each in enumerate(trials, 1)))
        assert [outcome for _, outcome, _ in rig.results("x")] == [each[2] for each in trials]
        assert rig.mail("y") == []
        assert rig.client.commit(message("y", key="k"), spawn) == [w.OK, w.OK]

    def test_g15_a_turn_delivers_all_of_its_held_writes_or_none(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.client.spawn("y")
        both = w.Deliver(message("y")), w.Deliver(message("z"))
        assert rig.a.do(rig.a.turn_of("x", *both)) == w.FENCED
        [claimed] = rig.a.heard(Claimed)
        assert claimed.advice is not None
        assert claimed.advice.refused == ("z", w.NOT_FOUND)
        assert (rig.mail("y"), rig.row("x").turn) == ([], 0)

        rig.a.turn("x", w.Deliver(w.Spawn("z", "actor", b"start")), *both)
        assert (len(rig.mail("y")), len(rig.mail("z")), rig.results("x")) == (1, 1, [])

    def test_g16_a_dropped_ask_to_an_unowned_actor_is_buried_for_good(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.client.spawn("y")
        _ask(rig, "x", "y")
        rig.a.turn("x", w.DropAsk(1, "y", INBOX, ""))
        assert rig.client.do(w.Redrive("y")) == 0
        assert (rig.mail("y"), rig.row("y").unread, rig.row("y").dead) == ([], 0, 1)

    def test_g16_an_owner_says_whether_a_dropped_ask_was_unread(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.b.spawn("y")
        wait = _ask(rig, "x", "y")
        rig.a.turn("x", w.DropAsk(1, "y", INBOX, ""))
        withdrawals = _withdrawals(rig, "y")
        assert withdrawals == [w.Withdrawal(INBOX, 1, wait.ticket)]
        assert (rig.row("y").unread, rig.row("y").dead) == (1, 0)

        rig.b.turn("y", taken={WITHDRAWALS: (2, 0)}, withdrawn=withdrawals)
        assert (rig.mail("y"), rig.row("y").unread, rig.row("y").dead) == ([], 0, 1)

    def test_g16_the_newest_ask_fails_once_all_of_a_circle_are_blocked(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.spawn("y")
        older, newer = _ask(rig, "x", "y"), _ask(rig, "y", "x")
        rig.a.turn("y", chunk=b"", blocked_on=[newer])
        assert _withdrawals(rig, "x") == []
        rig.a.turn("x", chunk=b"", blocked_on=[older])
        [withdrawal] = _withdrawals(rig, "x")
        assert (withdrawal.ticket, _withdrawals(rig, "y")) == (newer.ticket, [])

        rig.a.turn("x", chunk=b"", taken={WITHDRAWALS: (2, 0)}, withdrawn=[withdrawal])
        [(op, outcome, body)] = rig.results("y")
        assert (op, outcome, b"Deadlock" in body) == (1, w.ERROR, True)

    def test_g16_an_ask_that_was_read_before_its_withdrawal_is_still_a_wait(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.spawn("y")
        older, newer = _ask(rig, "x", "y"), _ask(rig, "y", "x")
        rig.a.turn("y", chunk=b"", blocked_on=[newer])
        rig.a.turn("x", chunk=b"", blocked_on=[older])
        rig.a.turn("x", taken={INBOX: (1, 0), WITHDRAWALS: (2, 0)}, read=1, blocked_on=[older])
        assert [each.ticket for each in _withdrawals(rig, "y")] == [older.ticket]
