"""Natively bound values, and the order of claims."""

import pytest
from store_tools import rig_at

from perdure.journal import writes as w
from perdure.journal.notices import Claimed
from perdure.journal.rows import SUSPECT_AT, KvEntry
from perdure.plugins.sql import changes
from perdure.plugins.sqlite.session import _native
from perdure.testing.conformance.rig import message


@pytest.fixture
def rig(store_url):
    with rig_at(store_url) as rig:
        yield rig
        assert rig.store.check() == []


def test_sqlite_is_given_no_value_that_needs_an_adapter():
    rows = [1, "q", 1, 1, 0, "", "", b"body", 1, "q", 2, 1, 0, "", "", b""]
    assert set(map(type, _native(changes.ADD_MAIL, 2, rows))) == {int, str, bytearray}
    assert None not in _native(changes.PUT_KV, 2, [1, 1, "a", 0, None, 1, 1, "b", 0, b"1"])


def test_nulls_and_empty_bytes_stay_apart_in_a_statement_of_many_rows(rig):
    rig.client.commit(*(w.Spawn(id, "actor", b"start") for id in "xy"))
    assert [(row.owner, row.parent, row.result) for row in map(rig.row, "xy")] == [
        (None, None, b"")
    ] * 2
    bodies = [b"", b"\0\xff", b"nan"]
    rig.client.do(message("x", *bodies))
    assert [(type(e.body), e.body) for e in rig.mail("x")] == [(bytes, body) for body in bodies]
    uid = rig.a.spawn("z")
    rig.a.turn("z", new_base=[KvEntry("kept", b"1", 0), KvEntry("gone", b"2", 0)])
    rig.a.turn("z", changes=[KvEntry("gone", None, 0), KvEntry("new", b"3", 0)])
    rig.a.turn("z", new_base=[], wake=rig.now)
    rig.a.do(w.Release(uid))
    rig.b.poll()
    [entries] = [claim.kv for claim in rig.b.heard(Claimed) if claim.actor.uid == uid]
    assert {entry.key: entry.value for entry in entries} == {"kept": b"1", "new": b"3"}


@pytest.mark.parametrize(("room", "expected"), [(0, ["s1"]), (1, ["s1"]), (2, ["s1", "plain"])])
def test_one_suspect_is_claimed_first_and_uses_room(rig, room, expected):
    for id in ("s1", "s2"):
        rig.client.spawn(id)
    for _ in range(SUSPECT_AT):
        rig.a.poll()
        rig.a.claiming(*(w.Release(rig.row(id).uid, blame=True) for id in ("s1", "s2")))
    rig.client.spawn("plain")
    assert rig.a.poll(actors=room, suspect=True) <= rig.now  # More is left.
    assert [claim.actor.id for claim in rig.a.heard(Claimed)] == expected
