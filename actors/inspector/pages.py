"""What each page reads from the client."""

from http import HTTPStatus
from typing import Any, Final

import anyio.to_thread
import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import perdure
from perdure.describe.diagnosis import diagnose, examine
from perdure.inspector import timeline
from perdure.inspector.journal import holds_error, lines, value_of
from perdure.inspector.rendering import render, stylesheet
from perdure.journal.wording import other_actor

EXPECTED_ERRORS: Final = (HTTPException, perdure.PerdureError)

_STATUSES: Final = ("running", "stalled", "failed", "completed", "cancelled")
_ACTORS: Final = 50
_TROUBLED: Final = 8  # Of each kind, on the overview.
_BANDS: Final = 3
_EVENTS: Final = 100
_ENTRIES: Final = 20  # Of KV and of pending activities.
_MESSAGES: Final = 10  # Unread, and dead.
_CHARACTERS: Final = 50_000  # Of one value.


async def overview(request: Request) -> Response:
    client = _client(request)
    return await render(
        "overview",
        statuses=_STATUSES,
        stats=await client.stats(),
        stalled=await _listed(client, status="stalled", limit=_TROUBLED),
        failed=await _listed(client, status="failed", limit=_TROUBLED),
    )


async def actors(request: Request) -> Response:
    query = request.query_params
    filter: dict[str, Any] = {key: query.get(key) or None for key in ("status", "name", "prefix")}
    filter |= {key: _number(request, key) for key in ("version", "older_than")}
    after = _key(request, "after")
    found = await _listed(_client(request), **filter, after=after, limit=_ACTORS + 1)
    return await render(
        "actors",
        statuses=_STATUSES,
        filter=filter,
        actors=found[:_ACTORS],
        after=after,
        more=len(found) > _ACTORS,
    )


async def actor(request: Request) -> Response:
    ref = _ref(request)
    info = await ref.info()
    newest = _number(request, "incarnation") or info.incarnation
    bands = [await _band(ref, info, newest, _number(request, "step"))]
    while len(bands) < min(_BANDS, newest) and bands[0].opening is not None:
        bands.insert(0, await _band(ref, info, newest - len(bands), None))
    key, dead_after = _key(request, "key"), _number(request, "dead_after") or 0
    try:
        entries, kv_problem = [*(await ref.kv(start=key, limit=_ENTRIES + 1)).items()], ""
    except perdure.PayloadError as error:
        entries, kv_problem = [], str(error)
    letters = await ref.dead_letters(_MESSAGES + 1, after=dead_after)
    facts = await examine(_client(request), info, _ENTRIES)
    return await render(
        "actor",
        info=info,
        bands=bands,
        parent=bands[-1].opening and other_actor(bands[-1].opening),
        diagnoses=diagnose(facts),
        backlog=facts.backlog,
        unread=await ref.peek(_MESSAGES),
        activities=facts.activities,
        key=key,
        kv_problem=kv_problem,
        entries=entries[:_ENTRIES],
        next_key=entries[_ENTRIES][0] if entries[_ENTRIES:] else None,
        dead_after=dead_after,
        letters=letters[:_MESSAGES],
        more_letters=len(letters) > _MESSAGES,
    )


async def journal(request: Request) -> Response:
    ref = _ref(request)
    info = await ref.info()
    number = _number(request, "incarnation") or info.incarnation
    history = await ref.history(number, with_kv=False)
    wanted = min(_number(request, "event") or 1, len(history))
    start = max(wanted - 1, 0) // _EVENTS * _EVENTS
    return await render(
        "journal",
        info=info,
        incarnation=number,
        total=len(history),
        lines=await anyio.to_thread.run_sync(lines, history, start, start + _EVENTS),
    )


async def value(request: Request) -> Response:
    """One value in full, a part at a time."""
    title, found = await _find_value(request)
    data = orjson.dumps(found)
    if len(data) <= _CHARACTERS:  # Indenting can make a deep value a hundred times larger.
        data = orjson.dumps(found, option=orjson.OPT_INDENT_2)
    text = found if isinstance(found, str) else data.decode()
    parts = max(-(-len(text) // _CHARACTERS), 1)
    part = min(_number(request, "part") or 1, parts)
    known = ("id", "of", "key", "position", "incarnation", "event")
    return await render(
        "value",
        title=title,
        is_string=isinstance(found, str),
        text=text[(part - 1) * _CHARACTERS : part * _CHARACTERS],
        characters=len(text),
        part=part,
        parts=parts,
        query={name: request.query_params.get(name) for name in known},
    )


async def problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code, message = error.status_code, error.detail
    elif isinstance(error, perdure.ActorNotFound):
        code, message = 404, f"{error}. Retention may have removed it"
    else:
        code, message = (
            400 if isinstance(error, perdure.UsageError | perdure.LimitError) else 503,
            str(error),
        )
    return await render("problem", code, title=HTTPStatus(code).phrase, message=message)


async def _find_value(request: Request) -> tuple[str, Any]:
    ref = _ref(request)
    position = _number(request, "position") or 1
    match request.query_params.get("of"):
        case "status":
            return "Custom status", (await ref.info()).custom_status
        case "kv":
            key = _key(request, "key")
            if key in (entries := await ref.kv(start=key, limit=1)):
                return f"KV {key}", entries[key]
        case "unread":
            for message in await ref.peek(_MESSAGES):
                if message.position == position:
                    return f"Unread {message.kind} {position}", message.value
        case "dead":
            for letter in await ref.dead_letters(1, after=position - 1):
                if letter.position == position:
                    return f"Dead letter {position}", letter.value
        case "event":
            history = await ref.history(_number(request, "incarnation"), with_kv=False)
            number = _number(request, "event") or 1
            for event in history[number - 1 : number]:
                found = value_of(event)
                if holds_error(event):
                    found = found["traceback"] or f"{found['type']}: {found['message']}"
                return f"Event {number}: {event.kind}", found
    raise HTTPException(404, "that value is no longer there")


async def _band(
    ref: perdure.Ref[Any], info: perdure.Info, number: int, until: int | None
) -> timeline.Band:
    try:
        history = await ref.history(number, with_kv=False)
    except perdure.CorruptJournal as error:
        return timeline.Band(number, problem=str(error))
    return await anyio.to_thread.run_sync(timeline.draw, number, history, info, until)


async def _listed(client: perdure.Client, **filter: Any) -> list[perdure.Info]:
    return [info async for info in client.list(**filter)]


def _client(request: Request) -> perdure.Client:
    client: perdure.Client = request.app.state.client()
    return client


def _ref(request: Request) -> perdure.Ref[Any]:
    return _client(request).ref(request.query_params.get("id", ""))


def _key(request: Request, name: str) -> str:
    """A place in a list of ids or keys, none of which holds a NUL."""
    return request.query_params.get(name, "").partition("\0")[0]


def _number(request: Request, name: str) -> int | None:
    if not (text := request.query_params.get(name)):
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise perdure.UsageError(f"{name} is a whole number, not {text[:40]!r}")
    return int(text)


ROUTES: Final = [
    Route("/", overview),
    Route("/actors", actors),
    Route("/actor", actor),
    Route("/journal", journal),
    Route("/value", value),
    Route("/style.css", stylesheet),
]
