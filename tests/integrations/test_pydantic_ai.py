"""Agents in activities: what a later attempt repeats, and what it does not."""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import Field, create_model
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    InstrumentationSettings,
    ModelAPIError,
    ModelRetry,
    RunContext,
    UsageLimits,
)
from pydantic_ai import messages as m
from pydantic_ai.capabilities import (
    AbstractCapability,
    Instrumentation,
    ModelFallback,
    durable_operation,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import perdure
from perdure import testing
from perdure.integrations.pydantic_ai import Durability

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Script(FunctionModel):
    """Gives its replies in turn: text, a list of tool calls, an exception, or a function."""

    def __init__(self, *replies):
        super().__init__(self.respond, stream_function=self.stream)
        self.replies, self.asked, self.streamed = iter(replies), 0, 0

    async def respond(self, messages, info):
        self.asked += 1
        reply = next(self.replies)
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        return m.ModelResponse([m.TextPart(reply)] if isinstance(reply, str) else reply)

    async def stream(self, messages, info):
        self.streamed += 1
        for index, part in enumerate((await self.respond(messages, info)).parts):
            if isinstance(part, m.ToolCallPart):
                arguments = json.dumps(part.args)
                yield {
                    index: DeltaToolCall(part.tool_name, arguments, tool_call_id=part.tool_call_id)
                }
                continue
            for letter in part.content:
                if letter == "!":
                    raise OSError("the connection broke")
                yield letter


def call(tool, id=None, **arguments):
    return m.ToolCallPart(tool, arguments, id or str(uuid4()))


def returns(messages):
    parts = (part for message in messages for part in message.parts)
    return [part.content for part in parts if isinstance(part, m.ToolReturnPart)]


def durable(model, *tools, stream=None, capabilities=(), name="helper", **options):
    capabilities = [*capabilities, Durability(stream=stream)]
    return Agent(model, name=name, tools=tools, capabilities=capabilities, **options)


def attempt():
    return perdure.current_activity().attempt


def counter():
    numbers = count(1)

    async def take() -> int:
        return next(numbers)

    return take


async def outcome(function, attempts=3, **options):
    """Its result as an activity, and the text of its stream."""
    app = perdure.App()
    app.activity(function, name="work", retry=perdure.Retry(attempts))
    async with testing.open(app, patience=30, **options) as rt:
        ref = await rt.spawn("work")
        result = await ref.result()
        return result, "".join([item.value async for item in ref.stream("answer", str)])


async def twice(function, **options):
    """The outcome of a second attempt, which must agree with a first that did all its work."""
    results = []

    def checked(result):
        results.append(result)
        if attempt() == 1:
            raise OSError("lost at the last moment")
        return result

    async def work():
        return checked(await function())

    is_async = asyncio.iscoroutinefunction(function)
    result, text = await outcome(work if is_async else lambda: checked(function()), 2, **options)
    assert results == [result, result]
    return result, text


async def test_outside_an_activity_it_runs_as_usual():
    model = Script([call("take")], "one", "two")
    agent = durable(model, counter(), stream="answer")
    assert returns((await agent.run("go")).all_messages()) == [1]
    assert (await agent.run("go")).output == "two"
    assert model.streamed == 0


def test_importing_perdure_does_not_import_pydantic_ai():
    code = "import sys, perdure, perdure.integrations; assert 'pydantic_ai' not in sys.modules"
    subprocess.run([sys.executable, "-I", "-c", code], check=True)


async def test_a_restart_with_other_code_repeats_only_what_was_cut_short(store_url):
    reached, keys, take = asyncio.Event(), [], counter()

    def deploy(model, instructions, stuck, stream):
        async def slow() -> str:
            keys.append(perdure.current_activity().idempotency_key)
            if stuck:
                reached.set()
                await asyncio.Event().wait()
            return "slow"

        app, agent = perdure.App(), durable(model, take, slow, stream=stream)

        @app.activity
        async def work() -> list[m.ModelMessage]:
            now = f"{instructions} It is {datetime.now()}"
            history = [m.ModelRequest([m.SystemPromptPart(now), m.UserPromptPart("earlier")])]
            run = agent.run("go", instructions=now, message_history=history, run_id=str(uuid4()))
            return (await run).all_messages()

        return app.open(store_url, grace=0.05), work

    opened, work = deploy(Script([call("take")], [call("slow")]), "Be brief.", True, None)
    async with opened as rt:
        await rt.spawn(work, id="job")
        await reached.wait()
    opened, work = deploy(Script("done"), "Be kind.", False, "answer")
    async with opened as rt:
        messages = await rt.ref("job", work).result()
    assert (returns(messages), messages[-1].text) == ([1, "slow"], "done")
    assert keys == [keys[0]] * 2


async def test_calls_keep_their_results_in_any_order_and_when_ids_repeat():
    ran, second_began = [], {1: asyncio.Event(), 2: asyncio.Event()}

    class Reorder(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            if call.tool_call_id == "ac"[attempt() - 1]:
                await second_began[attempt()].wait()
            return args

        async def after_tool_execute(self, ctx, *, call, tool_def, args, result):
            second_began[attempt()].set()
            return result

    async def echo(word: str, fresh: Annotated[UUID, Field(default_factory=uuid4)]) -> str:
        ran.append(perdure.current_activity().idempotency_key)
        return f"{word}{len(ran)}"

    def calls():
        return [call("echo", id, word=word) for id, word in zip("abc", "xyx", strict=True)]

    agent = durable(Script(calls(), calls(), "done"), echo, capabilities=[Reorder()])

    async def work():
        return returns((await agent.run("go")).all_messages())

    results, _ = await twice(work)
    assert "".join(each[0] for each in results) == "xyxxyx"
    assert len(set(results)) == len(set(ran)) == len(ran) == 6


async def test_several_runs_in_one_activity():
    agent = durable(Script(*"abcdefg"))

    async def work():
        first = await agent.run("go")
        outputs = [first.output, (await agent.run("go")).output]
        outputs.append((await agent.run("go", message_history=first.all_messages())).output)
        outputs += [run.output for run in await asyncio.gather(agent.run("go"), agent.run("go"))]
        order = sorted(["this", "that"], reverse=attempt() == 2)
        by_prompt = {prompt: (await agent.run(prompt)).output for prompt in order}
        return [*outputs, by_prompt["that"], by_prompt["this"]]

    assert sorted((await twice(work))[0]) == [*"abcdefg"]


@dataclass
class Services:
    calls: int = 0


@dataclass
class Deps:
    user: str
    services: Services
    client: object = field(default_factory=object)
    now: datetime = field(default_factory=datetime.now)


async def test_runs_for_different_users_never_trade_answers():
    agent = durable(Script("for ada", "for bob"))

    async def work():
        services = perdure.current_activity().deps
        services.calls += 1
        users = sorted(["ada", "bob"], reverse=attempt() == 2)
        return {u: (await agent.run("go", deps=Deps(u, services))).output for u in users}

    assert (await twice(work, deps=Services()))[0] == {"ada": "for ada", "bob": "for bob"}


@dataclass
class Transfer:
    payer: str | None = None
    payee: str | None = None


@pytest.mark.parametrize(
    "deps_for",
    [
        lambda user: [user],
        lambda user: {"users": {user, "eve"}},
        lambda user: {user: True},
        lambda user: Path(user),
        lambda user: SimpleNamespace(user=user, client=SimpleNamespace(token=uuid4())),
        lambda user: Transfer(**{"payer" if user == "ada" else "payee": "eve"}),
    ],
    ids=["list", "set", "key", "path", "plain class", "field"],
)
async def test_runs_are_told_apart_by_deps_of_any_shape(deps_for):
    agent = durable(Script("for ada", "for bob"))

    async def work():
        users = sorted(["ada", "bob"], reverse=attempt() == 2)
        return {user: (await agent.run("go", deps=deps_for(user))).output for user in users}

    assert (await twice(work))[0] == {"ada": "for ada", "bob": "for bob"}


async def test_runs_are_told_apart_by_what_their_tools_returned():
    agent = durable(Script("for ada", "for bob"))

    def history(user):
        returned = m.ToolReturnPart("whoami", user, "id")
        asked = m.ModelRequest([m.UserPromptPart("go")])
        return [asked, m.ModelResponse([call("whoami", "id")]), m.ModelRequest([returned])]

    async def work():
        users = sorted(["ada", "bob"], reverse=attempt() == 2)
        return {user: (await agent.run(message_history=history(user))).output for user in users}

    assert (await twice(work))[0] == {"ada": "for ada", "bob": "for bob"}


@pytest.mark.parametrize("kind", ["dataclass", "model"])
async def test_a_deploy_may_add_a_field_to_deps(kind):
    agent = durable(Script("once"))

    async def work():
        fields = {"user": (str, "")} | ({"locale": (str, "en")} if attempt() == 2 else {})
        if kind == "model":
            made = create_model("Deps", **fields)
        else:
            made = make_dataclass("Deps", [(name, *each) for name, each in fields.items()])
        return (await agent.run("go", deps=made(user="ada"))).output

    assert (await twice(work))[0] == "once"


@pytest.mark.parametrize("in_a_thread", [False, True])
async def test_an_agent_in_a_tool_resumes_where_it_was(in_a_thread):
    inner = durable(Script([call("take")], OSError("down"), "inner"), counter(), name="inner")

    async def ask() -> list[int]:
        return returns((await inner.run("go")).all_messages())

    def ask_sync() -> list[int]:
        return asyncio.run(ask())

    tool = ask_sync if in_a_thread else ask
    outer = durable(Script([call(tool.__name__)], lambda seen: str(returns(seen))), tool)

    async def work():
        return (await outer.run("go")).output

    assert (await outcome(work))[0] == "[[1]]"


async def test_the_stream_reads_as_one_unbroken_attempt():
    model = Script([m.TextPart("Wait. "), call("take")], "It is!", "It was 1.")
    agent = durable(model, counter(), stream="answer")

    async def work():
        return (await agent.run("go")).output

    assert await outcome(work) == ("It was 1.", "Wait. It was 1.")
    assert model.asked == 3


@pytest.mark.parametrize("how", ["run_stream", "run_stream_events", "iter", "run_sync"])
async def test_every_way_to_run_is_durable(how):
    agent = durable(Script([call("take")], "done"), counter(), stream="answer")

    async def run_stream():
        async with agent.run_stream("go") as run:
            return await run.get_output()

    async def run_stream_events():
        async with agent.run_stream_events("go") as events:
            return [event async for event in events][-1].result.output

    async def iter():
        async with agent.iter("go") as run:
            async for _ in run:
                pass
        return run.result.output

    def run_sync():
        return agent.run_sync("go").output

    assert await twice(locals()[how]) == ("done", "done")


async def test_a_handler_sees_each_event_once_and_may_stop_early():
    seen = Counter()

    async def handler(ctx, events):
        async for event in events:
            seen[event.event_kind] += 1
            return

    durability = Durability(stream="answer", event_stream_handler=handler)
    model = Script([call("take"), call("take")], "done")
    agent = Agent(model, name="helper", tools=[counter()], capabilities=[durability])

    async def work():
        return (await agent.run("go")).output

    assert await twice(work) == ("done", "done")
    assert seen == {"part_start": 2, "function_tool_call": 2, "function_tool_result": 2}


async def test_an_actor_waits_for_an_approval():
    app, sent = perdure.App(), []
    model = Script([call("take"), call("send", "mail")], OSError("down"), lambda s: str(returns(s)))
    agent = durable(model, counter(), output_type=[str, DeferredToolRequests])

    @agent.tool_plain(requires_approval=True)
    def send() -> str:
        sent.append(attempt())
        return "sent"

    @app.activity(retry=perdure.Retry(2))
    async def think(
        prompt: str | None, history: list[m.ModelMessage], answers: DeferredToolResults | None
    ) -> tuple[str | DeferredToolRequests, list[m.ModelMessage]]:
        run = await agent.run(prompt, message_history=history, deferred_tool_results=answers)
        return run.output, run.all_messages()

    @app.actor
    async def chat(ctx: perdure.Context) -> str:
        requests, history = await ctx.run(think, "go", [], None)
        ids = [each.tool_call_id for each in requests.approvals]
        answers = DeferredToolResults(approvals={id: await ctx.wait_signal(id, bool) for id in ids})
        return (await ctx.run(think, None, history, answers))[0]

    async with testing.open(app, patience=30) as rt:
        ref = await rt.spawn(chat)
        await rt.restart()
        assert sent == []
        await ref.signal("mail", True)
        assert await ref.result() == "[1, 'sent']"
    assert sent == [1]


async def test_a_response_that_fails_the_run_is_asked_for_again():
    model = Script([call("take")], "bad", "worse", "good")
    agent = durable(model, counter(), stream="answer", retries=0)

    @agent.output_validator
    def check(output: str) -> str:
        if output != "good":
            raise ModelRetry("no")
        return output

    async def work():
        run = await agent.run("go")
        if attempt() == 3:
            raise OSError("the good response must be kept")
        return [run.output, returns(run.all_messages())]

    assert await outcome(work, attempts=4) == (["good", [1]], "good")


async def test_asking_again_repeats_a_refused_call_but_not_a_finished_one():
    taken, take = asyncio.Event(), counter()

    class Watch(AbstractCapability):
        async def after_tool_execute(self, ctx, *, call, tool_def, args, result):
            taken.set()
            return result

    async def picky() -> str:
        await taken.wait()
        if attempt() == 1:
            raise ModelRetry("not now")
        return "fine"

    replies = [[call("take"), call("picky", "same")] for _ in range(2)]
    agent = durable(Script(*replies, "done"), take, picky, retries=0, capabilities=[Watch()])

    async def work():
        return returns((await agent.run("go")).all_messages())

    assert (await outcome(work))[0] == [1, "fine"]


async def test_a_model_that_passes_a_usage_limit_is_asked_again():
    agent = durable(Script([call("take")], [call("take")], "done"), counter())

    async def work():
        run = await agent.run("go", usage_limits=UsageLimits(request_limit=2))
        return [run.output, returns(run.all_messages())]

    assert (await outcome(work))[0] == ["done", [1]]


async def test_only_the_agent_whose_model_erred_is_asked_again():
    inner = durable(Script([call("unknown")], "inner"), name="inner", retries=0)

    async def ask() -> str:
        return (await inner.run("go")).output

    outer = durable(Script([call("ask")], lambda seen: returns(seen)[0]), ask)

    async def work():
        return (await outer.run("go")).output

    assert (await outcome(work))[0] == "inner"


async def test_an_inner_agents_error_is_its_own_though_other_calls_are_cut_short():
    inner = durable(Script([call("unknown")], "inner"), name="inner", retries=0)

    async def ask() -> str:
        return (await inner.run("go")).output

    async def slow() -> str:
        if attempt() == 1:
            await asyncio.Event().wait()
        return "slow"

    outer = durable(Script([call("ask"), call("slow")], lambda seen: str(returns(seen))), ask, slow)

    async def work():
        return (await outer.run("go")).output

    assert (await outcome(work))[0] == "['inner', 'slow']"


async def test_a_repeated_call_is_known_however_its_arguments_are_written():
    paid = []

    async def pay(to: str, cents: int) -> None:
        paid.append(cents)

    spellings = '{"to":"ada","cents":5}', '{"cents": 5, "to": "ada"}'
    replies = [
        [m.ToolCallPart("pay", "{broken"), m.ToolCallPart("pay", each)] for each in spellings
    ]
    agent = durable(Script(*replies, "done"), pay)

    async def work():
        return (await agent.run("go", usage_limits=UsageLimits(request_limit=attempt()))).output

    assert ((await outcome(work))[0], paid) == ("done", [5])


async def test_a_fallbacks_response_stands_when_the_first_model_is_back():
    first, second = Script(ModelAPIError("first", "down"), "first"), Script("second")
    capabilities = [ModelFallback(second), Durability(models={"second": second})]
    agent = Agent(first, name="helper", capabilities=capabilities)

    async def work():
        return (await agent.run("go")).output

    assert (await twice(work))[0] == "second"


async def test_a_capabilitys_operations_are_steps_wherever_it_calls_them():
    notes = []

    class Notes(AbstractCapability):
        id = "notes"

        @durable_operation("note")
        async def note(self, ctx: RunContext, messages: list[m.ModelMessage]) -> None:
            notes.append(len(messages))

        async def wrap_run(self, ctx, *, handler):
            await self.note(ctx, [])
            result = await handler()
            await self.note(ctx, result.all_messages())
            return result

        async def before_model_request(self, ctx, request_context):
            await self.note(ctx, request_context.messages)
            return request_context

    agent = durable(Script("done"), capabilities=[Notes()])

    async def work():
        return (await agent.run("go")).output

    await twice(work)
    assert notes == [0, 1, 2]


async def test_a_stored_request_is_not_traced_again():
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider))
    agent = durable(Script([call("take")], "done"), counter(), capabilities=[tracing])

    async def work():
        return (await agent.run("go")).output

    await twice(work)
    kinds = Counter(span.name.split()[0] for span in spans.get_finished_spans())
    assert (kinds["chat"], kinds["execute_tool"]) == (2, 1)


async def test_what_cannot_be_a_step_fails_clearly():
    made = []

    async def make() -> object:
        made.append(attempt())
        return object()

    async def unstorable():
        await durable(Script([call("make")]), make).run("go")

    async def added_late():
        await durable(Script([call("make")])).run("go", toolsets=[FunctionToolset([make])])

    with pytest.raises(perdure.ActorFailed, match="cannot be stored"):
        await outcome(unstorable)
    with pytest.raises(perdure.ActorFailed, match="at runtime"):
        await outcome(added_late)
    assert made == [1]
