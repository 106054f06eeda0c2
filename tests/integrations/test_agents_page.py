"""The code of docs/agents.md, with OpenAI's SDK on a mock transport."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from openai import AsyncOpenAI
from pydantic_ai import ToolCallPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from perdure import testing

pytestmark = pytest.mark.anyio

PAGE = Path(__file__).parents[2] / "docs/agents.md"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def page():
    names = {"__name__": __name__}
    for block in re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(), re.MULTILINE | re.DOTALL):
        exec(block, names)
    return SimpleNamespace(**names)


def mock_openai(*replies):
    """A client that gets these messages in turn, or for None an error, and what it has sent."""
    replies, requests = iter(replies), []

    def respond(request):
        requests.append(asked := json.loads(request.content))
        if (message := next(replies)) is None:
            return httpx2.Response(500, json={})
        choice = {"index": 0, "finish_reason": "stop"}
        body = {"id": "reply", "created": 1, "model": "mock", "choices": [choice]}
        if not asked.get("stream"):
            choice["message"] = {"role": "assistant", **message}
            return httpx2.Response(200, json={"object": "chat.completion", **body})
        choice["delta"] = {"role": "assistant", **message}
        chunk = json.dumps({"object": "chat.completion.chunk", **body})
        headers = {"Content-Type": "text/event-stream"}
        return httpx2.Response(200, text=f"data: {chunk}\n\ndata: [DONE]\n\n", headers=headers)

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(respond))
    return AsyncOpenAI(api_key="unused", http_client=http, max_retries=0), requests


def calls(tool, *arguments):
    functions = [{"name": tool, "arguments": json.dumps(each)} for each in arguments]
    return {
        "tool_calls": [
            {"index": n, "id": f"call-{n}", "type": "function", "function": function}
            for n, function in enumerate(functions)
        ]
    }


async def test_the_agent_refunds_once_and_only_when_approved(page):
    refunded = []

    async def refund(order, key):
        refunded.append(order)
        return "refunded"

    openai, requests = mock_openai(calls("refund", {"order": 7}), None, {"content": "Done."})
    model = OpenAIChatModel("mock", provider=OpenAIProvider(openai_client=openai))
    page.Durability.from_agent(page.agent).register_model(page.agent.model, model)
    async with testing.open(page.app, deps=SimpleNamespace(refund=refund), patience=30) as rt:
        ref = await rt.spawn(page.ticket, "Refund order 7")
        signal, call = (await anext(ref.stream("approvals", tuple[str, ToolCallPart]))).value
        assert call.args_as_dict() == {"order": 7}
        await rt.restart()
        assert refunded == []
        await ref.signal(signal, True)
        assert await ref.result() == "Done."
        assert [item.value async for item in ref.stream("answer")] == ["Done."]
    assert refunded == [7]
    assert requests[1] == requests[2]


async def test_a_double_click_does_not_approve_a_later_call_with_the_same_id(page):
    refunded = []

    async def refund(order, key):
        refunded.append(order)
        return "refunded"

    replies = calls("refund", {"order": 7}), calls("refund", {"order": 8}), {"content": "Done."}
    model = OpenAIChatModel("mock", provider=OpenAIProvider(openai_client=mock_openai(*replies)[0]))
    page.Durability.from_agent(page.agent).register_model(page.agent.model, model)
    async with testing.open(page.app, deps=SimpleNamespace(refund=refund), patience=30) as rt:
        ref = await rt.spawn(page.ticket, "Refund orders 7 and 8")
        approvals = ref.stream("approvals")
        first, _ = (await anext(approvals)).value
        await ref.signal(first, True)
        await ref.signal(first, True)
        second, _ = (await anext(approvals)).value
        await ref.signal(second, False)
        assert await ref.result() == "Done."
    assert refunded == [7]


async def test_the_sdk_loop_repeats_only_what_failed(page):
    cities = []

    async def forecast(city):
        cities.append(city)
        if cities == ["Oslo", "Lima"]:
            raise OSError("the service is down")
        return f"dry in {city}"

    wanted = calls("weather", {"city": "Oslo"}, {"city": "Lima"})
    openai, requests = mock_openai(wanted, None, {"content": "Dry in both."})
    deps = SimpleNamespace(openai=openai, forecast=forecast)
    async with testing.open(page.app, deps=deps, patience=30) as rt:
        assert await (await rt.spawn(page.ask, "Will it rain?")).result() == "Dry in both."
    assert cities == ["Oslo", "Lima", "Lima"]
    assert requests[1] == requests[2]
    assert requests[2]["messages"][1] == {"role": "assistant", **wanted}
    assert [each["content"] for each in requests[2]["messages"][2:]] == [
        "dry in Oslo",
        "dry in Lima",
    ]


async def test_the_batch_job_resumes_where_it_was(page):
    embedded = []

    def documents(after, limit):
        return [SimpleNamespace(id=id) for id in range(after + 1, 1801)[:limit]]

    def embed(documents, key):
        embedded.append((documents[0].id, key))
        if len(embedded) == 3:
            raise OSError("the service is down")

    deps = SimpleNamespace(documents=documents, embed=embed)
    async with testing.open(page.app, deps=deps, patience=30) as rt:
        ref = await rt.spawn(page.embed_all)
        await ref.result()
        assert [item.value async for item in ref.stream("progress")] == [500, 1000, 1500, 1800]
    assert [first for first, _ in embedded] == [1, 501, 1001, 1001, 1501]
    assert len({key for _, key in embedded}) == 4
