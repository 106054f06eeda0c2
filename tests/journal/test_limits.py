import pytest

from perdure.journal.codec import SEPARATOR, encode, with_trace
from perdure.journal.errors import LimitError, PayloadError, UsageError
from perdure.journal.limits import Limits, require_name


@pytest.mark.parametrize("limits", [Limits(), Limits(payload=10)])
def test_a_payload_at_the_size_limit_passes_and_one_past_it_does_not(limits):
    full = encode("x" * (limits.payload - 2))
    limits.check_payload(full, "the message")
    size = limits.payload
    with pytest.raises(PayloadError, match=f"the message takes {size + 1:,} .* limit is {size:,}"):
        limits.check_payload(encode("x" * (size - 1)), "the message")


def test_the_size_is_that_of_each_payloads_json():
    limits = Limits(payload=4)
    limits.check_payload(SEPARATOR.join([b"1234\tTag", with_trace(b"1234", "trace")]), "it")
    with pytest.raises(PayloadError, match="5 bytes"):
        limits.check_payload(SEPARATOR.join([b"1", b"12345", b"1"]), "it")


@pytest.mark.parametrize("depth", [1, 128, 254])
def test_a_payload_at_the_depth_limit_passes_and_one_past_it_does_not(depth):
    limits, deepest = Limits(depth=depth), b"[" * depth + b"]" * depth
    limits.check_payload(deepest + SEPARATOR + deepest, "it")
    with pytest.raises(PayloadError, match=f"nested {depth + 1} deep, and the limit is {depth}"):
        limits.check_payload(b"[%b]" % deepest, "it")


def test_width_and_brackets_in_text_are_not_depth():
    Limits(depth=2).check_payload(encode([[], {}, "[" * 500, '\\"[[[['] * 500), "it")


@pytest.mark.parametrize("longest", ["x" * 512, "é" * 256])
def test_a_name_is_measured_in_utf8_bytes(longest):
    Limits().check_name(longest, "the id")
    with pytest.raises(LimitError, match=r"the id .* takes 513 bytes, and the limit is 512"):
        Limits().check_name(longest + "x", "the id")
    require_name(longest + "x", "the id")


@pytest.mark.parametrize("check", [Limits().check_name, require_name])
@pytest.mark.parametrize(
    ("name", "error", "complaint"),
    [
        (5, UsageError, "must be a str"),
        (b"a", UsageError, "must be a str"),
        ("", LimitError, "empty"),
        ("a\0", LimitError, "NUL"),
        ("a\udc80", LimitError, "surrogate"),
    ],
    ids=ascii,
)
def test_a_bad_name_is_refused(check, name, error, complaint):
    with pytest.raises(error, match=complaint):
        check(name, "the id")


@pytest.mark.parametrize(
    "setting", [{"payload": 0}, {"unread": 1.5}, {"kv_keys": True}, {"depth": 255}, {"name": 1025}]
)
def test_a_limit_that_cannot_work_is_refused(setting):
    with pytest.raises(UsageError, match=f"the {next(iter(setting))} limit"):
        Limits(**setting)
