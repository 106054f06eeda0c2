"""G14: a value comes back equal and as its annotated type, or the call says why not."""

import enum
import math
import os
import subprocess
import sys
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)
from uuid import UUID
from zoneinfo import ZoneInfo

import orjson
import pydantic
import pytest

from perdure.journal.codec import decode, decoder, encode, message_decoder, plain
from perdure.journal.errors import PayloadError, UsageError

T = TypeVar("T")
UserId = NewType("UserId", int)
BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2030, 1, 2, 12, 0, 0, 5, tzinfo=UTC)


class Color(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 2


class Mode(enum.StrEnum):
    FAST = "fast"


class Point(NamedTuple):
    x: int
    y: int


class Row(TypedDict):
    at: datetime
    note: NotRequired[str]


@dataclass(frozen=True)
class Order:
    id: int


@dataclass(frozen=True)
class Refund:
    id: int


@dataclass(frozen=True)
class RushOrder(Order):
    pass


@dataclass
class Note:
    text: str


@dataclass
class Hidden:
    _secret: bytes = b""


@dataclass(eq=False)
class Incomparable:
    ratio: float


@dataclass
class Box(Generic[T]):
    item: T


class Profile(pydantic.BaseModel):
    user_name: str = pydantic.Field("ada", alias="userName")
    tags: set[str] = set()
    seen: datetime = NOON
    score: float = 0
    avatar: bytes = b""
    _cache: int = 0


class Prepared(pydantic.BaseModel):
    at: datetime

    @pydantic.model_validator(mode="before")
    @classmethod
    def prepare(cls, data):
        return data


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Binary(pydantic.BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    data: bytes


class Text(str):
    pass


class Ratio(float):
    pass


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def changed(record, **attributes):
    for name, value in attributes.items():
        setattr(record, name, value)
    return record


def cycle():
    value = {"a": []}
    value["a"].append(value)
    return value


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (-(2**63), int),
        (2**64 - 1, int),
        (-0.0, float),
        ("a\0b\n\t\x1f\u2028", str),
        (None, None),
        (None, int | None),
        (7, UserId),
        ((1, "a"), tuple[int, str]),
        (Point(1, 2), Point),
        ({3, 1, 2}, set[int]),
        (frozenset({Order(1), Order(2)}), frozenset[Order]),
        (b"\xfb\xff\0", bytes),
        (b"YQ==", bytes),
        (Decimal("1.10"), Decimal),
        (-timedelta(days=400, microseconds=1), timedelta),
        (UUID(int=5), UUID),
        (NOON, datetime),
        (datetime(2030, 1, 2), datetime),
        (NOON.astimezone(BERLIN), datetime),
        (date(1, 1, 1), date),
        (time(1, 2, 3, 4), time),
        (Path("/a/b"), Path),
        (pydantic.AnyUrl("https://example.com/a"), pydantic.AnyUrl),
        (Color.RED, Color),
        (Level.HIGH, Level),
        (Mode.FAST, Mode | str),
        ("fast", Mode | str),
        ({1: 2}, dict[int, int]),
        ({Level.HIGH: [Color.RED]}, dict[Level, list[Color]]),
        ({UUID(int=1): 1.5}, dict[UUID, float]),
        (Counter("aab"), Counter[str]),
        (defaultdict(list, a=[1]), defaultdict[str, list[int]]),
        (deque([1]), deque[int]),
        ({"at": NOON}, Row),
        ([{"at": NOON, "note": "n"}], list[Row] | None),
        (Hidden(b"\xff"), Hidden),
        (Box(Order(1)), Box[Order]),
        ([Order(1), Note("a")], list[Order | Note]),
        (Refund(1), Order | Refund),
        (Refund(1), Annotated[Order | Refund | None, "note"]),
        ({"id": 1}, Order | dict),
        (Profile(userName="bo", tags={"x", "y"}, avatar=b"abc"), Profile),
        (Prepared(at=NOON), Prepared),
        (Binary(data=b"\xff"), Binary),
        ("a", Literal["a", "b"]),
        (1, Annotated[int, ["unhashable"]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_g14_a_value_comes_back_equal_and_typed(value, hint):
    data = encode(value, hint)
    assert data == encode(value)
    for copy in (decode(data, hint), message_decoder(hint)(data)):
        assert copy == value
        assert type(copy) is type(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((1, 2), [1, 2]),
        (Point(1, 2), [1, 2]),
        ({10, 9}, [9, 10]),
        ({"b", 1, None}, ["b", 1, None]),
        ({1: 2, 1.5: 3, False: 4}, {"1": 2, "1.5": 3, "false": 4}),
        ({Text("k"): Text("v")}, {"k": "v"}),
        (Ratio(1.5), 1.5),
        ([Level.HIGH, Color.RED], [2, "red"]),
        (b"a", "YQ=="),
        (Hidden(b"a"), {"_secret": "YQ=="}),
        (changed(Note("a"), stray=1), {"text": "a"}),
        (NOON, "2030-01-02T12:00:00.000005+00:00"),
        ([2**64, math.nan, -math.inf], ["18446744073709551616", "NaN", "-Infinity"]),
        (nested(254), nested(254)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_g14_every_value_shows_as_plain_json(value, expected):
    assert plain(encode(value)) == expected
    assert type(plain(encode(value))) is type(expected)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (["a\ud800"], r"value\[0\]: the text has a lone surrogate at index 1"),
        ({"\ud800": 1}, "lone surrogate"),
        ({1: "a", "1": "b"}, "collides"),
        ({(1, 2): 3}, "a tuple cannot be a key"),
        (cycle(), r"value\['a'\]\[0\]: it contains itself"),
        (nested(255), "nested more than 254 deep"),
        (nested(5000), "nested more than 254 deep"),
        ({"a": object()}, r"value\['a'\]: object is not a supported class"),
        (orjson.Fragment(b"{"), "Fragment is not a supported class"),
        (iter([1]), "not a supported class"),
        (Order, "type is not a supported class"),
        (Order("1"), r"value\.id: Input should be a valid integer"),
        ([Order(1), Order("1")], r"value\[1\]: expected Order"),
        (pydantic.SecretStr("a"), "would come back as"),
        (Login(password="a"), r"value\.password: .* would come back as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_g14_what_would_not_come_back_is_refused(value, complaint):
    with pytest.raises(PayloadError, match=complaint):
        encode(value)


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        ("1", int),
        (True, int),
        (1.0, int),
        (1, bool),
        (0, None),
        (None, float),
        (["1"], list[int]),
        ([1], tuple[int]),
        ({1: 2}, dict[str, Any]),
        ("abcd", bytes),
        (b"abc", str),
        (NOON, str),
        ({"id": 1}, Order),
        (Refund(1), Order),
        (RushOrder(1), Order),
        (Order(1), dict),
        (0, Annotated[int, pydantic.Field(gt=0)]),
    ],
    ids=repr,
)
def test_g14_a_value_that_does_not_fit_its_hint_is_refused(value, hint):
    with pytest.raises(PayloadError):
        encode(value, hint)


@pytest.mark.parametrize(
    ("data", "hint"),
    [
        (b"NaN", Any),
        (b"1e999", Any),
        (b'"\\ud800"', Any),
        (b"", Any),
        (b"{", Order),
        (b'"1"', int),
        (b"null", float),
        (b"{}", Order),
        (b'{"id":"1"}', Order),
        (b'{"score":"1"}', Profile),
    ],
)
def test_stored_bytes_that_do_not_fit_are_refused(data, hint):
    with pytest.raises(PayloadError):
        decode(data, hint)


def test_an_int_is_a_float():
    assert repr(decode(encode(1, float), float)) == "1.0"
    assert repr(decode(encode([1], list[float]), list[float])) == "[1.0]"


def test_a_record_without_eq_is_compared_by_its_fields():
    assert decode(encode(Incomparable(1.5), Incomparable), Incomparable).ratio == 1.5


def test_dict_order_is_kept():
    ordered = OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    assert encode({"b": 2, "a": 1}) == b'{"b":2,"a":1}'
    assert decode(encode([ordered])) == [OrderedDict(b=2, a=1)]


def test_a_message_never_changes_class_but_a_journaled_value_may_be_renamed():
    data = encode(Refund(1))
    assert data == b'{"id":1}\tRefund'
    for hint in (Order, Order | None, Order | Note):
        with pytest.raises(PayloadError, match="got Refund"):
            message_decoder(hint)(data)
        assert decode(data, hint) == Order(1)


def test_an_untagged_message_fits_by_shape():
    read = message_decoder(Order | Note)
    assert read(encode({"text": "a"})) == Note("a")
    with pytest.raises(PayloadError):
        read(encode({"other": 1}))


def test_a_tagged_message_fits_a_hint_that_asks_only_for_a_shape():
    assert message_decoder(str)(encode(Mode.FAST)) == "fast"
    assert message_decoder(Order | dict)(encode(Refund(1))) == {"id": 1}


def test_a_discriminated_union_is_read_with_or_without_a_tag():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"] = "dog"

    read = message_decoder(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
    assert read(encode(Dog())) == read(b'{"kind":"dog"}') == Dog()
    assert decode(encode([Cat(), Dog()]), list[Cat | Dog]) == [Cat(), Dog()]


def test_a_generic_model_fits_with_or_without_its_parameters():
    class Page(pydantic.BaseModel, Generic[T]):
        item: T

    assert decode(encode(Page(item=1), Page[int]), Page[int]) == Page(item=1)
    assert message_decoder(Page[int])(encode(Page(item=1))) == Page(item=1)
    assert message_decoder(Page)(encode(Page[int](item=1))) == Page(item=1)
    read = message_decoder(Page[Order] | Page[Refund])
    assert read(encode(Page[Refund](item=Refund(1)))).item == Refund(1)


def test_a_class_may_gain_fields_with_defaults_and_lose_others():
    @dataclass
    class Order:
        rush: bool = False

    assert message_decoder(Order)(b'{"id":1}\tOrder') == Order()


def test_an_error_while_building_a_record_is_a_payload_error():
    @dataclass
    class Picky:
        def __post_init__(self):
            raise KeyError("no")

    with pytest.raises(PayloadError, match="KeyError"):
        decode(b"{}", Picky)


def test_the_order_of_a_union_is_not_lost_to_the_cache():
    assert decode(b'[{"id":1}]', list[Order | Refund]) == [Order(1)]
    assert decode(b'[{"id":1}]', list[Refund | Order]) == [Refund(1)]
    assert decoder(list[Order | Refund]) is decoder(list[Order | Refund])


@pytest.mark.parametrize("hint", [Text, list["Missing"], Order | Ratio, 5], ids=repr)  # noqa: F821
def test_an_unsupported_hint_is_a_usage_error(hint):
    with pytest.raises(UsageError, match="cannot be stored as"):
        decoder(hint)


def test_a_class_name_cannot_break_the_line():
    odd = dataclass(type("a\tb\nc\x1f", (), {}))
    data = encode(odd())
    assert data == rb"{}" + b"\t" + rb"a\tb\nc\x1f"
    assert message_decoder(odd)(data) == odd()
    assert plain(data) == {}


@pytest.mark.parametrize("value", ["a", {"a": 1}, (1,), Order(1)], ids=repr)
def test_a_kept_payload_holds_only_its_own_bytes(value):
    encode(value)
    tracemalloc.start()
    try:
        kept = [encode(value) for _ in range(200)]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held / len(kept) < 400


def run_python(source, tmp_path, **environment):
    return subprocess.run(
        [sys.executable, "-c", source],
        cwd=tmp_path,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        check=True,
    ).stdout


def test_g6_bytes_do_not_depend_on_the_hash_seed(tmp_path):
    source = """
import pydantic
from perdure.journal.codec import encode
class Inner(pydantic.BaseModel, frozen=True):
    tags: frozenset[str]
class Outer(pydantic.BaseModel):
    by_name: dict[str, list[set[Inner]]]
    root: pydantic.RootModel[set[str]]
words = frozenset("abcdefgh")
inners = {Inner(tags=words - {word}) for word in words}
print(encode([words, {words, frozenset("xyz"), 1}, Outer(by_name={"k": [inners]}, root=words)]))
"""
    assert len({run_python(source, tmp_path, PYTHONHASHSEED=seed) for seed in "12"}) == 1


def test_plain_hints_do_not_import_pydantic(tmp_path):
    source = """
import sys
from typing import Any
from perdure.journal.codec import decode, encode
for value, hint in [
    (1, int), ("a", str | None), (1, float), (True, bool), (None, None),
    ({"a": 1}, dict), ({"a": 1}, dict[str, Any]), ([1], list), ([1], Any),
]:
    assert decode(encode(value, hint), hint) == value
print("pydantic" in sys.modules)
"""
    assert run_python(source, tmp_path).strip() == b"False"
