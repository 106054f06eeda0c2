"""G14: what comes back behaves like what went in, which is more than being equal to it."""

import contextvars
import dataclasses
import enum
import math
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import orjson
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer
from typing_extensions import TypedDict

from perdure.journal.codec import (
    FORMAT_1,
    SEPARATOR,
    decode,
    editable,
    embed,
    encode,
    extract,
    message_decoder,
    plain,
    require_storable,
    with_trace,
)
from perdure.journal.errors import PayloadError, UsageError

T = TypeVar("T")
OSLO = ZoneInfo("Europe/Oslo")
MORNING = datetime(2027, 3, 27, 9, tzinfo=OSLO)
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)


def behaviour(value):
    """All that code could tell about a value, worked out with no help from the codec."""
    cls = type(value)
    if isinstance(value, BaseModel):
        held = vars(value), value.model_extra, value.__pydantic_private__
        return cls, sorted(value.model_fields_set), [behaviour(sorted_dict(x)) for x in held]
    if dataclasses.is_dataclass(value):
        return cls, behaviour(
            sorted_dict(
                vars(value) | {name: getattr(value, name) for name in value.__dataclass_fields__}
            )
        )
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return cls, factory and behaviour(factory()), [behaviour(item) for item in value.items()]
    if isinstance(value, set | frozenset):
        return cls, sorted(map(repr, map(behaviour, value)))
    if isinstance(value, list | tuple | deque):
        return cls, getattr(value, "maxlen", None), [*map(behaviour, value)]
    return cls, repr(value)


def sorted_dict(held):
    return dict(sorted((held or {}).items()))


def assert_survives(value, hint):
    expected = behaviour(value)
    assert behaviour(decode(encode(value, hint), hint)) == expected
    assert behaviour(message_decoder(hint)(with_trace(encode(value), "t"))) == expected


zones = st.sampled_from(
    [
        None,
        UTC,
        OSLO,
        ZoneInfo("UTC"),
        timezone(timedelta(hours=-3), "BRT"),
        timezone(timedelta(seconds=30)),
    ]
)
moments = st.datetimes(timezones=zones) | st.datetimes(
    datetime(2030, 10, 27, 1), datetime(2030, 10, 27, 4), timezones=st.just(OSLO)
)
LEAVES = {
    int: st.integers() | st.integers(-(10**40), 10**40),
    float: st.floats(),
    str: st.text(max_size=3) | st.sampled_from(["NaN", "2030-01-01", "is", "*", "\x1e"]),
    bool: st.booleans(),
    Decimal: st.decimals().filter(lambda value: not value.is_snan()),
    datetime: moments,
    date: st.dates(),
    time: st.times(timezones=zones),
    timedelta: st.timedeltas(),
    UUID: st.uuids(),
    bytes: st.binary(max_size=5),
}
leaves = st.one_of(*LEAVES.values(), st.none())
keys = st.text("ab*.", max_size=2) | st.integers() | st.uuids() | st.dates()
unannotated = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=2).map(OrderedDict),
        st.dictionaries(keys, inner, max_size=2).map(lambda items: defaultdict(list, items)),
        st.lists(keys, max_size=3).map(Counter),
        st.builds(deque, st.lists(inner, max_size=3), st.none() | st.integers(0, 4)),
    ),
    max_leaves=8,
)


@st.composite
def hinted(draw, depth=3):
    """A hint, and a strategy for its values."""
    if not depth or not draw(st.integers(0, 4)):
        return draw(st.sampled_from([*LEAVES.items()]))
    hint, values = draw(hinted(depth - 1))
    other, others = draw(st.sampled_from([*LEAVES.items()]))
    few = st.lists(values, max_size=2)
    kind = draw(st.sampled_from(["dataclass", "model", "typed dict", "other", "other"]))
    if kind == "dataclass":
        cls = dataclasses.make_dataclass(f"Data{depth}", [("a", hint), ("b", other)])
        return cls, st.builds(cls, values, others)
    if kind == "model":
        cls = pydantic.create_model(f"Model{depth}", a=(hint, ...), b=(other | None, None))
        given = st.fixed_dictionaries({"a": values}, optional={"b": others | st.none()})
        return cls, given.map(lambda fields: cls.model_construct(**fields))
    if kind == "typed dict":
        cls = TypedDict(f"Dict{depth}", {"a": hint, "b": other})  # noqa: UP013
        return cls, st.builds(lambda a, b: {"a": a, "b": b}, values, others)
    choices = [
        (list[hint], few),
        (tuple[hint, other], st.tuples(values, others)),
        (deque[hint], st.builds(deque, few, st.none() | st.integers(0, 3))),
        (dict[int, hint], st.dictionaries(LEAVES[int], values, max_size=2)),
        (dict[datetime, hint], st.dictionaries(moments, values, max_size=1)),
        (OrderedDict[str, hint], st.dictionaries(LEAVES[str], values, max_size=2).map(OrderedDict)),
        (frozenset[other], st.frozensets(others, max_size=1)),
        (hint | other, values | others),
    ]
    return draw(st.sampled_from(choices))


