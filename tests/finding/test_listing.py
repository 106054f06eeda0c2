"""Listing, paging and counting, against a plain list of the same actors."""

import random
from dataclasses import dataclass

import pytest
from store_tools import rig_at

import perdure
from perdure.client import listing
from perdure.journal import writes as w
from perdure.plugins.sql import listing as sql
from perdure.testing.conformance.endings import call

pytestmark = pytest.mark.anyio

PARTS = ("a", "A", "b", "é", "É", "ж", "Ж", "%", "_", "!", "\\", "/", " ", "\U0010ffff")
STATUSES = ("running", "completed", "failed", "cancelled")


@dataclass
class Known:
    id: str
    name: str
    labels: dict
    parent: str | None
    status: str = "running"

    def matches(self, name=None, status=None, prefix="", contains="", labels=None, parent=None):
        return (
            name in (None, self.name)
            and parent in (None, self.parent)
            and (status is None or self.status in status)
            and self.id.startswith(prefix)
            and contains.lower() in self.id.lower()
            and (labels or {}).items() <= self.labels.items()
        )


def text(pick, most):
    return "".join(pick.choices(PARTS, k=pick.randint(1, most)))


def some_labels(pick):
    return {key: pick.choice("112") for key in "xy" if pick.random() < 0.6}


def populate(url, pick):
    """The actors, the oldest first. The first three call some of the others."""
    ids = [*dict.fromkeys(text(pick, 4) for _ in range(80))]
    known = []
    with rig_at(url) as rig:
        for number, id in enumerate(ids):
            if number > 2 and pick.random() < 0.4:
                parent = pick.choice(known[:3])
                rig.a.turn(parent.id, call(number, id))
                known.append(Known(id, rig.row(id).name, parent.labels, parent.id))
            else:
                known.append(Known(id, pick.choice(["actor", "parent"]), some_labels(pick), None))
                rig.a.spawn(id, known[-1].name, labels=known[-1].labels)
        for each in known[3:]:
            each.status = pick.choices(STATUSES, [5, 5, 2, 1])[0]
            if each.status != "running":
                rig.a.end(each.id, each.status, b"")
        gone = [each for each in known[::5] if each.status != "running"]
        rig.client.commit(*(w.Delete(each.id) for each in gone))
    return [each for each in known if each not in gone]


def some_filters(pick, known):
    choices = {
        "name": pick.choice(["actor", "parent"]),
        "status": pick.sample(STATUSES, pick.randint(0, 3)),
        "prefix": text(pick, 1),
        "contains": text(pick, 2),
        "labels": some_labels(pick),
        "parent": pick.choice(known[:3]).id,
    }
    return dict(pick.sample([*choices.items()], pick.randint(0, 3)))


def ids_of(infos):
    return [info.id for info in infos]


@pytest.mark.parametrize("few", [1, 6])
async def test_every_way_of_listing_agrees_with_a_plain_list(store_url, monkeypatch, few):
    pick = random.Random(few)
    known = populate(store_url, pick)
    monkeypatch.setattr(sql, "_FEW", few)
    monkeypatch.setattr(sql, "_MANY", 5 * few)
    monkeypatch.setattr(listing, "_SCAN", 13)
    monkeypatch.setattr(listing, "_ROWS", 7)
    found = 0
    async with perdure.connect(store_url) as client:
        for _ in range(30):
            filters, newest = some_filters(pick, known), pick.random() < 0.5
            ordered = known[::-1] if newest else sorted(known, key=lambda each: each.id)
            wanted = [each.id for each in ordered if each.matches(**filters)]
            found += len(wanted)
            asked = filters | {"newest_first": newest}
            assert ids_of([i async for i in client.list(**asked)]) == wanted, asked

            place, limit = pick.randrange(len(ordered)), pick.randint(0, 12)
            later = [each.id for each in ordered[place + 1 :] if each.id in wanted]
            listed = client.list(after=ordered[place].id, limit=limit, **asked)
            assert ids_of([i async for i in listed]) == later[:limit], asked
            assert await client.count(**filters) == len(wanted), filters
            assert await client.count(limit=limit, **filters) == min(limit, len(wanted)), filters

            asked |= {"limit": limit + 3, "scan": pick.choice([None, 9, 30])}
            page = await client.page(**asked)
            seen = ids_of(page.actors)
            assert page.previous is None
            while page.next is not None:
                assert asked["scan"] or len(page.actors) == asked["limit"]
                page = await client.page(after=page.next, **asked)
                seen += ids_of(page.actors)
            assert seen == wanted, asked
            seen = ids_of(page.actors)
            while page.previous is not None:
                page = await client.page(before=page.previous, **asked)
                assert len(page.actors) <= asked["limit"]
                seen = ids_of(page.actors) + seen
            assert seen == wanted, asked
            if page.next is not None:
                rest = await client.page(after=page.next, **filters, newest_first=newest, limit=99)
                assert ids_of(page.actors + rest.actors) == wanted, asked
    assert found > 200


async def test_a_scan_stops_where_it_is_told_and_goes_on_from_there(store_url):
    async with perdure.connect(store_url) as client:
        for number in range(30):
            await client.spawn("order", id=f"order-{number:02}")
        first = await client.page(contains="-25", scan=20)
        second = await client.page(contains="-25", scan=20, after=first.next)
    assert (first.actors, first.next) == ([], "order-19")
    assert (ids_of(second.actors), second.next) == (["order-25"], None)


@pytest.mark.parametrize("newest_first", [False, True])
async def test_a_cursor_outlives_its_actor(store_url, newest_first):
    async with perdure.connect(store_url) as client:
        for id in "abc":
            await client.spawn("order", id=id)
        first = await client.page(limit=2, newest_first=newest_first)
        await client.ref("b").terminate()
        await client.delete("b")
        second = await client.page(after=first.next, newest_first=newest_first)
        back = await client.page(before=second.previous, newest_first=newest_first)
    assert ids_of(back.actors + second.actors) == sorted("ac", reverse=newest_first)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"after": "a", "before": "b"}, "not both"),
        ({"after": "a", "newest_first": True}, "in this order"),
        ({"after": "9" * 30, "newest_first": True}, "in this order"),
        ({"before": "a\0"}, "NUL"),
        ({"limit": 0}, "a limit"),
        ({"scan": 0}, "scan"),
        ({"label": {"a": "b"}}, "no filter"),
    ],
)
async def test_a_bad_page_is_refused(options, problem):
    async with perdure.connect(":memory:") as client:
        with pytest.raises(perdure.PerdureError, match=problem):
            await client.page(**options)
