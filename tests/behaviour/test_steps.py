"""Steps: what is stored, how a step is known again, and when its result goes."""

import threading
import time
import uuid
from dataclasses import make_dataclass
from decimal import Decimal
from functools import partial
from typing import Any

import anyio
import httpx2
import openai
import pydantic
import pytest
from behaviour.exporter import Page, Reader
from behaviour.harness import both_backends, both_stores, once, together, waiting
from openai.types.chat import ChatCompletion

import perdure
from perdure import Limits, Retry, current_activity
from perdure.journal.rows import Address
from perdure.runtime.steps import Step

pytestmark = pytest.mark.anyio


def step(*args, **kwargs):
    return current_activity().step(*args, **kwargs)


async def twice(rig, body, **options):
    """What `body(attempt)` gives in each of two attempts, and the stream `out`."""
    app, results = perdure.App(), []

    @app.activity(retry=Retry(2, delay=0))
    async def activity():
        results.extend(await together(body(current_activity().attempt)))
        if len(results) == 1:
            raise ConnectionError

    async with rig.open(app, **options) as rt:
        await (ref := await rt.spawn(activity)).result()
        return *results, await Reader().follow(ref)


async def echo(*values, **named):
    return 1


@once
async def test_a_result_is_typed_by_its_function_the_first_time_too(rig):
    page, requests = Page(number=1, total=Decimal("1.10")), []
    completion = {"id": "a", "choices": [], "created": 1, "model": "m", "object": "chat.completion"}

    def answer(request):
        requests.append(request)
        return httpx2.Response(200, json=completion)

    def typed() -> list[Page]:
        return [page]

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    sdk = openai.AsyncOpenAI(api_key="none", http_client=http)

    async def body(attempt):
        return [
            await step("typed", typed),
            await step("partial", partial(typed)),
            await step("class", Page, number=1, total="1.10"),
            await step("self", Page.model_validate, dict(page)),
            await step("untyped", lambda: anyio.to_thread.run_sync(typed)),
            await step("sdk", sdk.chat.completions.create, model="m", messages=[]),
            await step("uuid", uuid.uuid4),
            await step("time", time.time),
        ]

    first, second, _ = await twice(rig, body)
    assert first[:5] == [[page], [page], page, page, [dict(page)]]
    assert [*map(type, first[5:])] == [ChatCompletion, uuid.UUID, float]
    assert (second, len(requests)) == (first, 1)


@both_stores
async def test_steps_run_concurrently_in_any_order_and_inside_each_other(rig):
    ran = []

    async def inner(n: int) -> int:
        ran.append(n)
        await current_activity().emit("out", n)
        return n

    async def outer(n: int, attempt: Any) -> int:
        found = await step(f"inner-{n}", inner, n)
        if n % 2 and attempt() == 1:
            raise ConnectionError
        return found

    async def body(attempt):
        order = range(600) if attempt == 1 else reversed(range(600))
        return await together(*(step(f"outer-{n}", outer, n, lambda: attempt) for n in order))

    first, second, items = await twice(rig, body)
    assert first[::2] == [*range(0, 600, 2)]
    assert second[::-1] == sorted(ran) == sorted(items) == [*range(600)]


@once
async def test_the_items_of_an_inner_step_come_back_with_the_outer_at_each_attempt(rig, app):
    async def emit(value):
        await current_activity().emit("out", value)

    async def outer():
        await step("inner", emit, "inner")
        if current_activity().attempt == 1:
            raise ConnectionError

    @app.activity(retry=Retry(4, delay=0))
    async def activity():
        await step("outer", outer)
        await emit("last")
        if current_activity().attempt < 4:
            raise ConnectionError

    async with rig.open(app) as rt:
        assert await Reader().follow(await rt.spawn(activity)) == ["inner", "last"]


@once
async def test_a_key_may_be_used_again_only_if_its_step_raised(rig):
    outcomes = [ValueError("first"), 2]

    async def flaky():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    async def body(attempt):
        return [(await together(step("key", flaky)))[0] for _ in range(3)]

    first, second, _ = await twice(rig, body)
    assert [*map(type, first)] == [ValueError, int, perdure.UsageError]
    assert second[0] == 2 and "'key' has been used already" in str(second[1])


@once
async def test_a_key_is_refused_with_other_arguments_unless_they_cannot_be_stored(rig):
    async def body(attempt):
        return await together(
            step("positional", echo, 0, attempt),
            step("named", echo, page=attempt),
            step("more", echo, *range(attempt)),
            step(
                "client",
                echo,
                threading.Lock(),
                {"a", "b"},
                dict.fromkeys(["ab", "ba"][attempt - 1]),
            ),
        )

    first, second, _ = await twice(rig, body)
    assert first == [1] * 4 and second[3] == 1
    for error, name in zip(second, ["2", "page", "2"], strict=False):
        assert isinstance(error, perdure.UsageError) and f"argument {name} differs" in str(error)


def model(**fields):
    annotations = {name: (Any if v is None else type(v), ...) for name, v in fields.items()}
    return pydantic.create_model("Row", **annotations)(**fields)


def record(**fields):
    return make_dataclass("Row", [(name, type(v)) for name, v in fields.items()])(**fields)