@seeded
@given(unannotated)
def test_g14_these_types_need_no_annotation(value):
    assert_survives(value, Any)
    assert_survives({"it": value}, dict)
    assert_survives([value], list[Any])
    data = encode(value)
    assert not set(data) & set(b"\n" + SEPARATOR)
    assert orjson.loads(orjson.dumps(plain(data))) == plain(data)


@settings(seeded, max_examples=250)
@given(st.data())
def test_g14_a_value_of_any_annotation_behaves_as_it_did(data):
    hint, values = data.draw(hinted())
    assert_survives(data.draw(values), hint)


@seeded
@given(unannotated)
def test_a_payload_inside_another_value_shows_as_json_and_loses_nothing(value):
    payload = encode(Holder(value))
    part, name = embed(payload)
    outer = encode({"args": [part]}, dict[str, Any])
    assert plain(outer) == {"args": [plain(payload)]}
    assert extract(decode(outer)["args"][0], name) == payload


@dataclass
class Holder:
    item: Any


@dataclass(frozen=True)
class Order:
    id: int


@dataclass(frozen=True)
class Refund:
    id: int


@dataclass
class Ledger:
    entries: list[Order | Refund]
    kind: Literal["sales"] = "sales"
    calls: int = field(init=False, default=0)


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Doubling:
    n: int

    def __post_init__(self):
        self.n *= 2


class Stop(NamedTuple):
    at: datetime
    tags: set[str]


class Size(enum.IntEnum):
    SMALL = 1


class Planet(enum.Enum):
    EARTH = (5.97, 6.37)


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None


class Batch(BaseModel, extra="allow"):
    patches: dict[int, list[Patch]] = {}
    count: int = Field(0, ge=0)
    secret: str = Field("", exclude=True)
    raw: bytes = b""
    anything: Any = None
    _cache: int = 0

    @pydantic.computed_field
    def size(self) -> int:
        return len(self.patches)


class Aliased(BaseModel):
    user_name: str = Field(alias="userName")

    def __init__(self, **fields):
        super().__init__(**fields)


class Stamped(BaseModel, frozen=True):
    at: Annotated[datetime, PlainSerializer(datetime.timestamp)]
    cents: Annotated[int, pydantic.AfterValidator(lambda n: n * 100)] = 0


class Page(BaseModel, Generic[T]):
    item: T


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    born: datetime = MORNING


class Tree(BaseModel):
    price: Decimal = Decimal("0.0")
    children: list["Tree"] = []


@pydantic.dataclasses.dataclass
class Checked:
    at: datetime
    recent: deque[int]


@dataclass
class Early:
    at: Annotated[datetime, BeforeValidator(lambda value: value)]


class Part(TypedDict):
    type: Literal["text"]


class Said(TypedDict):
    content: str | Iterable[Part]


