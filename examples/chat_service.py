"""An agent that chats, runs tools and asks for approval, inside FastAPI.

From this folder, with fastapi and uvicorn installed:

    uvicorn chat_service:api --timeout-graceful-shutdown 1

Then talk to it. A new message interrupts whatever it is doing, and a restart interrupts nothing.

    curl localhost:8000/chats/ada --json '"search otters"'
    curl localhost:8000/chats/ada/events --no-buffer &
    curl localhost:8000/chats/ada --json '"publish the report"'
    curl localhost:8000/chats/ada/approvals/ID --json true      # ID is that of the approval event.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, NoReturn

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

import perdure
from perdure import Context

PAGES = 20
EVENTS_KEPT = 1000
FIRST_REMINDER = timedelta(seconds=1)

app = perdure.App()


@dataclass
class Plan:
    tool: str | None
    text: str


@app.activity(retry=perdure.Retry(attempts=5), timeout=60)
async def think(text: str) -> Plan:
    """Stands in for a call to a language model."""
    verb, _, rest = text.partition(" ")
    return Plan(verb, rest) if verb in ("search", "publish") else Plan(None, f"You said: {text}")


@app.activity(retry=perdure.Retry(attempts=3))
async def search(topic: str, page: int) -> str:
    """Stands in for a slow tool. An interruption cancels it at its `await`."""
    await asyncio.sleep(1)
    return f"Read page {page} about {topic}"


@app.activity
async def publish(text: str) -> str:
    """Stands in for a tool whose effect cannot be undone."""
    return f"Published {text}"


def key_of(number: int) -> str:
    return f"{number:012}"  # A KV is in key order.


@dataclass
class Feed:
    """The conversation's latest events, kept in its KV for any client to read."""

    ctx: Context
    count: int

    def add(self, kind: str, text: str) -> int:
        self.count += 1
        self.ctx.kv[key_of(self.count)] = {"event": kind, "data": text}
        self.ctx.kv.pop(key_of(self.count - EVENTS_KEPT), None)
        return self.count


@app.actor
async def conversation(ctx: Context, count: int = 0) -> None:
    feed = Feed(ctx, count)
    text: str | None = None  # A message that has been read, but not yet answered.
    while text is not None or not ctx.should_continue:
        text = text or await ctx.receive("inbox", str)
        feed.add("user", text)
        # The loser is cancelled. If that is the read, it has consumed nothing.
        _, text = await ctx.race(respond(ctx, feed, text), ctx.receive("inbox", str))
        if text is not None:
            feed.add("interrupted", "")
    ctx.continue_as_new(feed.count)  # A fresh journal. The KV and unread messages go along.


async def respond(ctx: Context, feed: Feed, text: str) -> None:
    try:
        match await ctx.run(think, text):
            case Plan("search", topic):
                for page in range(1, PAGES + 1):
                    feed.add("progress", await ctx.run(search, topic, page))
                answer = f"That is all about {topic}"
            case Plan("publish", draft):
                id = feed.add("approval", f"May I publish {draft}?")
                _, yes = await ctx.race(ctx.wait_signal(f"approval {id}", bool), remind(ctx, feed))
                answer = await ctx.run(publish, draft) if yes else "I have not published it"
            case plan:
                answer = plan.text
        feed.add("answer", answer)
    except perdure.ActivityFailed as error:  # Uncaught, it would end the conversation.
        feed.add("failure", error.message)


async def remind(ctx: Context, feed: Feed) -> NoReturn:
    pause = FIRST_REMINDER
    while True:
        await ctx.sleep(pause)
        feed.add("reminder", "I am still waiting for your approval")
        pause = min(2 * pause, timedelta(days=1))


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[dict[str, perdure.Runtime]]:
    async with app.open("chats.db") as rt:
        yield {"rt": rt}


api = FastAPI(lifespan=lifespan)


Name = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]


async def existing_chat(request: Request, name: Name) -> perdure.Ref[None]:
    chat: perdure.Ref[None] = request.state.rt.ref(name)
    try:
        await chat.info()
    except perdure.ActorNotFound:
        raise HTTPException(404, "There is no such chat") from None
    return chat


Chat = Annotated[perdure.Ref[None], Depends(existing_chat)]


@api.post("/chats/{name}", status_code=202)
async def say(request: Request, name: Name, text: Annotated[str, Body(min_length=1)]) -> None:
    await request.state.rt.spawn(conversation, id=name, exist_ok=True, send=("inbox", text))


@api.post("/chats/{name}/approvals/{id}", status_code=202)
async def approve(chat: Chat, id: int, yes: Annotated[bool, Body()]) -> None:
    await chat.signal(f"approval {id}", yes)


@api.get("/chats/{name}/events", response_class=EventSourceResponse)
async def events(
    chat: Chat, last_event_id: Annotated[int, Header()] = 0
) -> AsyncIterator[ServerSentEvent]:
    """A browser that reconnects sends Last-Event-ID, and carries on from there."""
    async for _ in chat.watch():
        for key, event in (await chat.kv(start=key_of(last_event_id + 1))).items():
            last_event_id = int(key)
            yield ServerSentEvent(id=str(last_event_id), **event)
