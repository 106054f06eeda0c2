"""Why a part of a value is refused, and where in the value it is."""

import reprlib
from typing import Final

from perdure.journal.errors import PayloadError

_LONGEST_PATH: Final = 12

_brief: Final = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100
_brief.maxlevel = 2


def brief(value: object) -> str:
    """A short repr that is safe to store."""
    try:
        return _brief.repr(value).encode(errors="backslashreplace").decode()
    except ValueError:  # An int with more digits than Python prints.
        return f"<{type(value).__name__}>"


class Unfit(Exception):
    """Raised at the fault. Each container adds its step on the way out, so success pays nothing."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.steps: list[tuple[object, str]] = []  # Innermost first.

    def in_item(self, container: object, key: object) -> None:
        self.steps.append((container, f"[{brief(key)}]"))

    def in_field(self, record: object, name: str) -> None:
        self.steps.append((record, f".{name}"))

    def as_error(self) -> PayloadError:
        cause, path, seen = self.cause, [], set()
        for container, step in reversed(self.steps):
            if id(container) in seen:
                cause = "it contains itself"
                break
            seen.add(id(container))
            path.append(step)
        if len(path) > _LONGEST_PATH:
            path[_LONGEST_PATH:] = ["..."]
        return PayloadError(f"cannot store value{''.join(path)}: {cause}")
