"""Where the user's code is running: at which line, and whether inside an actor."""

import linecache
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from traceback import walk_stack
from types import FrameType
from typing import Final

from perdure.journal.errors import UsageError

INSIDE_ACTOR: Final = ContextVar("perdure_inside_actor", default=False)
EVENT_LOOPS: Final = ("asyncio", "trio", "anyio", "sniffio")
_LIBRARIES: Final = (*EVENT_LOOPS, "perdure", "contextlib", "collections")


def refuse_client_in_actor() -> None:
    if INSIDE_ACTOR.get():
        raise UsageError(
            f"a client cannot be used in an actor{here()}, because replay would repeat the call. "
            "Use ctx.send, ctx.spawn, ctx.ask or ctx.call, or do it in an activity"
        )


def at(file: str, line: int) -> str:
    source = linecache.getline(file, line).strip()
    return f" at {file}:{line}" + (f" (`{source}`)" if source else "")


def where(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost of these frames that is the user's."""
    own = [(frame, line) for frame, line in frames if package_of(frame) not in _LIBRARIES]
    return at(own[-1][0].f_code.co_filename, own[-1][1]) if own else ""


def here() -> str:
    """The line of the user's that is running now."""
    return where(reversed(list(walk_stack(sys._getframe()))))


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
