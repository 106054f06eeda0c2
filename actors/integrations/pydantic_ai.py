"""A pydantic-ai capability that makes each model request and tool call a step of the activity."""

import dataclasses
import json
from collections import Counter
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Set,
)
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from hashlib import blake2b
from itertools import count
from pathlib import PurePath
from typing import Any, Final, Self
from uuid import UUID

from pydantic import BaseModel
from pydantic_ai import AgentRunResult, RunContext, UnexpectedModelBehavior, UsageLimitExceeded
from pydantic_ai import durable_exec as durable
from pydantic_ai import messages as m
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_core import to_jsonable_python

from perdure.api import Fail, UsageError, current_activity

__all__ = ["Durability"]

_MODEL_ERRORS: Final = (UnexpectedModelBehavior, UsageLimitExceeded)
_IDS: Final = (str, int, UUID, Enum, PurePath)
_DEEPEST: Final = 5  # Levels of `deps` that are searched for ids.


class Durability(durable.BaseDurabilityCapability[AgentDepsT]):
    """In an activity, each model request and tool call is a step. Elsewhere nothing changes.

    `stream` names the stream that gets the model's text as it is generated. `models` lists further
    `Model` objects that a run may choose, and `name` stands in for the agent's.
    """

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="perdure",
        durable_unit_noun="step",
        durable_container_noun="running activity",  # Its messages put "a" before this.
        codec=durable.JSON_CODEC,
        serialization_failure=lambda error: Fail(f"a step's result cannot be stored: {error}"),
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )
    _records_wrapper_toolset_leaves = True  # So the tools that a capability adds are steps too.

    def __init__(
        self,
        *,
        stream: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        self._stream, self._handler = stream, event_stream_handler
        handler = event_stream_handler if stream is None else self._handle_events
        super().__init__(models=models, event_stream_handler=handler, name=name)

    @property
    def in_durable_context(self) -> bool:
        try:
            current_activity()
        except UsageError:
            return False
        return True

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return self._handler is not None or (self._stream is not None and self.in_durable_context)

    def get_durable_operation_backend(self) -> durable.DurableOperationBackend[None]:
        return _Steps(self.name, has_handler=self._handler is not None)

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        run = await _Run.begin(self.name, [ctx.prompt, _said(ctx.messages), _ids_in(ctx.deps)])
        token = _RUN.set(run)
        try:
            with durable.replay_scope():
                return await super().wrap_run(ctx, handler=handler)
        except _MODEL_ERRORS as error:
            await run.reject_last_response(error)
            raise
        finally:
            _RUN.reset(token)

    async def _handle_events(
        self, ctx: RunContext[AgentDepsT], events: AsyncIterable[m.AgentStreamEvent]
    ) -> None:
        if self._stream is not None and self.in_durable_context:
            events = _emitting(self._stream, events)
        if self._handler is not None:
            await self._handler(ctx, events)
        async for _ in events:
            pass


async def _emitting(
    stream: str, events: AsyncIterable[m.AgentStreamEvent]
) -> AsyncIterator[m.AgentStreamEvent]:
    async for event in events:
        match event:
            case (
                m.PartStartEvent(part=m.TextPart(content=text))
                | m.PartDeltaEvent(delta=m.TextPartDelta(content_delta=text))
            ) if text:
                await current_activity().emit(stream, text)
        yield event


class _Steps(durable.JournalCallableOperationBackend[None]):
    def __init__(self, agent: str, has_handler: bool) -> None:
        config = durable.RoleBasedOperationConfig(
            model=None, event=None, capability=None, tool=None
        )
        super().__init__(agent_name=agent, config=config)
        self._agent, self._has_handler = agent, has_handler

    def execution_attempt(self) -> int:
        return current_activity().attempt

    async def execute(
        self,
        *,
        operation_id: durable.DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        if isinstance(operation_id, durable.EventStreamHandlerId) and not self._has_handler:
            return await body()  # An event of a tool has no text to emit, so it needs no step.
        label, run = _label(operation_id, name, cache_key), _RUN.get()
        if run is None or run.scope != current_activity().idempotency_key:
            # It comes from a hook around the run, or from inside one of the run's steps.
            run = await _Run.begin(self._agent, label)
        return await run.step(label, body, isinstance(operation_id, durable.ModelRequestId))


class _Run:
    """One run of an agent. Its steps are keyed by what stays the same in a later attempt."""

    def __init__(self, key: str) -> None:
        self._key, self.scope = key, current_activity().idempotency_key
        self._rejected: Counter[str] = Counter()  # How many results of each step were rejected.
        self._rejections = 0
        self._taken: set[str] = set()
        self._suspects: list[str] = []  # The last request, and the calls that its tools refused.
        self._raised: list[Exception] = []  # By steps.

    @classmethod
    async def begin(cls, agent: str, inputs: object) -> Self:
        activity = current_activity()
        name = f"{agent[:64]}-{_digest([activity.idempotency_key, inputs])}"
        for number in count(1):  # Equal runs take the first key that this attempt has not used.
            try:
                await activity.step(key := f"{name}-{number}", _nothing)
                break
            except UsageError as error:
                if key not in str(error):
                    raise
        run = cls(key)
        with suppress(_NotStored):
            while True:
                run._rejected.update(await activity.step(run._next_rejection(), _not_stored))
                run._rejections += 1
        return run

    async def step(
        self, label: str, body: Callable[[], Awaitable[object]], is_request: bool
    ) -> object:
        name = next(each for n in count(1) if (each := f"{label}-{n}") not in self._taken)
        again = f"-again-{self._rejected[name]}" if name in self._rejected else ""
        executed = False

        async def call() -> Any:
            nonlocal executed
            executed = True
            return await body()

        self._taken.add(name)
        try:
            result = await current_activity().step(f"{self._key}/{name}{again}", call)
        except BaseException as error:
            self._taken.remove(name)  # So a fallback model's response is stored as this request's.
            if isinstance(error, _MODEL_ERRORS):
                self._raised.append(error)
            raise
        durable.record_durable_unit(executed=executed)
        if is_request:
            self._suspects = [name]
        elif isinstance(result, dict) and result.get("kind") in ("model_retry", "validation_error"):
            self._suspects.append(name)
        return result

    async def reject_last_response(self, error: Exception) -> None:
        """Have the next attempt ask the model again, as the stored response would fail it too."""

        async def suspects() -> list[str]:
            return self._suspects

        if self._suspects and error not in self._raised:
            await current_activity().step(self._next_rejection(), suspects)

    def _next_rejection(self) -> str:
        return f"{self._key}/rejected-{self._rejections + 1}"


_RUN: ContextVar[_Run | None] = ContextVar("perdure_agent_run", default=None)


class _NotStored(Exception):
    pass


async def _not_stored() -> list[str]:
    """As a step's function, it makes the step a read of what an earlier attempt stored."""
    raise _NotStored


async def _nothing() -> None:
    pass


def _label(operation: durable.DurableOperationId, name: str, inputs: tuple[object, ...]) -> str:
    """What tells an operation from the others of its run, in whatever order they start."""
    ctx = next((each for each in inputs if isinstance(each, RunContext)), None)
    request, call_id = (0, None) if ctx is None else (ctx.run_step, ctx.tool_call_id)
    match operation:
        case durable.ModelRequestId():
            return f"{request}/model"
        case durable.ToolsetCallToolId() | durable.ToolsetValidateToolArgumentsId() if ctx:
            tool = str(inputs[0])
            return f"{request}/{tool[:64]}-{_digest([name, _call(ctx, tool) or inputs[1]])}"
        case durable.CapabilityOperationId() | durable.EventStreamHandlerId():
            details = _steady(_plain(inputs[:2]))  # Any third input varies with the attempt.
        case _:
            details = None
    return f"{request}/{name.rpartition('__')[2][:64]}-{_digest([name, call_id, details])}"


def _call(ctx: RunContext[Any], tool: str) -> object:
    """The arguments that the model gave, and which of its response's equal calls this one is.

    The call's id would not do, as a model that is asked again makes up new ones.
    """
    responses = (each for each in reversed(ctx.messages) if isinstance(each, m.ModelResponse))
    calls = next((response.tool_calls for response in responses), [])
    for index, call in enumerate(calls):
        if call.tool_call_id == ctx.tool_call_id and call.tool_name.endswith(tool):
            *earlier, this = ((each.tool_name, each.args_as_dict()) for each in calls[: index + 1])
            return this, earlier.count(this)
    return None  # Another tool made the call, or it has been renamed.


def _said(history: list[m.ModelMessage]) -> list[object]:
    """A history without its times, ids and instructions."""
    return [
        part.args if isinstance(part, m.ToolCallPart) else part.content
        for message in history
        for part in message.parts
        if isinstance(part, m.UserPromptPart | m.TextPart | m.ToolCallPart | m.ToolReturnPart)
    ]


def _ids_in(deps: object, depth: int = 0) -> object:
    """The values in `deps` that may say whom a run is for, so that no run gets another's steps."""
    if isinstance(deps, _IDS):
        return str(deps)
    with suppress(UsageError):  # In a process of the pool there are no `deps`.
        if deps is current_activity().deps:
            return None
    if depth == _DEEPEST:
        return None
    if isinstance(deps, Set):
        ids = (_ids_in(each, depth + 1) for each in deps)
        return sorted(_digest(each) for each in ids if each is not None) or None
    found = (
        (str(_ids_in(name, depth + 1)), _ids_in(each, depth + 1))
        for name, each in _contents(deps, is_outermost=not depth)
    )
    return {name: each for name, each in found if each is not None} or None


def _contents(value: object, is_outermost: bool) -> Iterable[tuple[object, object]]:
    """Fields that are at their default are left out, so that a deploy may add some."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, BaseModel):
        fields = dict(value)
        defaults = {name: field.default for name, field in type(value).model_fields.items()}
    elif dataclasses.is_dataclass(value):
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        fields = {name: getattr(value, name, None) for name in defaults}
    elif is_outermost:  # Further in, an object of any other class is taken for a client.
        return [each for each in getattr(value, "__dict__", {}).items() if each[0][0] != "_"]
    else:
        return ()
    return [
        (name, each)
        for name, each in fields.items()
        if not (isinstance(each, _IDS) and each == defaults.get(name))
    ]


def _plain(value: object) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda each: type(each).__name__)


def _steady(plain: Any) -> Any:
    """Without the fields that pydantic-ai fills in anew in each attempt."""
    if isinstance(plain, dict):
        varying = ("timestamp", "run_id", "conversation_id")
        return {key: _steady(each) for key, each in plain.items() if key not in varying}
    return [_steady(each) for each in plain] if isinstance(plain, list) else plain


def _digest(value: object) -> str:
    return blake2b(json.dumps(_plain(value), sort_keys=True).encode(), digest_size=8).hexdigest()