def changed(record, **attributes):
    for name, value in attributes.items():
        setattr(record, name, value)
    return record


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (Patch(name="Bob"), Patch),
        (Patch(email=None), Patch | None),
        (Batch(patches={1: [Patch(), Patch(name="a")]}, more=Decimal("1.0")), Batch),
        (Batch(secret="s", raw=b"\xff", anything={1: (MORNING, {2})}), Batch),
        (changed(Batch(), count=-1, _cache=5), Batch),
        ([Patch.model_construct(name=5)], list[Patch]),
        (Aliased(userName="ada"), Aliased),
        (Stamped(at=MORNING), Stamped),
        (Stamped(at=MORNING, cents=2), Stamped),
        (Page[Decimal](item=Decimal("1.10")), Page[Decimal]),
        ([Cat(), Dog()], list[Annotated[Cat | Dog, Field(discriminator="kind")]]),
        (
            Dog(),
            Annotated[
                Annotated[Cat, pydantic.Tag("cat")] | Annotated[Dog, pydantic.Tag("dog")],
                pydantic.Discriminator(lambda pet: pet["kind"] if type(pet) is dict else pet.kind),
            ],
        ),
        (Tree(children=[Tree(), Tree(price=Decimal("1E+2"))]), Tree),
        (pydantic.RootModel[list[datetime]]([MORNING]), pydantic.RootModel[list[datetime]]),
        (Checked(MORNING, deque([1], 2)), Checked),
        (Early(MORNING), Early),
        (MORNING, Annotated[datetime, BeforeValidator(lambda value: value)]),
        (Ledger([Refund(1), Order(1)]), Ledger),
        (changed(Ledger([], "unlisted"), calls=5, stray=Decimal(1)), Ledger),
        ({Refund(1), Order(2)}, set[Order | Refund]),
        (Box(Refund(1)), Box[Order | Refund]),
        (Doubling(1), Doubling),
        (Holder((1, {2})), Holder),
        (Stop(MORNING, {"a"}), Stop),
        ([Planet.EARTH], list[Planet]),
        ({Size.SMALL: 1}, dict[Size | int, int]),
        ((1, 2), Sequence[int]),
        (defaultdict(lambda: 0, a=1), defaultdict[str, int]),
        (Counter("aab"), dict[str, int]),
        ({"content": [{"type": "text", "undeclared": 1}]}, Said),
        ([Path("a"), IPv4Address(1), Fraction(1, 3)], list[Fraction | IPv4Address | Path]),
        ([math.nan, None], list[float | None]),
        (bytearray(b"a"), Any),
        ({"is": "Decimal", "*": {"is": "int"}, "class": Decimal(1)}, Any),
    ],
    ids=lambda value: type(value).__name__,
)
def test_g14_it_behaves_as_it_did(value, hint):
    assert_survives(value, hint)


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        ({"a": (1, {2})}, dict),
        ([Size.SMALL, 1], list[int | Size]),
        ({"content": [{"type": "unlisted"}]}, Said),
        (Box(Doubling(1)), Box[Doubling]),
    ],
)
def test_g14_a_writer_that_knows_the_annotation_keeps_more(value, hint):
    assert behaviour(decode(encode(value, hint), hint)) == behaviour(value)


def test_an_integer_may_have_more_digits_than_python_prints():
    for hint in (Any, list[int], list):
        assert decode(encode([-(7**9000)], hint), hint) == [-(7**9000)]


def test_calendar_arithmetic_follows_the_zone():
    later = decode(encode(MORNING, datetime), datetime) + timedelta(days=2)
    assert later.utcoffset() == timedelta(hours=2)


def test_an_unannotated_tuple_set_or_record_is_a_list_or_dict_of_exact_values():
    value = [(1, Decimal(2)), {3}, Holder(MORNING), Size.SMALL, Path("a")]
    assert repr(decode(encode(value))) == repr([[1, Decimal(2)], [3], {"item": MORNING}, 1, "a"])


def test_a_reader_that_asks_for_text_gets_text():
    data = encode({1: UUID(int=1)})
    assert message_decoder(dict[str, str])(data) == {"1": str(UUID(int=1))}


def test_a_readers_validator_has_the_last_word():
    hint = Annotated[datetime, pydantic.AfterValidator(lambda at: at.astimezone(UTC))]
    assert message_decoder(hint)(encode(MORNING)).tzinfo is UTC


def test_a_record_inside_a_message_never_changes_class():
    data = encode({"a": [Refund(1)]})
    with pytest.raises(PayloadError, match="expected Order, got Refund"):
        message_decoder(dict[str, list[Order]])(data)
    assert decode(data, dict[str, list[Order]]) == {"a": [Order(1)]}


def test_what_construction_makes_again_is_not_stored():
    @dataclass
    class Guarded:
        n: int

        def __post_init__(self):
            self.lock = threading.Lock()

        @cached_property
        def handle(self):
            return object()

    guarded = Guarded(1)
    assert guarded.handle
    assert encode(guarded) == b'{"n":1}\tGuarded'


class Grid:
    """Like an array, it has no truth value when compared."""

    def __init__(self, cells):
        self.cells = cells

    def __eq__(self, other):
        raise ValueError("ambiguous")


class Arbitrary(BaseModel, arbitrary_types_allowed=True):
    grid: Grid | None = None


class Converted(BaseModel, arbitrary_types_allowed=True):
    grid: Annotated[
        Grid,
        BeforeValidator(lambda value: Grid(value) if type(value) is list else value),
        PlainSerializer(lambda grid: grid.cells),
    ] = Grid([])


def test_a_field_of_any_class_is_stored_if_its_model_says_how():
    assert decode(encode([Converted(grid=[1])]), list[Converted])[0].grid.cells == [1]
    require_storable(Converted)


def test_the_serializers_of_an_annotation_are_used_where_nothing_else_will_do():
    hint = Annotated[Grid, pydantic.PlainValidator(Grid), PlainSerializer(lambda grid: grid.cells)]
    assert decode(encode([Grid([1])], list[hint]), list[hint])[0].cells == [1]
    board = dataclasses.make_dataclass("Board", [("grid", hint)])
    assert message_decoder(board)(encode(board(Grid([1])))).grid.cells == [1]
    for value, hint in [({"a": 1}, pydantic.Json[dict]), (b"\xff", pydantic.Base64Bytes)]:
        assert decode(encode(value, hint), hint) == value