@pytest.mark.parametrize("row", [model, record])
def test_a_deploy_may_add_fields_to_the_class_of_an_argument_or_drop_them(row):
    def agree(old, new):
        stored = Step("k", echo, [old], {}).record_of(1, Limits())
        try:
            return Step("k", echo, [new], {}).result_in(stored) == 1
        except perdure.UsageError:
            return False

    for old, new in [
        (row(a=1), row(a=1, b=2)),
        ([row(a=1), row(a=2)], [row(a=1, b=2), row(a=2, b=2)]),
        ({"k": row(a=row(b=1))}, {"k": row(a=row(b=1, c=row(d=1)))}),
    ]:
        assert agree(old, new) and agree(new, old)
    for old, new in [
        (row(a=1), row(a=2, b=2)),
        (row(a=1), row(b=1)),
        ({"a": 1}, {"a": 1, "b": 2}),
        ([row(a=1), row(a=2)], [row(a=2), row(a=1)]),
        ([row(a=1), None], [None, row(a=1)]),
        ([], [row(a=1)]),
        ({"x": row(a=1), "y": row(a=2)}, {"y": row(a=1), "x": row(a=2)}),
    ]:
        assert not agree(old, new) and not agree(new, old)


@once
async def test_each_step_has_its_own_idempotency_key_and_each_run_its_own_steps(rig, app):
    def key() -> str:
        return current_activity().idempotency_key

    @app.activity
    async def keys() -> list[str]:
        return [key(), await step("a", key), await step("b", key), key()]

    @app.actor
    async def actor(ctx):
        return [await ctx.run(keys) for _ in range(2)]

    async with rig.open(app) as rt:
        first, second = await (await rt.spawn(actor)).result()
    assert first[0] == first[3] and len({*first, *second}) == 6


@both_backends
async def test_plain_steps_of_an_async_activity_run_in_a_bounded_number_of_threads(rig):
    running, most, full = set(), [], threading.Event()

    def plain(n: int) -> str:
        running.add(n)
        most.append(len(running))
        if len(running) == 40:
            threading.Timer(0.05, full.set).start()
        full.wait()
        running.remove(n)
        return type(current_activity().client).__name__

    async def body(attempt):
        return set(await together(*(step(str(n), plain, n) for n in range(60))))

    assert await twice(rig, body) == ({"SyncClient"}, {"SyncClient"}, [])
    assert max(most) == 40


@both_backends
async def test_a_cancelled_activity_may_take_steps_to_clean_up(rig, app):
    @app.activity
    async def held():
        try:
            await current_activity().emit("out", "begun")
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await current_activity().emit("out", await step("undo", str.upper, "undone"))

    async with rig.open(app) as rt:
        await Reader().follow(ref := await rt.spawn(held), 1)
        await ref.cancel()
        assert await Reader().follow(ref) == ["begun", "UNDONE"]


@once
async def test_a_plain_activity_runs_an_async_step_only_on_a_loop_of_its_own(rig, app):
    async def on_own_loop():
        return await step("own", echo)

    @app.activity
    def plain():
        with pytest.raises(perdure.UsageError, match="is an `async def`"):
            step("bare", echo)
        return anyio.run(on_own_loop)

    async with rig.open(app) as rt:
        assert await (await rt.spawn(plain)).result() == 1


@once
async def test_what_is_beyond_a_limit_is_refused_with_the_reason(rig):
    async def body(attempt):
        calls = [("k" * 600, int), ("", int), ("k", 5), ("a", int), ("b", int), ("c", int)]

        async def attempted(*call):
            return await step(*call)

        return [repr((await together(attempted(*call)))[0]) for call in calls]

    found, _, _ = await twice(rig, body, limits=Limits(steps=2))
    wanted = ["600 bytes", "empty", "takes a function", "0", "0", "limit of 2 steps"]
    assert [want for want, each in zip(wanted, found, strict=True) if want not in each] == []


@once
@pytest.mark.parametrize("result", [threading.Lock(), "x" * 2000], ids=["unstorable", "large"])
async def test_a_result_that_cannot_be_stored_is_not_retried(rig, app, result):
    calls = []

    @app.activity(retry=Retry(3, delay=0))
    def activity():
        step("k", lambda: calls.append(1) or result)

    async with rig.open(app, limits=Limits(payload=1000)) as rt:
        with pytest.raises(perdure.ActorFailed, match="step 'k'"):
            await (await rt.spawn(activity)).result()
    assert calls == [1]


@both_stores
@pytest.mark.parametrize(
    ("then", "kept"),
    [("succeed", 0), ("return", 0), ("continue", 0), ("checkpoint", 0), ("fail", 1)],
)
async def test_steps_are_kept_only_while_a_retry_could_use_them(rig, app, then, kept):
    @app.activity
    async def activity():
        await step("k", echo)
        if then != "succeed":
            raise ConnectionError

    @app.actor
    async def actor(ctx, first: bool):
        if first:
            await ctx.gather(ctx.run(activity), return_exceptions=then != "fail")
            if then == "return":
                return
            if then != "succeed":
                (ctx.checkpoint if then == "checkpoint" else ctx.continue_as_new)(False)
        await ctx.receive("never")

    async with rig.open(app) as rt:
        ref = await rt.spawn(actor, True)
        await together(ref.result() if then in ("return", "fail") else waiting(ref, "message"))
        assert len(rt._host.store.step_keys(Address(1, 1, 1), 9)) == kept
