"""G10 and G14: a change made in place to a KV value is stored, and the rest stays as it was."""

import enum
from dataclasses import dataclass
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, PlainSerializer, PlainValidator

import perdure
from perdure import testing

pytestmark = pytest.mark.anyio


async def stored(value, change, read_as, hint):
    """The value after `change`, as it is then decoded from the KV."""
    app, found = perdure.App(), []

    @app.actor
    async def keeper(ctx):
        ctx.kv["k"] = value
        held = ctx.kv.get("k", type=read_as)
        await ctx.sleep(1)
        change(held)
        await ctx.sleep(1)
        # Reading as another type decodes what was stored.
        found.append(ctx.kv.get("k", type=hint | None))

    async with testing.open(app) as rt:
        await (await rt.spawn(keeper)).result()
    return found[-1]


class Colour(enum.Enum):
    RED = "red"


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    colour: Colour | None = None
    tags: list[str] = []


@dataclass
class Order:
    id: int


@dataclass
class Refund:
    id: int


async def test_g10_appending_with_no_type_leaves_the_other_records_as_they_were():
    before = [
        Patch(name="Bob"),
        Order(1),
        Refund(1),
        Patch.model_construct(name=5, colour=Colour.RED),
    ]
    hint = list[Patch | Order | Refund]
    after = await stored(before, lambda items: items.append(Refund(2)), Any, hint)
    assert after == [*before, Refund(2)]
    assert after[0].model_dump(exclude_unset=True) == {"name": "Bob"}


async def test_g10_a_field_that_is_changed_through_a_dict_counts_as_set():
    def change(patch):
        patch["name"] = "Bob"
        patch["tags"].append("new")

    after = await stored(Patch(), change, Any, Patch)
    assert after.model_dump(exclude_unset=True) == {"name": "Bob", "tags": ["new"]}


async def test_g10_setting_a_field_to_its_default_is_a_change():
    after = await stored(Patch(), lambda patch: setattr(patch, "email", None), Patch, Patch)
    assert after.model_dump(exclude_unset=True) == {"email": None}


@dataclass(slots=True)
class Slotted:
    count: int


@dataclass
class Extended(Slotted):
    label: str = ""


async def test_g10_a_change_to_an_inherited_slot_is_stored():
    after = await stored(Extended(1), lambda each: setattr(each, "count", 2), Extended, Extended)
    assert after == Extended(2)


class Grid:
    def __init__(self, cells):
        self.cells = cells


class Board(BaseModel):
    grid: Annotated[
        Grid,
        PlainValidator(lambda value: value if isinstance(value, Grid) else Grid(value)),
        PlainSerializer(lambda grid: grid.cells),
    ]


async def test_g10_a_change_inside_an_object_with_its_own_serializer_is_stored():
    after = await stored(Board(grid=[1]), lambda board: board.grid.cells.append(2), Board, Board)
    assert after.grid.cells == [1, 2]