class Seasonal(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=moment.month > 6)


@pytest.mark.parametrize(
    ("value", "hint", "complaint"),
    [
        ([datetime(2030, 1, 1, tzinfo=Seasonal())], Any, r"value\[0\]: the rules of its zone"),
        ({"a": defaultdict(lambda: 5)}, Any, r"value\['a'\]: its default_factory"),
        (defaultdict(lambda: 5), defaultdict[str, int], "its default_factory"),
        (changed(Holder(1), lock=threading.Lock()), Holder, "the attribute lock of Holder"),
        (Arbitrary(grid=Grid([1])), Arbitrary, r"value\.grid: Grid is not a supported class"),
        ({"a": Order(1)}, dict, r"value\['a'\]: Order\(id=1\) would come back as"),
        (Holder(Order(1)), Any, r"value\.item: Order\(id=1\) would come back as"),
        ({"other": 1}, Said, "content: Field required"),
        ({"content": 5}, Said, "content"),
        ([(1,), (1,)], Annotated[list[Any], Field(max_length=1)], "at most 1 item"),
        (1 << 300_000, Any, "the integer has more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_g14_what_would_behave_differently_is_refused(value, hint, complaint):
    with pytest.raises(PayloadError, match=complaint):
        encode(value, hint)


class Login(BaseModel):
    password: pydantic.SecretStr | None = None


@dataclass
class Account:
    logins: list[Login] = field(default_factory=list)


@dataclass
class Scores:
    by_name: defaultdict[str, int] = field(default_factory=lambda: defaultdict(lambda: 5))


@pytest.mark.parametrize(
    ("cls", "place"), [(Arbitrary, "grid"), (Account, "password"), (Scores, "by_name")]
)
def test_a_field_that_cannot_be_stored_is_found_from_its_class(cls, place):
    with pytest.raises(UsageError, match=f"{cls.__name__} cannot be stored: .*{place}"):
        require_storable(cls)


class Colour(enum.Enum):
    RED = "red"


class Contact(BaseModel):
    name: str | None = None
    email: str | None = None
    colour: Colour | None = None
    size: tuple[int, int] | None = None


class Tally:
    def __init__(self):
        self.count, self.lock = 0, threading.Lock()


class Session(BaseModel):
    _contact: Contact | None = None
    _colours: list[Colour] = []
    _tally: Tally = pydantic.PrivateAttr(default_factory=Tally)
    _open: list = []


def test_g14_an_attribute_is_typed_by_its_annotation():
    session = Session()
    session._contact, session._colours = Contact(name="Bob"), [Colour.RED]
    for payload in (encode(session), encode(session, Session)):
        copy = decode(payload, Session)
        assert behaviour(copy._contact) == behaviour(session._contact)
        assert copy._colours == [Colour.RED]


def test_g14_an_attribute_that_construction_makes_in_another_state_is_refused():
    counted, opened = Session(), Session()
    counted._tally.count += 1
    opened._open.append(Tally())
    for session, name in ((counted, "_tally"), (opened, "_open")):
        with pytest.raises(PayloadError, match=f"the attribute {name} of Session would be lost"):
            encode(session, Session)


def test_g14_a_model_that_was_never_validated_dumps_its_fields_in_order():
    class Reply(BaseModel):
        id: int
        tier: Literal["old"] = "old"

    copy = decode(encode(Reply.model_construct(id=1, tier="new"), Reply), Reply)
    assert [*copy.model_dump(warnings=False)] == ["id", "tier"]


class Turn(TypedDict):
    content: str
    role: str


@dataclass
class Transcript:
    turns: dict[int, list[Turn]]


def test_g14_a_typed_dict_keeps_its_order_except_under_format_1():
    turn = {"role": "user", "content": "hi"}
    assert_survives(turn, Turn)
    assert_survives([Transcript({1: [turn]})], list[Transcript])
    old = contextvars.copy_context()
    old.run(FORMAT_1.set, True)
    assert [*old.run(decode, encode(turn), Turn)] == ["content", "role"]
    assert [*old.run(message_decoder, Turn)(encode(turn))] == ["content", "role"]


def test_g14_a_record_that_was_read_as_a_dict_may_be_passed_as_one():
    read = editable(encode(Order(1)))
    assert decode(encode(read, Order | dict), Order | dict) == {"id": 1}


@dataclass
class Flat:
    first: Any
    second: Any


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


@seeded
@given(scalars, scalars)
def test_g14_a_dataclass_of_scalars_has_the_same_json_alone_and_in_a_list(first, second):
    flat = Flat(first, second)
    assert_survives(flat, Flat)
    assert plain(encode([flat])) == [plain(encode(flat))]
