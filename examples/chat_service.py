"""A chat service: a pydantic-ai agent in FastAPI, with one page. It needs no key and no network.

From this folder, with perdure[pydantic-ai], fastapi and uvicorn installed:

    uvicorn chat_service:api --timeout-graceful-shutdown 1

Open http://localhost:8000 and say "search otters" or "publish the report". Kill the server in the
middle of an answer and start it again: the answer goes on, and no finished call runs twice.

To make it yours, give the agent a real model, and take the tenant from your own sign-in.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import fastapi
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
from pydantic_ai.messages import ModelMessage, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

import perdure
from perdure import Context
from perdure.integrations.pydantic_ai import Durability

STORE = os.environ.get("CHAT_STORE", "chats.db")  # Or a postgresql:// URL.
LEASE = float(os.environ.get("CHAT_LEASE", 5))  # The longest that a dead server's work waits.
ANSWERS_PER_TENANT = 2  # At once, across all servers. Further ones wait.
EXCHANGES_REMEMBERED = 20
SECONDS_PER_WORD = 0.1  # Of the fake model.

# The agent


async def fake_model(
    messages: list[ModelMessage], info: AgentInfo
) -> AsyncIterator[str | DeltaToolCalls]:
    """Stands in for a language model."""
    tool, topic = "", ""
    match messages[-1].parts[-1]:
        case UserPromptPart(content=str(said)):
            tool, _, topic = said.partition(" ")
            text = f"I will {said}. " if tool in ("search", "publish") else f"You said: {said}"
        case ToolReturnPart(content=result):
            text = f"{result} That is all I have for now, but do ask me about anything else."
        case _:
            text = "I did not follow that."
    for number, word in enumerate(text.split(" ")):
        await asyncio.sleep(SECONDS_PER_WORD)
        yield f" {word}" if number else word
    if tool in ("search", "publish"):
        yield {0: DeltaToolCall(tool, json.dumps({"topic": topic}))}


agent = Agent[None, str | DeferredToolRequests](
    FunctionModel(stream_function=fake_model),  # Or a name, such as "openai:gpt-6.2-sol".
    name="assistant",
    output_type=[str, DeferredToolRequests],
    capabilities=[Durability(stream="chat")],
)


@agent.tool_plain
async def search(topic: str) -> str:
    """Look a topic up."""
    print(f"searching for {topic!r}", flush=True)
    return f"There are three articles about {topic}."


@agent.tool_plain(requires_approval=True)
async def publish(topic: str) -> str:
    """Publish something for all to see."""
    key = perdure.current_activity().idempotency_key  # Give it to the service that you call.
    print(f"publishing {topic!r} with the key {key}", flush=True)
    return f"I have published {topic}."


# The conversation

app = perdure.App()


@dataclass
class Event:
    """The stream "chat" holds these, and between them the agent's text as plain strings."""

    kind: Literal["user", "approval", "decision", "end"]
    text: str = ""
    id: str = ""  # Of the answer that may be stopped, or of the approval that is asked for.


@app.activity(retry=perdure.Retry(attempts=5), timeout=600, group_concurrency=ANSWERS_PER_TENANT)
async def think(
    text: str | None, history: list[ModelMessage], decisions: DeferredToolResults | None
) -> tuple[str | DeferredToolRequests, list[ModelMessage]]:
    """Run the agent until it has answered, or needs approval."""
    run = await agent.run(text, message_history=history, deferred_tool_results=decisions)
    return run.output, run.new_messages()


async def answer(ctx: Context, text: str, history: list[ModelMessage]) -> list[ModelMessage]:
    output, exchange = await ctx.run(think, text, history, None)
    while isinstance(output, DeferredToolRequests):
        decisions = DeferredToolResults()
        for call in output.approvals:
            id = str(ctx.uuid())
            ctx.emit("chat", Event("approval", f"{call.tool_name} {call.args_as_json_str()}", id))
            yes = await ctx.wait_signal(f"approval {id}", bool)  # No worker is held meanwhile.
            ctx.emit("chat", Event("decision", "Approved" if yes else "Declined"))
            decisions.approvals[call.tool_call_id] = yes
        output, more = await ctx.run(think, None, history + exchange, decisions)
        exchange = exchange + more
    return exchange


