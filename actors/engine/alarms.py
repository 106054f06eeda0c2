"""An entity's alarms, which are journaled beside its state."""

from collections.abc import Callable
from typing import Any

from perdure.definitions.entity import Interface


class Alarms:
    __slots__ = ("_interface", "_set", "_failed")

    def __init__(self, interface: Interface, stored: dict[str, Any] | None) -> None:
        self._interface = interface
        self._set: dict[str, list[Any]] = stored["set"] if stored else {}  # Time and message.
        # Why each alarm that is on its way to the dead letters failed, by its message's token.
        self._failed: dict[str, str] = stored["failed"] if stored else {}

    def stored(self) -> dict[str, Any] | None:
        return {"set": self._set, "failed": self._failed} if self._set or self._failed else None

    def set(
        self, name: str, due: int, method: Callable[..., Any] | str, args: tuple[Any, ...]
    ) -> None:
        self.put(name, due, self._interface.message(method, args)[0])

    def put(self, name: str, due: int, message: dict[str, Any]) -> None:
        self._set[name] = [due, message]

    def clear(self, name: str) -> bool:
        return self._set.pop(name, None) is not None

    def earliest(self) -> tuple[str, int] | None:
        if not self._set:
            return None
        due, name = min((due, name) for name, (due, _) in self._set.items())
        return name, due

    def take(self, name: str) -> dict[str, Any]:
        """Clear the alarm, and give the message that calls its method."""
        message: dict[str, Any] = self._set.pop(name)[1]
        return message

    def fail(self, message: dict[str, Any], token: str, reason: str) -> dict[str, Any]:
        """The message of an alarm that failed, marked so that `claim_failure` will know it."""
        self._failed[token] = reason
        return message | {"alarm": token}

    def has_failed(self, message: dict[str, Any]) -> bool:
        return message.get("alarm") in self._failed

    def claim_failure(self, message: Any) -> str | None:
        """Why the alarm in this message failed. Given only once, so that a redriven alarm runs."""
        if not self._failed or type(message) is not dict:
            return None
        return self._failed.pop(str(message.get("alarm")), None)
