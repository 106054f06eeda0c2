"""Classes that have gained or lost a field, and actors that began under the first rules."""

from dataclasses import dataclass
from typing import Annotated

import pytest
from engine.rig import EPOCH, Rig, start
from pydantic import AfterValidator

import perdure
from perdure import Activity
from perdure.engine.effects import opening_chunk, read_job
from perdure.engine.evolving import payloads_agree
from perdure.journal import codec, events, writes
from perdure.journal.events import Event
from perdure.journal.rows import Chunk
from perdure.journal.signature import encode_arguments

app = perdure.App()


@dataclass
class Point:
    x: int
    gained: int = 0


@app.actor
async def mover(ctx, point: Point) -> Point:
    return point


@app.entity
@dataclass
class Board:
    def put(self, ctx, point: Point): ...

    def lift(self, ctx, point: Point): ...


@Activity
def plot(point: Point): ...


def arguments(point):
    return encode_arguments((point,))


def call(point, method="put"):
    return codec.encode({"method": method, "args": [point]})


def agree(kind, name, recorded, given):
    command = Event(kind, 1, name, detail={"id": "Board:one", "create": "Board"}, payload=given)
    return payloads_agree(app._catalog, mover, recorded, command)


@pytest.mark.parametrize(
    "kind, name, encode",
    [
        (events.COMPLETED, "", codec.encode),
        (events.CONTINUED, "", arguments),
        (events.SPAWN, "mover", arguments),
        (events.SEND, "q:calls", call),
    ],
)
def test_a_command_matches_its_record_but_for_a_field_that_was_gained(kind, name, encode):
    assert agree(kind, name, encode({"x": 1}), encode({"x": 1, "gained": 0}))
    assert not agree(kind, name, encode({"x": 1}), encode({"x": 2, "gained": 0}))


def test_a_call_of_another_method_does_not_match():
    assert not agree(events.SEND, "q:calls", call({"x": 1}), call({"x": 1}, "lift"))


def from_newer_code(definition):
    rig = Rig(definition, Point(1))
    chunk = opening_chunk(definition.name, EPOCH, "seed", "", {}, arguments({"x": 1, "new": 2}))
    rig.stored.chunks[0] = rig.stored.arguments = Chunk(0, 1, chunk)
    return rig.work()


def test_an_actor_whose_argument_has_an_unknown_field_is_offered_to_other_workers():
    rig = from_newer_code(mover)
    assert rig.stored.turns[-1].ending.fallback and "no field new" in rig.error.message


@pytest.mark.parametrize("rules", [1, 2])
def test_a_job_passes_on_an_unknown_field_unless_under_the_first_rules(monkeypatch, rules):
    monkeypatch.setattr(events, "NEWEST_RULES", rules)
    [job] = from_newer_code(plot).effects(writes.Schedule)
    assert (b'"new"' in read_job(job.body)[4]) == (rules == 2)


Format = Annotated[int, AfterValidator(lambda _: 1 if codec.FORMAT_1.get() else 2)]


@pytest.mark.parametrize("rules", [1, 2])
def test_an_actor_s_values_are_read_in_the_format_of_its_rules(monkeypatch, rules):
    monkeypatch.setattr(events, "NEWEST_RULES", rules)

    async def actor(ctx):
        return await ctx.ask("bob", "q", None, Format)

    rig = start(actor)
    assert rig.finish(0, op=rig.effects(writes.Post)[0].op).work().result == rules