@app.actor
async def conversation(ctx: Context, earlier: Sequence[list[ModelMessage]] = ()) -> None:
    exchanges = list(earlier)  # The model is not reminded of one that was stopped or failed.
    while not ctx.should_continue:
        text, id = await ctx.receive("inbox", str), str(ctx.uuid())
        ctx.emit("chat", Event("user", text, id))
        history = [message for exchange in exchanges for message in exchange]
        try:
            match await ctx.race(answer(ctx, text, history), ctx.wait_signal(f"stop {id}")):
                case (0, exchange):
                    exchanges = [*exchanges, exchange][-EXCHANGES_REMEMBERED:]
                    ctx.emit("chat", Event("end"))
                case _:  # The answer has lost the race, which cancels it.
                    ctx.emit("chat", Event("end", "Stopped"))
        except perdure.ActivityFailed:  # Uncaught, it would end the conversation.
            ctx.log.exception("an answer failed")
            ctx.emit("chat", Event("end", "Something went wrong"))
    ctx.continue_as_new(exchanges)  # A fresh journal. The stream and unread messages go along.


# The web service


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[dict[str, perdure.Runtime]]:
    async with app.open(STORE, lease=LEASE) as rt:
        yield {"rt": rt}


api = FastAPI(lifespan=lifespan)

Name = Annotated[str, fastapi.Path(pattern=r"^[\w-]{1,50}$")]


async def existing_chat(request: Request, tenant: Name, name: Name) -> perdure.Ref[None]:
    chat: perdure.Ref[None] = request.state.rt.ref(f"{tenant}/{name}")
    try:
        await chat.info()
    except perdure.ActorNotFound:
        raise HTTPException(404, "There is no such chat") from None
    return chat


Chat = Annotated[perdure.Ref[None], Depends(existing_chat)]


@api.exception_handler(RequestValidationError)
async def refuse(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own handler quotes the input, and fails on text that is not valid Unicode."""
    return JSONResponse({"detail": [each["msg"] for each in error.errors()]}, 422)


@api.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@api.put("/chats/{tenant}/{name}", status_code=204)
async def begin(request: Request, tenant: Name, name: Name) -> None:
    await request.state.rt.spawn(conversation, id=f"{tenant}/{name}", exist_ok=True, group=tenant)


@api.post("/chats/{tenant}/{name}/messages", status_code=202)
async def say(
    chat: Chat,
    text: Annotated[str, Body(min_length=1, max_length=10_000)],
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=100)] = None,
) -> None:
    await chat.send("inbox", text, key=idempotency_key)


@api.post("/chats/{tenant}/{name}/answers/{id}/stop", status_code=202)
async def stop(chat: Chat, id: UUID) -> None:
    await chat.signal(f"stop {id}")


@api.post("/chats/{tenant}/{name}/approvals/{id}", status_code=202)
async def decide(chat: Chat, id: UUID, yes: Annotated[bool, Body()]) -> None:
    await chat.signal(f"approval {id}", yes)


@api.get("/chats/{tenant}/{name}/events", response_class=EventSourceResponse)
async def events(
    chat: Chat, last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0
) -> AsyncIterator[ServerSentEvent]:
    """A browser that reconnects sends Last-Event-ID, and carries on from there."""
    yield ServerSentEvent(retry=500)  # In milliseconds: how soon it tries.
    async for item in chat.stream("chat", str | Event, after=last_event_id):
        data: dict[str, object]
        if isinstance(item, perdure.Retraction):
            data = {"kind": "retraction", "offsets": item.offsets}
        elif isinstance(item.value, Event):
            data = asdict(item.value)
        else:
            data = {"kind": "text", "text": item.value}
        yield ServerSentEvent(id=str(item.offset), data=data)
