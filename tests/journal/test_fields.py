"""Stored fields that a class lacks, and state as a dict."""

from collections import deque
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pydantic
import pytest

from perdure.journal.codec import (
    decode,
    encode,
    field_paths,
    from_dict,
    keep_unknown,
    to_dict,
    unknown_fields,
)
from perdure.journal.errors import PayloadError

MORNING = datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Oslo"))


def version(line_fields, cart_fields):
    line = make_dataclass("Line", [("sku", str), ("count", int), *line_fields])
    fields = [
        ("lines", list[line], field(default_factory=list)),
        ("saved", dict[int, line], field(default_factory=dict)),
        ("best", line | None, None),
        ("notes", dict, field(default_factory=dict)),
    ]
    return line, make_dataclass("Cart", fields + cart_fields)


OldLine, OldCart = version([], [])
Line, Cart = version([("price", Decimal, Decimal(0))], [("due", datetime | None, None)])
A, B, C = (
    Line(sku, 1, Decimal(price)) for sku, price in zip("abc", ("1.10", "2", "3"), strict=True)
)


def through_old_code(cart, change):
    stored = encode(cart, Cart)
    state = decode(stored, OldCart)
    change(state)
    return decode(keep_unknown(stored, encode(state, OldCart), OldCart), Cart)


def test_unknown_fields_are_found_at_any_depth():
    stored = encode(Cart([A], {1: B}, C, {"free": {"form": 1}}))
    assert unknown_fields(stored, Cart) == set()
    expected = {"due", "lines[].price", "saved[].price", "best.price"}
    assert unknown_fields(stored, OldCart) == expected == field_paths(Cart) - field_paths(OldCart)
    assert unknown_fields(stored, Any) == unknown_fields(stored, dict) == set()


def test_one_unknown_field_is_found_among_many_records():
    carts = [{"lines": [{"sku": "a", "count": 1}], "best": None} for _ in range(3)]
    assert unknown_fields(encode(carts), list[OldCart]) == set()
    carts[1]["lines"].append({"sku": "b", "count": 1, "price": 2})
    assert unknown_fields(encode(carts), list[OldCart]) == {"[].lines[].price"}


def test_with_nothing_unknown_the_new_payload_is_untouched():
    new = encode(Cart([B]))
    assert keep_unknown(encode(Cart([A])), new, Cart) is new


def test_unknown_fields_come_through_exactly():
    cart = Cart([A, B], {1: B}, C, due=MORNING)
    assert repr(through_old_code(cart, lambda state: None)) == repr(cart)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda lines: lines.reverse(), [C, B, A]),
        (lambda lines: lines.pop(0), [B, C]),
        (lambda lines: lines.insert(0, OldLine("d", 9)), [Line("d", 9), A, B, C]),
        (lambda lines: lines.append(OldLine("a", 1)), [A, B, C, Line("a", 1)]),
        (lambda lines: setattr(lines[1], "count", 5), [A, Line("b", 5, B.price), C]),
        (lambda lines: (lines.pop(0), setattr(lines[1], "count", 5)), [B, Line("c", 5, C.price)]),
        (lambda lines: lines.__setitem__(1, OldLine("d", 9)), [A, Line("d", 9), C]),
        (lambda lines: (lines.pop(0), lines.append(OldLine("d", 1))), [B, C, Line("d", 1)]),
    ],
)
def test_an_item_of_a_list_keeps_its_own(change, expected):
    assert through_old_code(Cart([A, B, C]), lambda state: change(state.lines)).lines == expected


def test_a_value_of_a_dict_keeps_its_own():
    def change(state):
        state.saved[1].count = 7
        state.saved[4] = state.saved.pop(2)
        del state.saved[3]
        state.best = None

    after = through_old_code(Cart(saved={1: A, 2: B, 3: C}, best=A), change)
    assert (after.saved, after.best) == ({1: Line("a", 7, A.price), 4: B}, None)


class Node(pydantic.BaseModel):
    name: str = ""
    raw: bytes = b""
    children: list["Node"] = []


def test_a_model_keeps_which_fields_were_set():
    old = pydantic.create_model("Node", name=(str, ""))
    stored = encode(Node(raw=b"a"))
    node = decode(keep_unknown(stored, encode(old(name="n")), old), Node)
    assert (node, node.model_fields_set) == (Node(name="n", raw=b"a"), {"name", "raw"})
    assert (
        unknown_fields(stored, pydantic.create_model("Node", __config__={"extra": "allow"}))
        == set()
    )
    assert field_paths(Node) == {"name", "raw", "children"}


@dataclass
class Order:
    id: int


@dataclass
class Refund:
    id: int


@dataclass
class State:
    entries: list[Order | Refund]
    recent: deque[datetime]
    node: Node
    cents: int = 0


def test_state_goes_through_a_dict_unchanged():
    state = State([Refund(1), Order(1)], deque([MORNING], 2), Node(raw=b"a"))
    values = to_dict(encode(state))
    assert values == {
        "entries": [{"id": 1}, {"id": 1}],
        "recent": deque([MORNING]),
        "node": {"name": "", "raw": b"a", "children": []},
        "cents": 0,
    }
    assert from_dict(values, State) == from_dict({**values}, State) == encode(state)


def test_a_migration_may_rename_convert_and_drop():
    values = to_dict(encode({"balance": Decimal("1.01"), "entries": [], "recent": [], "x": 1}))
    values |= {"cents": int(values.pop("balance") * 100), "node": Node(name="n")}
    payload = from_dict(values, State)
    assert decode(payload, State) == State([], deque(), Node(name="n"), 101)
    assert unknown_fields(payload, State) == {"x"}
    with pytest.raises(PayloadError, match=r"value\.cents"):
        from_dict(values | {"cents": "1"}, State)
