"""Spawning, sending, asking and fetching."""

from perdure.journal import writes as w
from perdure.journal.notices import Answered, Claimed, Delivered, News
from perdure.journal.rows import ActorRow, Address, Chunk, Filter
from perdure.mailbox.envelope import CANCEL, Envelope
from perdure.testing.conformance.rig import INBOX, Party, Rig, message


class Messages:
    def test_spawn_creates_a_runnable_actor(self, rig: Rig) -> None:
        assert rig.client.do(w.Spawn("x", "actor", b"start")) == w.OK
        row, now = rig.row("x"), rig.now
        assert row == ActorRow(row.uid, "x", "actor", "actor", wake=now, created=now, updated=now)
        assert rig.store.journal(row.uid, 1) == [Chunk(0, 1, b"start")]
        assert rig.client.receipt.now == rig.client.receipt.due == rig.store.now() == now

    def test_g8_a_taken_id_changes_nothing(self, rig: Rig) -> None:
        rig.a.spawn("x")
        again = w.Spawn("x", "other", b"again", send=message("x"))
        for _ in ("while it runs", "after its end"):
            before = rig.row("x")
            assert rig.client.do(again) == w.EXISTS
            assert rig.row("x") == before
            rig.client.do(w.Terminate("x", b"end", b""))

    def test_each_write_sees_those_before_it(self, rig: Rig) -> None:
        spawn = w.Spawn("x", "actor", b"start", send=message("x"), exist_ok=True)
        end = w.Terminate("x", b"end", b"")
        outcomes = rig.client.commit(
            message("x"), spawn, spawn, message("x"), end, spawn, w.Delete("x"), message("x"), spawn
        )
        assert len(outcomes.pop(6)) == 1
        assert outcomes == [w.NOT_FOUND, w.OK, w.EXISTS, w.OK, w.OK, w.ENDED, w.NOT_FOUND, w.OK]
        assert (rig.row("x").unread, rig.row("x").dead) == (1, 0)

    def test_a_claimed_spawn_is_heard_before_its_mail(self, rig: Rig) -> None:
        rig.a.claiming(w.Spawn("x", "actor", b"start", send=message("x")), message("x"))
        claimed, *delivered = rig.a.receipt.notices
        assert isinstance(claimed, Claimed)
        assert (claimed.actor.owner, claimed.actor.last, claimed.actor.unread) == ("a", 0, 0)
        assert (claimed.chunks, claimed.kv, claimed.channels) == ([Chunk(0, 1, b"start")], [], {})
        assert delivered == [Delivered(claimed.actor.uid, each) for each in rig.mail("x")]
        assert len(delivered) == 2

    def test_only_a_leaseholder_claims_what_it_spawns(self, rig: Rig) -> None:
        for id, worker in [("x", None), ("y", "stranger")]:
            party = Party(rig.store, worker)
            party.spawn(id)
            assert (party.receipt.notices, rig.row(id).owner) == ([], None)

    def test_positions_run_across_channels(self, rig: Rig) -> None:
        uid = rig.client.spawn("x")
        rig.client.commit(
            message("x", b"1\n2", b"3"), message("x", channel="s:go"), w.Cancel("x", b"why")
        )
        assert rig.mail("x") == [
            Envelope(INBOX, 2, 2, rig.now, b"1\n2"),
            Envelope(INBOX, 3, 1, rig.now, b"3"),
        ]
        assert rig.mail("x", CANCEL) == [Envelope(CANCEL, 5, 1, rig.now, b"why")]
        assert rig.store.mail(uid, INBOX, 1) == rig.mail("x")[:1]
        assert (rig.row("x").last, rig.row("x").unread) == (5, 4)
        assert rig.store.unread(uid) == {INBOX: 3, "s:go": 1}

    def test_text_and_bytes_come_back_as_they_were(self, rig: Rig) -> None:
        text, body = '\'; -- "{NULL,\\}" ? @actors $1 %s é😀', bytes(range(256)) * 4096
        uid = rig.client.spawn(text, name=text)
        send = w.Send(text, f"q:{text}", [(1, body), (1, b"")], key=text)
        assert rig.client.commit(send, send) == [w.OK, w.DUPLICATE]
        assert [each.body for each in rig.store.mail(uid, f"q:{text}", 9)] == [body, b""]
        assert [row.id for row in rig.store.actors(Filter(name=text, prefix=text))] == [text]

    def test_times_never_fall_when_the_clock_does(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.client.do(message("x"))
        first, rig.now = rig.now, rig.now - 500
        rig.a.do(message("x"))
        promised = rig.now = first + 500
        rig.a.turn("x")
        rig.now -= 1000
        rig.client.do(message("x"))
        assert [each.time for each in rig.mail("x")] == [first, first, promised]

    def test_an_empty_turn_holds_back_time_too(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.turn("x")
        promised = rig.now = rig.now + 500
        rig.a.turn("x", chunk=b"")
        rig.now -= 400
        rig.a.do(message("x"))
        assert rig.mail("x")[0].time == promised

    def test_a_refused_send_changes_nothing_and_spares_its_neighbours(self, rig: Rig) -> None:
        rig.client.spawn("x")
        rig.admit = lambda actor, envelope: w.FULL if actor.unread + envelope.count > 2 else None
        too_many = message("x", b"1", b"2", key="k", ticket="c1")
        outcomes = rig.client.commit(message("x"), too_many, message("x", key="k"))
        assert outcomes == [w.OK, w.FULL, w.OK]
        assert [each.last for each in rig.mail("x")] == [1, 2]
        assert rig.client.do(w.Cancel("x", b"")) == w.OK

    def test_a_spawn_whose_send_is_refused_creates_nothing(self, rig: Rig) -> None:
        rig.admit = lambda actor, envelope: w.Refusal(b"no")
        spawn = w.Spawn("x", "actor", b"start", send=message("x"))
        assert rig.a.claiming(spawn) == [w.Refusal(b"no")]
        assert (rig.a.receipt.notices, rig.store.actors(Filter())) == ([], [])

    def test_a_key_is_accepted_once_in_its_lifetime(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.a.spawn("y")
        keyed = message("x", key="k")
        assert rig.client.commit(keyed, keyed, message("y", key="k")) == [w.OK, w.DUPLICATE, w.OK]
        rig.a.turn("x", ending=w.Continue(b"next"))
        rig.now += w.KEY_LIFETIME - 1
        rig.a.beat()
        assert rig.client.do(keyed) == w.DUPLICATE
        rig.now += 1
        assert rig.client.do(keyed) == w.OK
        rig.a.end("x")
        assert rig.client.commit(keyed, message("x", key="new")) == [w.DUPLICATE, w.ENDED]

    def test_an_owner_hears_of_others_mail_once_and_first(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.client.commit(message("x"), message("x", channel="s:go"), message("x"))
        assert rig.client.receipt.notices == []
        rig.a.do(message("x"))
        news = News(uid, 3, {INBOX: 3, "s:go": 2}, 3)
        assert rig.a.receipt.notices == [news, Delivered(uid, rig.mail("x")[-1])]
        rig.a.poll()
        assert rig.a.receipt.notices == []
        rig.b.do(message("x"))
        rig.a.poll(actors=0, jobs=0)
        assert rig.a.receipt.notices == [News(uid, 5, {INBOX: 5, "s:go": 2}, 5)]

    def test_fetch_pages_by_position_and_size(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.client.do(message("x", *[b"12345"] * 2000))

        def positions(after: int, until: int, size: int) -> list[int]:
            return [each.last for each in rig.a.do(w.Fetch(uid, INBOX, after, until, size))]

        assert positions(2, 5, 999) == [3, 4, 5]
        assert positions(0, 2000, 1) == [1]
        assert positions(0, 2000, 10) == [1, 2]
        assert positions(0, 2000, 11) == [1, 2, 3]
        assert positions(100, 2000, 5 * 1500) == list(range(101, 1601))
        assert positions(2000, 9999, 999) == []

    def test_a_fetch_that_is_not_needed_stays_under_its_size(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.client.do(message("x", b"12345", b"12345"))
        pages = rig.a.commit(*(w.Fetch(uid, INBOX, 0, 2, size, False) for size in (4, 9, 11)))
        assert [len(page) for page in pages] == [0, 1, 2]

    def test_fetch_sees_the_whole_commit(self, rig: Rig) -> None:
        uid = rig.a.spawn("x")
        rig.a.do(message("x", b"1", b"2\n3"))
        turn = rig.a.turn_of("x", taken={INBOX: (2, 1)}, read=2)
        fetched, *_ = rig.a.commit(w.Fetch(uid, INBOX, 0, 99, 999), turn, message("x", b"4"))
        assert [each.payloads() for each in fetched] == [[b"3"], [b"4"]]

    def test_a_clients_reply_is_kept_until_it_is_forgotten(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.client.commit(message("x", ticket="c1"), message("x", ticket="c2"))
        asked = [("x", "c1"), ("x", "c2"), ("nobody", "c1")]
        assert [each.ticket for each in rig.mail("x")] == ["c1", "c2"]
        assert rig.store.replies(asked) == []
        rig.a.turn("x", w.Reply("c1", w.OK, b"yes"), w.Reply("c1", w.OK, b"twice"))
        answered = [Answered("x", "c1", w.OK, b"yes")]
        assert rig.a.heard(Answered) == rig.store.replies(asked) == answered
        assert rig.client.commit(*(w.Forget(*each) for each in asked)) == [w.OK] * 3
        rig.a.turn("x", w.Reply("c2", w.OK, b"unwanted"))
        assert rig.store.replies(asked) == []

    def test_an_unforgotten_reply_lasts_as_long_as_a_key(self, rig: Rig) -> None:
        rig.a.spawn("x")
        rig.client.commit(message("x", ticket="k1", key="k"), message("x", ticket="open"))
        rig.a.turn("x", w.Reply("k1", w.OK, b"yes"))
        rig.now += w.KEY_LIFETIME - 1
        rig.a.beat()
        assert rig.client.do(message("x", ticket="k1", key="k")) == w.DUPLICATE
        assert len(rig.store.replies([("x", "k1")])) == 1
        rig.now += 2
        rig.a.beat()
        rig.a.turn("x", w.Reply("open", w.OK, b"late"))
        kept = rig.store.replies([("x", "k1"), ("x", "open")])
        assert kept == [Answered("x", "open", w.OK, b"late")]

    def test_an_actors_ask_is_answered_once_as_a_result(self, rig: Rig) -> None:
        ticket = Address(rig.a.spawn("asker"), 1, 7).ticket
        rig.b.spawn("x")
        rig.a.turn("asker", w.Post(7, message("x"), ask=True))
        assert (rig.mail("x")[0].ticket, rig.results("asker")) == (ticket, [])
        for _ in range(2):
            rig.b.turn("x", w.Reply(ticket, w.ERROR, b"no"))
        assert rig.results("asker") == [(7, w.ERROR, b"no")]

    def test_all_who_repeat_a_keyed_request_get_its_reply(self, rig: Rig) -> None:
        rig.a.spawn("asker")
        rig.b.spawn("x")
        request = message("x", key="k", ticket="kk")
        rig.a.turn("asker", w.Post(1, request, ask=True), w.Post(2, request, ask=True))
        assert (rig.client.do(request), len(rig.mail("x"))) == (w.DUPLICATE, 1)
        rig.b.turn("x", w.Reply("kk", w.OK, b"yes"))
        rig.a.turn("asker", w.Post(3, request, ask=True))
        assert rig.results("asker") == [(op, w.OK, b"yes") for op in (1, 2, 3)]
        assert rig.store.replies([("x", "kk")])[0].body == b"yes"

    def test_a_post_has_its_outcome_as_a_result(self, rig: Rig) -> None:
        rig.a.spawn("x")
        entity = message("e", create=w.Spawn("e", "actor", b"start"))
        rig.a.turn(
            "x",
            w.Post(1, message("nobody")),
            w.Post(2, message("x")),
            w.Post(3, entity),
            w.Post(4, entity),
            w.Post(5, entity, ask=True),
        )
        outcomes = [(op, outcome) for op, outcome, _ in rig.results("x")]
        assert outcomes == [(1, w.NOT_FOUND), (2, w.OK), (3, w.OK), (4, w.OK)]
        assert [bool(each.ticket) for each in rig.mail("e")] == [False, False, True]
        assert rig.row("x").unread == 1
