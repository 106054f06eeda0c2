"""An alias with parameters, such as `type Res[T] = T | B`, reads as what it stands for."""

from dataclasses import dataclass
from typing import Annotated, Generic

import pytest
from pydantic import BaseModel
from typing_extensions import TypeAliasType, TypeVar

from perdure import PayloadError
from perdure.journal import codec


@dataclass
class A:
    n: int


@dataclass
class B:
    n: int


@dataclass
class C:
    n: int


T = TypeVar("T")
U = TypeVar("U")
D = TypeVar("D", default=A)


class Page(BaseModel, Generic[U]):
    items: list[U]


Res = TypeAliasType("Res", T | B, type_params=(T,))
Same = TypeAliasType("Same", T, type_params=(T,))
Second = TypeAliasType("Second", U | B, type_params=(T, U))
Nested = TypeAliasType("Nested", Res[U] | None, type_params=(U,))
Noted = TypeAliasType("Noted", Annotated[T, "note"] | B, type_params=(T,))
Usual = TypeAliasType("Usual", D | B, type_params=(D,))
Paged = TypeAliasType("Paged", Page[T] | list[Page[T]] | B, type_params=(T,))


@pytest.mark.parametrize(
    "hint",
    [Res[A], Res[A] | None, Res[Res[A]], Same[A | B], Second[C, A], Nested[A], Noted[A], Usual],
    ids=str,
)
def test_members_of_one_shape_keep_their_classes(hint):
    for value in A(1), B(1):
        assert codec.decode(codec.encode(value), hint) == value
        assert codec.decode(codec.encode(value, hint), hint) == value
    with pytest.raises(PayloadError, match="got C"):
        codec.message_decoder(hint)(codec.encode(C(1)))


def test_an_argument_reaches_a_generic_model():
    page = Page[A](items=[A(1)])
    for value in page, [page], B(1):
        assert codec.decode(codec.encode(value, Paged[A]), Paged[A]) == value


def test_none_is_an_argument_like_any_other():
    for value in None, B(1):
        assert codec.decode(codec.encode(value, Res[None]), Res[None]) == value
