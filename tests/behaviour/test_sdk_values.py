"""G14: the objects of the OpenAI, Anthropic and pydantic-ai packages pass through a runtime."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from anthropic.types import Message, MessageParam
from behaviour.harness import once, waiting
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ChatCompletionMessageParam
from openai.types.responses import Response, ResponseInputItemParam
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import BinaryContent, ModelMessage
from pydantic_ai.models.test import TestModel as Scripted

pytestmark = pytest.mark.anyio

CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def completion(**more):
    """Made as the SDK makes it from a reply, with no validation."""
    message = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
    made = ChatCompletion.construct(
        id="1", object="chat.completion", created=1, model="m", choices=[choice], **more
    )
    made._request_id = "req_1"
    return made


def chunk():
    choice = {"index": 0, "delta": {"content": "h"}}
    return ChatCompletionChunk.construct(id="1", choices=[choice])


def response():
    text = {"type": "output_text", "text": "hi", "annotations": []}
    said = {"type": "message", "id": "m", "role": "assistant", "status": "new", "content": [text]}
    return Response.construct(id="r", created_at=1, output=[said, {"type": "novel", "x": 1}])


def message(stop_reason="tool_use"):
    use = {"type": "tool_use", "id": "t", "name": "f", "input": {"n": [1]}}
    return Message.construct(
        id="m",
        type="message",
        role="assistant",
        model="unlisted",
        content=[{"type": "text", "text": "hi"}, use],
        stop_reason=stop_reason,
        usage={"input_tokens": 1, "output_tokens": 2},
    )


def anthropic_request():
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "1"}]}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "YQ"}}
    return [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": message().content},
        {"role": "user", "content": [result, image]},
    ]


def openai_request():
    return [
        {"role": "user", "content": "hi"},
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "tool_calls": [CALL], "annotations": []},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ]


async def agent_run():
    agent = Agent(Scripted())

    @agent.tool_plain
    def quote(item: str) -> dict:
        return {"price": Decimal("1.10"), "at": datetime(2030, 1, 1, tzinfo=UTC), "pair": (1, 2)}

    run = await agent.run(["hi", BinaryContent(b"\xff\xfe", media_type="image/png")])
    return run.all_messages()


def seen(value):
    """What a program can tell about it. A model's `repr` leaves out which fields are set."""
    if isinstance(value, BaseModel):
        fields = {name: seen(item) for name, item in value}
        return type(value), value.model_fields_set, fields, getattr(value, "_request_id", None)
    if isinstance(value, list):
        return [*map(seen, value)]
    if isinstance(value, dict):
        return {key: seen(item) for key, item in value.items()}
    return repr(value)


CASES = {
    "completion": (ChatCompletion, completion),
    "unlisted tier": (ChatCompletion, lambda: completion(service_tier="new", extra={"a": 1})),
    "chunk": (ChatCompletionChunk, chunk),
    "response": (Response, response),
    "message": (Message, message),
    "unlisted reason": (Message, lambda: message("new")),
    "anthropic request": (list[MessageParam], anthropic_request),
    "openai request": (list[ChatCompletionMessageParam], openai_request),
    "responses request": (list[ResponseInputItemParam], lambda: openai_request()[:1]),
    "agent run": (list[ModelMessage], None),
}


@once
@pytest.mark.parametrize("case", CASES)
async def test_g14_as_an_argument_a_result_a_message_and_a_field(rig, app, case):
    hint, make = CASES[case]
    value = make() if make else await agent_run()
    arrived = []

    @app.activity
    async def echo(given: hint) -> hint:
        arrived.append(given)
        return given

    @app.entity
    @dataclass
    class Keeper:
        kept: list[hint] = field(default_factory=list)

        def keep(self, ctx, given: hint) -> None:
            self.kept.append(given)

        def last(self, ctx) -> hint:
            return self.kept[-1]

    @app.actor
    async def relay(ctx) -> hint:
        echoed = await ctx.run(echo, await ctx.receive("in", hint))
        await ctx.entity(Keeper, "k").ask(Keeper.keep, echoed)
        await ctx.receive("go")
        return await ctx.entity(Keeper, "k").ask(Keeper.last)

    async with rig.open(app) as rt:
        ref = await rt.spawn(relay, id="a")
        await ref.send("in", value)
        await rt.entity(Keeper, "other").ask(Keeper.keep, value)
        await waiting(ref, "message")
    async with rig.open(app) as rt:
        await rt.ref("a").send("go", None)
        result = await rt.ref("a").result()
        kept = (await rt.entity(Keeper, "other").state()).kept
    assert seen([arrived[0], result, *kept]) == seen([value] * 3)
