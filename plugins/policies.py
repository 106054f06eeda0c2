"""The default policies. They are asked last, so any plugin can overrule them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Literal

from perdure.journal.errors import MailboxFull, RetryAfter, UsageError
from perdure.journal.limits import MIB, Limits
from perdure.journal.rows import ActorRow
from perdure.journal.time import seconds
from perdure.mailbox.envelope import Envelope
from perdure.plugins.hookspecs import Attempt, hookimpl

CONTINUE_AT_EVENTS: Final = 10_000
CONTINUE_AT_BYTES: Final = 16 * MIB

log = logging.getLogger("perdure")


@dataclass(eq=False)
class Defaults:
    limits: Limits
    retention: float | None
    _random: Callable[[], float]

    @hookimpl(trylast=True)
    def perdure_admit(self, actor: ActorRow, envelope: Envelope) -> None:
        if actor.unread + envelope.count > self.limits.unread:
            raise MailboxFull(f"{actor.id!r} may have at most {self.limits.unread:,} unread")

    @hookimpl(trylast=True)
    def perdure_retry_delay(
        self, activity: Attempt, attempt: int, error: Exception
    ) -> float | Literal[False]:
        retry = activity.retry
        if retry is not None and retry.attempts is not None and attempt >= retry.attempts:
            return False
        if isinstance(error, RetryAfter):
            try:
                return max(0.0, seconds(error.seconds))
            except UsageError as mistake:
                log.error("%s raised a RetryAfter that is ignored: %s", activity.name, mistake)
        if retry is None:
            return False
        return retry.longest_wait(attempt) * (1 + self._random()) / 2

    @hookimpl(trylast=True)
    def perdure_should_continue(self, events: int, size: int) -> bool:
        return events >= CONTINUE_AT_EVENTS or size >= CONTINUE_AT_BYTES

    @hookimpl(trylast=True)
    def perdure_retention(self) -> float | None:
        return self.retention
