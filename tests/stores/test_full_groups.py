"""Actors that wait while very many groups are at their limit."""

import pytest
from store_tools import rig_at

from perdure.journal import writes as w
from perdure.journal.notices import Claimed

GROUPS = 300


class Tenants:
    """Each group has one actor running, and two waiting."""

    def __init__(self, rig):
        self.rig, self.turns = rig, {}
        for place in "abc":
            spawns = [w.Spawn(f"{place}{n}", "actor", b"", group=str(n)) for n in range(GROUPS)]
            rig.client.commit(*spawns)
            rig.now += 1
        assert sorted(self.claim(rig.a)) == sorted(f"a{n}" for n in range(GROUPS))

    def claim(self, worker, most=1):
        quotas, ids = {"actor": w.Quota("actor", None, None, most)}, []
        while True:
            due = worker.poll(actor_quotas=quotas, turns=self.turns)
            ids += [claim.actor.id for claim in worker.heard(Claimed)]
            if due != self.rig.now and not worker.heard(Claimed):
                return ids


@pytest.fixture
def tenants(store_url):
    with rig_at(store_url) as rig:
        yield Tenants(rig)
        assert rig.store.check() == []


def test_a_claim_stops_passing_full_groups(tenants, monkeypatch):
    worker, groups = tenants.rig.a, []
    for _ in range(2):
        assert tenants.claim(worker) == []
    db = worker.store.database.writer
    query = db.query

    def counted(sql, *params, **rows):
        answer = [*query(sql, *params, **rows)]
        groups.extend(answer if "number - 1" in sql else ())
        return answer

    monkeypatch.setattr(db, "query", counted)
    tenants.rig.client.spawn("late", group="new")
    assert tenants.claim(worker) == ["late"]
    assert 0 < len(groups) < 100


def test_each_ending_lets_the_next_of_its_group_start(tenants):
    worker = tenants.rig.a
    for ending, starting in ("ab", "bc"):
        assert tenants.claim(worker) == []
        worker.commit(*(w.Terminate(f"{ending}{n}", b"end", b"") for n in range(0, GROUPS, 2)))
        assert set(tenants.claim(worker)) == {f"{starting}{n}" for n in range(0, GROUPS, 2)}


def test_a_worker_with_a_higher_limit_finds_the_waiting_actors(tenants):
    assert tenants.claim(tenants.rig.a) == []
    assert set(tenants.claim(tenants.rig.b, most=2)) == {f"b{n}" for n in range(GROUPS)}


def test_a_waiting_actor_can_be_cancelled(tenants):
    assert tenants.claim(tenants.rig.a) == []
    tenants.rig.client.commit(*(w.Cancel(f"c{n}", b"") for n in range(GROUPS)))
    assert set(tenants.claim(tenants.rig.a)) == {f"c{n}" for n in range(GROUPS)}
