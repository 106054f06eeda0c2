import copy
import zlib
from contextlib import closing

import pytest

from perdure.journal import writes
from perdure.journal.errors import StoreError
from perdure.journal.limits import Limits
from perdure.journal.notices import Claimed
from perdure.journal.rows import Filter, Job, KvEntry
from perdure.mailbox.envelope import Envelope
from perdure.plugins.hookspecs import hookimpl
from perdure.plugins.manager import Plugins
from perdure.plugins.policies import Defaults
from perdure.plugins.sealing import SealedStore


class Scramble:
    @hookimpl
    def perdure_encode_payload(self, data):
        return b"X" + bytes(byte ^ 0x55 for byte in data)

    @hookimpl
    def perdure_decode_payload(self, data):
        return bytes(byte ^ 0x55 for byte in data[1:]) if data.startswith(b"X") else None


class Compress:
    @hookimpl
    def perdure_encode_payload(self, data):
        return b"Z" + zlib.compress(data) if len(data) > 20 else None

    @hookimpl
    def perdure_decode_payload(self, data):
        return zlib.decompress(data[1:]) if data.startswith(b"Z") else None


class CompressFirst(Compress):
    @hookimpl(tryfirst=True)
    def perdure_encode_payload(self, data):
        return super().perdure_encode_payload(data)


class WrongKey(Scramble):
    @hookimpl
    def perdure_decode_payload(self, data):
        raise ValueError("wrong key")


LONG = b'"' + b"secret" * 100 + b'"'


@pytest.fixture
def opened(tmp_path):
    def opened(*plugins):
        manager = Plugins(plugins, Defaults(Limits(), None, float))
        return closing(manager.open_store(str(tmp_path / "store.db"), durability="process"))

    return opened


def spawn(store, id, chunk):
    store.commit(None, [writes.Spawn(id, "chat", chunk)])


def first_chunk(store, id):
    [row] = store.actors(Filter(ids=[id]))
    return store.journal(row.uid, 1)[0].body


def test_without_payload_plugins_the_store_is_not_wrapped(opened):
    with opened() as store:
        assert not isinstance(store, SealedStore)


def test_the_wrapper_offers_no_way_around_the_sealing(opened):
    with opened(Scramble()) as store:
        assert not any(
            hasattr(store, name) for name in ("commit_now", "commit_through", "database")
        )


def test_no_users_bytes_reach_the_file_and_all_come_back(opened, tmp_path):
    with opened(Scramble()) as store:
        send = writes.Send("a", "q:in", [(2, b"secret1\nsecret2")], ticket="t")
        room = writes.Poll(frozenset(["chat"]), {"charge": None}, 0, 1, False, 0, False, 1, 1)
        start = writes.Spawn("a", "chat", b"secret chunk", send=send)
        receipt = store.commit("w", [writes.Join(["chat"], 10**9), start, room])
        [claimed] = [notice for notice in receipt.notices if isinstance(notice, Claimed)]
        uid = claimed.actor.uid
        assert claimed.chunks[0].body == b"secret chunk"
        assert store.mail(uid, "q:in", 9)[0].payloads() == [b"secret1", b"secret2"]

        turn = writes.Turn(uid, 0, 2, None, b"secret turn", b"secret wait")
        turn.changes, turn.custom_status = [KvEntry("k", b"secret kv", 1)], b"secret status"
        turn.effects = [
            writes.Schedule(1, "charge", b"secret job"),
            writes.Reply("t", writes.OK, b"secret reply"),
            writes.Bury(Envelope("q:in", 1, 1, 0, b"secret letter"), b"secret reason"),
        ]
        untouched = copy.deepcopy(turn)
        receipt = store.commit("w", [turn, writes.Fetch(uid, "q:in", 0, 2, 999), room])
        assert turn == untouched
        assert receipt.outcomes[1][0].body == b"secret1\nsecret2"
        [job] = [notice for notice in receipt.notices if isinstance(notice, Job)]
        assert (job.body, job.last_error) == (b"secret job", b"")

        store.commit("w", [writes.Reschedule(job.address, job.claim, 10**9, b"secret error")])
        assert store.jobs(uid, 9)[0].last_error == b"secret error"
        assert store.kv(uid) == [KvEntry("k", b"secret kv", 1)]
        assert store.replies([("a", "t")])[0].body == b"secret reply"
        assert store.dead_letters(uid, 0, 9)[0].envelope.body == b"secret letter"
        assert store.journal(uid, 1)[1].body == b"secret turn"
        [row] = store.actors(Filter())
        assert (row.waiting, row.custom_status) == (b"secret wait", b"secret status")

        store.commit("w", [writes.Terminate("a", b"secret end", b"secret reason")])
        assert store.actors(Filter())[0].result == b"secret reason"
        store.commit("w", [writes.Reset([], leave=True)])
        assert "secret" not in repr(list(store.dump()))
        at_rest = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"charge" in at_rest
    assert b"secret" not in at_rest


@pytest.mark.parametrize("plugins", [(Compress(), Scramble()), (Scramble(), CompressFirst())])
def test_plugins_encode_in_order_and_decode_in_the_opposite_order(opened, plugins):
    with opened(*plugins) as store:
        spawn(store, "a", LONG)
        assert first_chunk(store, "a") == LONG
    with opened() as store:
        compressed = Compress().perdure_encode_payload(LONG)
        assert first_chunk(store, "a") == b"\0\2" + Scramble().perdure_encode_payload(compressed)


def test_what_was_written_before_a_plugin_came_is_still_read(opened):
    with opened() as store:
        spawn(store, "bare", b"Xbare")
    with opened(Compress()) as store:
        spawn(store, "long", LONG)
    with opened(Compress(), Scramble()) as store:
        assert [first_chunk(store, "bare"), first_chunk(store, "long")] == [b"Xbare", LONG]


def test_what_no_plugin_changed_needs_no_plugin(opened):
    with opened(Compress()) as store:
        spawn(store, "a", b"short")
    with opened() as store:
        assert first_chunk(store, "a") == b"short"


@pytest.mark.parametrize("plugins", [(Compress(), WrongKey()), (Scramble(),), (Compress(),)])
def test_what_cannot_be_decoded_stays_sealed_and_can_be_written_back(opened, plugins, caplog):
    with opened(Compress(), Scramble()) as store:
        spawn(store, "a", LONG)
    with opened(*plugins) as store:
        sealed = first_chunk(store, "a")
        spawn(store, "copy", sealed)
    assert sealed.startswith(b"\0")
    assert "perdure_decode_payload failed" in caplog.text
    with opened(Compress(), Scramble()) as store:
        assert first_chunk(store, "copy") == LONG


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: "text"])
def test_an_encoder_that_fails_writes_nothing(opened, fault):
    class Faulty(Scramble):
        @hookimpl
        def perdure_encode_payload(self):
            return fault()

    with opened(Faulty()) as store:
        with pytest.raises(StoreError, match="perdure_encode_payload failed"):
            spawn(store, "a", b"chunk")
        assert store.actors(Filter()) == []


def test_admission_sees_the_message_unsealed(opened):
    seen = []

    class Gate:
        @hookimpl
        def perdure_admit(self, envelope):
            seen.append(envelope.body)

    with opened(Scramble(), Gate()) as store:
        spawn(store, "a", b"chunk")
        store.commit(None, [writes.Send("a", "q:in", [(1, b'"hello"')])])
    assert seen == [b'"hello"']
