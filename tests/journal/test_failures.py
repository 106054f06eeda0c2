import json
from dataclasses import dataclass
from decimal import Decimal

import anthropic
import httpx
import openai
import pydantic
import pytest

from perdure.journal.codec import encode
from perdure.journal.errors import ActivityFailed
from perdure.journal.failures import MAX_STATE, describe, encode_error, read_error, rebuild
from perdure.journal.limits import Limits


@dataclass
class Card:
    number: str


class Declined(Exception):
    def __init__(self, card: Card, *, amount):
        super().__init__(f"declined {amount}")
        self.card = card
        self.amount = amount


class Stolen(Declined):
    pass


@dataclass(frozen=True, slots=True)
class OutOfStock(Exception):
    cards: list[Card]
    hint: str | None = None


def raised(call, *args):
    try:
        call(*args)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def round_trip(error, *declared):
    return rebuild(encode_error(error, declared), declared)


def test_an_error_is_described():
    info = read_error(encode_error(raised(lambda: 1 / 0)))
    assert info[:2] == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in info.traceback
    assert read_error(describe("Poisoned", "why")) == ("Poisoned", "why", "")


def test_leading_frames_of_perdure_are_left_out():
    scope = {"__name__": "perdure.engine"}
    exec("def drive(call):\n try: call()\n except Exception as error: return error", scope)
    text = read_error(encode_error(scope["drive"](lambda: 1 / 0))).traceback
    assert "<lambda>" in text
    assert "in drive" not in text


def test_recording_survives_any_text():
    class Unprintable(Exception):
        def __str__(self):
            raise SystemExit

        __repr__ = __str__

    assert read_error(encode_error(Unprintable())).message == "<unprintable Unprintable>"
    assert read_error(encode_error(ValueError("a\ud800"), (ValueError,))).message == r"a\ud800"
    assert round_trip(KeyError(Unprintable()), KeyError).args == ("<unprintable Unprintable>",)


def test_huge_text_and_state_are_cut():
    error = ValueError("start" + "x" * 9_000_000 + "end")
    data = encode_error(error, (ValueError,))
    Limits(payload=MAX_STATE).check_payload(data, "it")
    for text in (read_error(data).message, str(rebuild(data, (ValueError,)))):
        assert text.startswith("start") and "characters cut" in text and text.endswith("end")


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a"),
        ValueError(Decimal("1.5"), b"\xff", (1, 2), None),
        Declined(Card("1"), amount=Decimal(5)),
        Stolen(Card("1"), amount=5),
        FileNotFoundError(2, "No such file", "a.txt"),
        OSError("plain"),
        raised(b"\xff".decode),
        raised(json.loads, "{"),
        ActivityFailed("charge", "KeyError", "'a'"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_declared_error_comes_back_as_itself(error):
    copy = round_trip(error, Exception)
    assert type(copy) is type(error)
    assert (str(copy), copy.args, vars(copy)) == (str(error), error.args, vars(error))


def test_a_dataclass_error_comes_back_equal():
    error = OutOfStock([Card("1")])
    copy = round_trip(error, OutOfStock)
    assert (copy, copy.args) == (error, error.args)


def test_only_what_was_and_is_declared_is_rebuilt():
    assert round_trip(KeyError("a"), ValueError) is None
    assert rebuild(encode_error(KeyError("a")), (KeyError,)) is None
    assert rebuild(encode_error(KeyError("a"), (KeyError,)), ()) is None
    assert rebuild(describe("KeyError", "a"), (KeyError,)) is None


def test_a_subclass_that_is_not_loaded_comes_back_as_the_declared_class():
    data = encode_error(Stolen(Card("1"), amount=5), (Declined,)).replace(b"Stolen", b"Gone")
    copy = rebuild(data, (Declined,))
    assert (type(copy), copy.card) == (Declined, Card("1"))


class Form(pydantic.BaseModel):
    age: int = pydantic.Field(gt=0)
    name: str
    code: str

    @pydantic.field_validator("code")
    @classmethod
    def check(cls, code):
        raise ValueError("no such code")


@pytest.mark.parametrize("declared", [pydantic.ValidationError, ValueError])
def test_a_validation_error_comes_back_with_its_faults(declared):
    error = raised(Form.model_validate, {"age": 0, "code": "x"})
    copy = round_trip(error, declared)
    assert type(copy) is pydantic.ValidationError
    assert (str(copy), copy.json()) == (str(error), error.json())


class Reply:
    status = 503


class ApiError(Exception):
    def __init__(self, reply):
        self.reply = reply

    def __str__(self):
        return f"status {self.reply.status}"


def test_an_error_keeps_its_text_when_an_attribute_is_lost():
    once = round_trip(ApiError(Reply()), ApiError)
    for copy in (once, round_trip(once, ApiError)):
        assert isinstance(copy, ApiError)
        assert (type(copy).__name__, str(copy)) == ("ApiError", "status 503")
    assert type(round_trip(ApiError(Status(Decimal(1), Card("1"))), ApiError)) is ApiError


@dataclass
class Status:
    status: Decimal
    card: Card


def test_an_unannotated_record_in_an_error_keeps_its_attributes():
    reply = round_trip(ApiError(Status(Decimal(5), Card("1"))), ApiError).reply
    assert (reply.status, reply.card.number, reply["card"]) == (Decimal(5), "1", {"number": "1"})


def test_a_declared_group_comes_back_with_its_members():
    group = ExceptionGroup(
        "two", [KeyError("a"), ExceptionGroup("one", [Stolen(Card("1"), amount=5)])]
    )
    copy = round_trip(group, ExceptionGroup)
    assert (type(copy), str(copy)) == (ExceptionGroup, str(group))
    assert copy.exceptions[1].exceptions[0].card == Card("1")


def test_the_errors_of_the_model_sdks_keep_their_text_and_status():
    request = httpx.Request("POST", "https://example.invalid")
    reply = httpx.Response(429, request=request)
    for cls in (openai.RateLimitError, anthropic.RateLimitError):
        copy = round_trip(cls("slow down", response=reply, body={"code": "busy"}), cls.__base__)
        assert (type(copy), str(copy), copy.status_code) == (cls, "slow down", 429)


def test_a_declared_class_may_move_to_another_module():
    moved = type("Declined", (Exception,), {"__module__": "elsewhere"})
    data = encode_error(Declined(Card("1"), amount=5), (Declined,))
    assert type(rebuild(data, (moved,))) is moved


def test_a_stored_name_cannot_choose_a_class_that_is_not_declared():
    stored = {"message": "", "classes": [["builtins", "SystemExit"]], "attributes": {}, "args": []}
    assert rebuild(encode(stored), (ValueError,)) is None


def test_an_attribute_that_cannot_be_stored_comes_back_as_its_repr():
    assert round_trip(Declined(range(3), amount=1), Declined).card == "range(0, 3)"


def test_a_field_of_an_unannotated_record_is_not_hidden_by_a_method_of_dict():
    @dataclass
    class Page:
        items: list
        keys: int

    class Partial(Exception):
        def __init__(self, page):
            self.page = page

    error = Partial(Page([1], 2))
    for _ in range(2):  # An actor may raise it on to its caller.
        error = rebuild(encode_error(error, (Partial,)), (Partial,))
        assert (error.page.items, error.page.keys) == ([1], 2)
