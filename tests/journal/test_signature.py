from __future__ import annotations

import functools
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, NoReturn

import pytest

from perdure.journal.codec import same, trace_of, with_trace
from perdure.journal.errors import PayloadError, UsageError
from perdure.journal.signature import Signature, encode_arguments, plain_arguments

if TYPE_CHECKING:
    from fractions import Fraction


def charge(ctx: Fraction, order: Order, amount: Decimal = Decimal(1)) -> tuple[int, Order]: ...


CHARGE = Signature(charge, skip=1)


@dataclass
class Order:
    id: int


def test_arguments_and_results_come_back_as_their_hints():
    args = (Order(1), Decimal("2.50"))
    assert CHARGE.decode(CHARGE.encode(args, {})) == (list(args), {})
    assert CHARGE.decode_result(CHARGE.encode_result((1, Order(2)))) == (1, Order(2))


def test_defaults_are_not_stored():
    assert plain_arguments(CHARGE.encode((Order(1),), {})) == ([{"id": 1}], {})


def test_equal_calls_give_equal_bytes():
    order, amount = Order(1), Decimal(2)
    assert (
        CHARGE.encode((order, amount), {})
        == CHARGE.encode((), {"amount": amount, "order": order})
        == encode_arguments([order, amount])
    )


def test_every_kind_of_parameter():
    def every(a: int, /, b: int = 0, *rest: Order, key: bytes, **more: Decimal): ...

    signature = Signature(every)
    kwargs = {"z": Decimal(1), "key": b"\xff", "a": Decimal(2)}
    data = signature.encode((1, 2, Order(3)), kwargs)
    assert signature.decode(data) == ([1, 2, Order(3)], kwargs)
    assert data == signature.encode((1, 2, Order(3)), dict(reversed(kwargs.items())))
    assert plain_arguments(data) == ([1, 2, {"id": 3}], {"a": "2", "key": "/w==", "z": "1"})
    with pytest.raises(UsageError, match="'key'"):
        signature.encode((1,), {})


def test_a_keyword_may_skip_a_default():
    def skipping(a: int = 1, b: Decimal = Decimal(0)): ...

    signature = Signature(skipping)
    assert signature.decode(signature.encode((), {"b": Decimal(2)})) == ([], {"b": Decimal(2)})


def test_same_compares_arguments_by_value():
    def anything(*args, **kwargs): ...

    encode = Signature(anything).encode
    assert same(encode(({"a": 1, "b": 2},), {}), encode(({"b": 2, "a": 1},), {}))
    assert not same(encode((1,), {}), encode((), {"x": 1}))
    assert not same(encode((), {"y": 1}), encode((), {"x": 1}))


@pytest.mark.parametrize("args", [(), (1,)])
def test_arguments_can_carry_a_trace(args):
    def optional(a: int = 0): ...

    data = with_trace(encode_arguments(args), "abc")
    assert (Signature(optional).decode(data), trace_of(data)) == ((list(args), {}), "abc")


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((Order(1), Decimal(1), 3), {}), ((Order(1),), {"tip": 1})]
)
def test_a_wrong_call_shows_the_signature(args, kwargs):
    with pytest.raises(UsageError, match=r"cannot call charge\(order: .*Order, amount: .*Decimal"):
        CHARGE.encode(args, kwargs)


def test_a_wrong_value_names_its_parameter():
    with pytest.raises(PayloadError, match=r"argument 'order' of charge: .*value\.id"):
        CHARGE.encode((Order("1"),), {})
    with pytest.raises(PayloadError, match="the result of charge: "):
        CHARGE.encode_result(None)


def test_stored_arguments_that_no_longer_fit_are_refused():
    with pytest.raises(PayloadError, match="argument 'order' of charge"):
        CHARGE.decode(encode_arguments([5]))
    with pytest.raises(UsageError, match="the stored arguments do not fit charge"):
        CHARGE.decode(encode_arguments([]))
    with pytest.raises(PayloadError, match="payload plugin"):
        CHARGE.decode(b"\0\1sealed")
    with pytest.raises(PayloadError, match="does not hold arguments"):
        plain_arguments(b"5")


def test_hints_may_name_local_classes_defined_later():
    def define():
        @functools.cache
        def pack(item: Item) -> list[Item]: ...

        signature = Signature(pack)

        @dataclass
        class Item:
            name: str

        return signature, Item

    signature, item = define()
    assert signature.decode(encode_arguments([{"name": "a"}])) == ([item("a")], {})


def test_a_method_skips_self_and_ctx():
    @dataclass
    class Account:
        def merge(self, ctx: Fraction, other: Account) -> NoReturn: ...

    assert Signature(Account.merge, skip=2).decode(encode_arguments([{}])) == ([Account()], {})


def test_a_partial_keeps_the_hints_of_its_function():
    signature = Signature(functools.partial(charge, None))
    assert signature.decode(encode_arguments([{"id": 1}])) == ([Order(1)], {})


def test_a_callable_object_keeps_the_hints_of_its_method():
    class Charger:
        def __call__(self, order: Order): ...

    assert Signature(Charger()).decode(encode_arguments([{"id": 1}])) == ([Order(1)], {})


def test_a_hint_that_cannot_be_used_is_named():
    class Opaque: ...

    def opaque(thing: Opaque): ...

    with pytest.raises(UsageError, match=r"argument 'ctx' of charge: cannot resolve .*'Fraction'"):
        Signature(charge).encode((1, Order(1)), {})
    with pytest.raises(UsageError, match=r"argument 'thing' of opaque: .* stored as Opaque"):
        Signature(opaque).encode((Opaque(),), {})
