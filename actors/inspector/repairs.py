"""Changing actors. A GET shows what would happen and asks, and only a POST does it."""

import json
import math
import secrets
from hashlib import sha256
from typing import Any, Final, NamedTuple
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.responses import Response

import perdure
from perdure.describe.diagnosis import Facts
from perdure.describe.journals import read_journal
from perdure.describe.overview import now
from perdure.describe.text import count
from perdure.inspector.access import is_same_origin
from perdure.inspector.rendering import redirect, render
from perdure.inspector.search import FILTERS, filters_of
from perdure.inspector.visit import Visit
from perdure.journal.survey import Page

_ROWS: Final = 50
_Form = dict[str, str]


class Repair(NamedTuple):
    effect: str
    done: str
    not_done: str = ""
    is_final: bool = False  # It cannot be undone.


REPAIRS: Final = {
    "retry": Repair(
        "The step that failed runs again now. What has succeeded is not repeated.",
        "It has been retried.",
        "No activity of its was waiting to be retried, so nothing changed.",
    ),
    "resume": Repair(
        "A stalled actor tries again with the workers that are running. If they have the same "
        "bug, it stalls again.",
        "It will try again.",
        "It is not stalled, so nothing changed.",
    ),
    "skip": Repair(
        "The message that stalls it becomes a dead letter, and it goes on with the next.",
        "It will go on without that message.",
        "It is not stalled, so nothing changed.",
        is_final=True,
    ),
    "rewind": Repair(
        "It forgets what has happened since, and goes on from there. Messages that it has read "
        "since return to its mailbox. Nothing that has been done is undone.",
        "It has been rewound.",
        is_final=True,
    ),
    "redrive": Repair(
        "Its dead letters go to the back of a mailbox, to be read like new messages.",
        "Moved {}.",
        "It has no dead letter that can be moved, so nothing changed.",
        is_final=True,
    ),
    "send": Repair(
        "The message goes to the back of one of its queues.",
        "The message has been sent.",
        "That message had been sent already.",
        is_final=True,
    ),
    "signal": Repair(
        "The signal answers its wait, now or when it next waits.",
        "The signal has been sent.",
        "That signal had been sent already.",
        is_final=True,
    ),
    "cancel": Repair(
        "It is asked to stop, and its code may clean up. The children that it has called are "
        "cancelled, and its unread messages become dead letters.",
        "It has been asked to stop.",
        "It had already ended, so nothing changed.",
        is_final=True,
    ),
    "terminate": Repair(
        "It ends at once, and none of its clean-up runs. The children that it has called are "
        "cancelled, and its unread messages become dead letters.",
        "It has been terminated.",
        "It had already ended, so nothing changed.",
        is_final=True,
    ),
}
_IN_BULK: Final = {"retry": "failed", "resume": "stalled"}


def for_actor(info: perdure.Info, facts: Facts) -> list[str]:
    """The repairs that make sense for the actor as it is. A rewind is chosen on the timeline."""
    is_live, is_stalled = info.status in ("running", "stalled"), info.status == "stalled"
    backs_off = info.status == "running" and any(each.last_error for each in facts.activities)
    applies = {
        "retry": info.status == "failed" or backs_off,
        "resume": is_stalled,
        "skip": is_stalled and info.unread,
        "redrive": info.dead_letters,
        **dict.fromkeys(("send", "signal", "cancel", "terminate"), is_live),
    }
    return [name for name, does in applies.items() if does]


def report(visit: Visit) -> str:
    """What came of the repair that has just led to this page."""
    if (repair := REPAIRS.get(visit.text("done"))) is None:
        return ""
    changed = visit.number("count") or 0
    return repair.done.format(count(changed, "dead letter")) if changed else repair.not_done


async def ask(visit: Visit, form: _Form | None = None, refusal: str = "") -> Response:
    name = _chosen(visit)
    if "id" not in visit.query:
        return await _in_bulk(visit, name, now(visit.client), dry_run=True)
    info, rewind = await visit.ref.info(), None
    if name == "rewind":
        try:
            rewind = await _dry_run(visit, info)
        except perdure.CannotRetry as error:
            refusal = str(error)
    return await render(
        "repair",
        visit,
        409 if refusal else 200,
        name=name,
        repair=REPAIRS[name],
        info=info,
        form=form or {},
        refusal=refusal,
        rewind=rewind,
        seen=_seen(name, info),
        # As a message's key, the token makes a form that is posted twice send only once.
        token=rewind.digest if rewind else secrets.token_hex(16),
    )


