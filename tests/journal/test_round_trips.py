"""Seeded properties of the codec, the payload line and the depth check."""

import enum
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perdure.journal.codec import (
    SEPARATOR,
    decode,
    decoder,
    encode,
    message_decoder,
    plain,
    require_unsealed,
    same,
    trace_of,
    with_trace,
)
from perdure.journal.errors import CorruptJournal, PayloadError, UsageError
from perdure.journal.limits import Limits

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=80,
    suppress_health_check=[HealthCheck.too_slow],
)

ints = st.integers(-(2**63), 2**64 - 1)
floats = st.floats(allow_nan=False, allow_infinity=False)
texts = st.text('ab"\\[]{}\t\n\x1f\0é\U0001f600', max_size=6)
json_values = st.recursive(
    st.none() | st.booleans() | ints | floats | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=12,
)


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Address(pydantic.BaseModel):
    lines: tuple[str, ...]
    codes: set[int]


@dataclass
class Parcel:
    id: UUID
    size: Size
    weight: float
    price: Decimal
    sent: datetime
    took: timedelta | None
    stops: dict[int, Address]
    _label: bytes


parcels = st.builds(
    Parcel,
    st.uuids(),
    st.sampled_from(Size),
    floats,
    st.decimals(allow_nan=False, allow_infinity=False),
    st.datetimes(timezones=st.sampled_from([None, UTC])),
    st.none() | st.timedeltas(timedelta(days=-(10**8)), timedelta(days=10**8)),
    st.dictionaries(
        ints, st.builds(Address, lines=st.tuples(texts), codes=st.sets(ints)), max_size=2
    ),
    st.binary(max_size=8),
)


@seeded
@given(json_values)
def test_g14_json_comes_back_exactly(value):
    data = encode(value)
    assert repr(decode(data)) == repr(value)
    assert not set(data) & set(b"\n\t" + SEPARATOR)


@seeded
@given(parcels)
def test_g14_records_come_back_equal(parcel):
    data = encode(parcel)
    assert message_decoder(Address | Parcel)(data) == parcel
    assert encode(decode(data, Parcel), Parcel) == data
    assert decode(encode([parcel], list[Parcel]), list[Parcel]) == [parcel]


def depth_of(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


@seeded
@given(json_values)
def test_depth_is_measured_exactly_whatever_the_strings_hold(value):
    value = [[value], '"[[[[\\', {"{{{{\\": 1}]
    data, depth = encode(value), depth_of(value)
    Limits(depth=depth).check_payload(data, "it")
    with pytest.raises(PayloadError, match=f"nested {depth} deep"):
        Limits(depth=depth - 1).check_payload(data, "it")


@pytest.mark.parametrize("value", ["a\tb", Size.SMALL])
def test_a_trace_travels_beside_the_value(value):
    bare = encode(value)
    traced = with_trace(bare, "00-ab cd")
    assert (trace_of(bare), trace_of(traced)) == ("", "00-ab cd")
    assert message_decoder(type(value))(traced) == value
    assert plain(traced) == plain(bare)
    assert trace_of(with_trace(traced, "next")) == "next"
    assert with_trace(traced, "") == bare


def test_the_trace_of_a_bundle_is_its_last_payloads():
    first, tagged = with_trace(b"1", "one"), encode(Size.SMALL)
    assert trace_of(first + SEPARATOR + tagged) == ""
    assert trace_of(first + SEPARATOR + b"2") == ""
    assert with_trace(first + SEPARATOR + tagged, "two") == b"1\t\tone\x1f1\tSize\ttwo"


def test_a_trace_cannot_break_the_line():
    with pytest.raises(UsageError, match="printable ASCII"):
        with_trace(b"1", "a\nb")


def test_same_ignores_tags_traces_and_dict_order():
    assert same(b'{"a":1,"b":2}\tOld\tx\x1f3', b'{"b":2,"a":1}\tNew\x1f3\t\ty')
    assert not same(b"[1,2]", b"[2,1]")
    assert not same(b"1", b"1\x1f1")
    assert not same(b"", b"null")


@pytest.mark.parametrize("hint", [object, int, list[int], Size, Size | None])
@pytest.mark.parametrize("data", [b"\0\1abc", b"\0\1a\t\xff\t\xfe"])
def test_sealed_data_says_that_a_plugin_is_missing(hint, data):
    for message in (False, True):
        with pytest.raises(PayloadError, match="payload plugin"):
            (message_decoder if message else decoder)(hint)(data)
    with pytest.raises(CorruptJournal, match="payload plugin"):
        require_unsealed(data)
    assert trace_of(data) == ""


def test_unsealed_data_passes():
    assert [require_unsealed(b""), require_unsealed(b"1")] == [b"", b"1"]
