"""One value in full, a part at a time."""

from typing import Final

import orjson
from starlette.exceptions import HTTPException
from starlette.responses import Response

from perdure.describe import contents
from perdure.describe.journals import read_journal
from perdure.describe.text import headline
from perdure.describe.values import Value, error_in, value_in
from perdure.inspector.rendering import render
from perdure.inspector.visit import Visit
from perdure.journal.survey import Page, Window

_CHARACTERS: Final = 50_000
_ONE: Final = Window(0, 1)


async def value(visit: Visit) -> Response:
    title, (json, problem) = await _find(visit)
    if is_string := json.startswith(b'"'):
        text = orjson.loads(json)
    elif json and len(json) <= _CHARACTERS:  # Indenting can make a deep value far larger.
        text = orjson.dumps(orjson.loads(json), option=orjson.OPT_INDENT_2).decode()
    else:
        text = json.decode()
    window = visit.window("from", _CHARACTERS)
    part = text[window.skip : sum(window)]
    page = Page([*part], len(text), False, window)
    return await render(
        "value", visit, title=title, problem=problem, is_string=is_string, text=part, page=page
    )


async def _find(visit: Visit) -> tuple[str, Value]:
    client, id = visit.client, visit.ref.id
    position = visit.number("position") or 1
    match of := visit.text("of"):
        case "status":
            return "Custom status", await contents.custom_status(client, id)
        case "error" if error := (await visit.ref.info()).error:
            return "Error", Value(orjson.dumps(error.traceback or headline(error)))
        case "arguments":
            return "Arguments", value_in(await contents.arguments(client, id))
        case "state":
            state = (await contents.arguments(client, id)).value
            if state and isinstance(state[0], dict) and (field := visit.text("key")) in state[0]:
                return f"Field {field}", Value(orjson.dumps(state[0][field]))
        case "kv":
            for key, found in (await contents.entries(client, id, visit.text("key"), _ONE)).rows:
                if key == visit.text("key"):
                    return f"KV {key}", found
        case "unread" | "dead" | "stream" | "reason":
            source: contents.Source = "dead" if of == "reason" else of
            page = await contents.letters(client, id, source, _ONE, visit.text("name"), position)
            for letter in page.rows:
                noun = "Dead letter" if source == "dead" else letter.kind.capitalize()
                if of == "reason":
                    return f"Why {position:,} is a dead letter", Value(orjson.dumps(letter.reason))
                return f"{noun} {position:,} on {letter.name}", letter.value
        case "event":
            journal = await read_journal(client, id, visit.number("incarnation"))
            if (number := visit.number("event") or 1) <= len(journal):
                event = (await journal.filled([number]))[number]
                title = f"Event {number:,}: {event.kind}"
                if error := error_in(event):
                    return title, Value(orjson.dumps(error.traceback or headline(error)))
                return title, value_in(event)
    raise HTTPException(404, "that value is no longer there")