async def carry_out(visit: Visit) -> Response:
    name = _chosen(visit)
    if not is_same_origin(visit.request.headers):
        raise HTTPException(403, "a change must come from one of the inspector's own pages")
    form = dict(parse_qsl((await visit.request.body()).decode(errors="replace")))
    if "id" not in visit.query:
        if not (counted := form.get("counted", "")).isdecimal() or len(counted) > 18:
            raise perdure.UsageError("a repair of all that match must be confirmed on its page")
        return await _in_bulk(visit, name, int(counted), dry_run=False)
    try:
        changed = await _apply(visit, name, form)
    except (perdure.StoreError, perdure.RuntimeClosed):
        raise
    except perdure.PerdureError as error:
        return await ask(visit, form, str(error))
    return redirect("actor", id=visit.ref.id, done=name, count=int(changed))


def _chosen(visit: Visit) -> str:
    if not visit.allow_changes:
        remedy = "Start it with --allow-changes, or allow_changes=True"
        raise HTTPException(403, f"this inspector changes nothing. {remedy}")
    if (name := visit.text("do")) not in REPAIRS:
        raise HTTPException(404, "there is no such repair")
    return name


def _seen(name: str, info: perdure.Info) -> str:
    """Differs once the id names another actor, or a skip would take another message."""
    return f"{info.created.isoformat()} {info.dead_letters if name == 'skip' else ''}".strip()


async def _apply(visit: Visit, name: str, form: _Form) -> int:
    ref, info = visit.ref, await visit.ref.info()
    if (seen := _seen(name, info)) != form.get("seen", seen):
        raise perdure.UsageError("it has changed since that page was shown. Look at it again")
    match name:
        case "retry":
            return await ref.retry("fresh_steps" in form, "force" in form)
        case "resume":
            return await ref.resume()
        case "skip":
            return await ref.skip()
        case "redrive":
            return await ref.redrive(form.get("to"))
        case "send" | "signal":
            send = ref.send if name == "send" else ref.signal
            return await send(form.get("name", ""), _parsed(form), key=form.get("token"))
        case "cancel" | "terminate":
            return await (ref.cancel if name == "cancel" else ref.terminate)(form.get("reason", ""))
    rewind = await _dry_run(visit, info)
    if form.get("token") != rewind.digest:
        raise perdure.CannotRetry("it has moved on since that dry run. Here is a new one")
    await ref.rewind(rewind.to, force=bool(rewind.work.total or rewind.warning))
    return True


def _parsed(form: _Form) -> Any:
    """With `json`, because orjson makes floats of integers past 64 bits."""
    try:
        return json.loads(form.get("value", "null"), parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        problem = f"the value is not JSON: {error}. Text needs double quotes"
        raise perdure.UsageError(problem) from None


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"it has no {number}")
    return number


class _Rewind(NamedTuple):
    to: int
    next: perdure.Event | None  # The first that it abandons.
    abandoned: int
    work: Page[perdure.Redo]
    warning: str  # Why it needs force, besides the work.
    digest: str  # Of what the operator agrees to.


async def _dry_run(visit: Visit, info: perdure.Info) -> _Rewind:
    ref, to, warning = visit.ref, visit.number("to") or 0, ""
    if visit.number("incarnation") not in (None, info.incarnation):
        raise perdure.CannotRetry("it has continued as new since that point was chosen")
    try:
        work = await ref.rewind(to, dry_run=True)
    except perdure.CannotRetry as error:
        work, warning = await ref.rewind(to, force=True, dry_run=True), str(error)
    journal = await read_journal(visit.client, ref.id)
    point = journal.between(to, to + 1)
    digest = sha256(repr((journal.incarnation, point[:1], work, warning)).encode()).hexdigest()
    page = Page(work, len(work)).within(visit.window("from", _ROWS))
    return _Rewind(to, dict(point).get(to + 1), len(journal) - to, page, warning, digest)


async def _in_bulk(visit: Visit, name: str, counted: int, *, dry_run: bool) -> Response:
    """Repair or count the actors that match, less any whose last turn is after `counted`."""
    if name not in _IN_BULK:
        raise perdure.UsageError(f"{name} needs an actor's id")
    refused: list[tuple[str, str]] = []

    def note(id: str, error: Exception | None) -> None:
        if error is not None:
            refused.append((id, str(error)))

    status: dict[str, Any] = {"status": _IN_BULK[name]}
    repair: Any = visit.client.retry if name == "retry" else visit.client.resume
    filters = await filters_of(visit) | status
    age = filters.get("older_than", 0) + max(now(visit.client) - counted, 0) / 1e6
    total = await repair(**filters | {"older_than": age}, dry_run=dry_run, progress=note)
    return await render(
        "bulk",
        visit,
        name=name,
        repair=REPAIRS[name],
        is_done=not dry_run,
        counted=counted,
        left=0 if dry_run else await visit.client.count(**filters),
        filters={key: visit.text(key) for key in FILTERS} | status,
        total=total,
        refused=Page(refused[:_ROWS], len(refused)),
    )
