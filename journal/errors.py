"""Every error that perdure raises."""


class PerdureError(Exception):
    """The base of perdure's errors."""


class PayloadError(PerdureError, ValueError):
    """A value cannot be stored, or would not come back as it is."""


class LimitError(PerdureError, ValueError):
    """A name, an actor's KV, or an activity's steps or items are outside their limits."""


class UsageError(PerdureError, TypeError):
    """The API was used in a way that cannot work. The message names the remedy."""


class RuntimeClosed(PerdureError):
    """The client or runtime has been closed, or has crashed."""


class CannotRetry(PerdureError):
    """A retry or rewind could not be right, so nothing was changed. `reason` says why.

    `rewind_to` is where a rewind could go instead, as an actor's id and a number. `needs_force`
    means that `force=True` would overrule this refusal.
    """

    def __init__(
        self,
        reason: str,
        rewind_to: tuple[str, int] | None = None,
        *,
        remedy: str = "",
        needs_force: bool = False,
    ) -> None:
        super().__init__(f"{reason}. {remedy}" if remedy else reason)
        self.reason, self.rewind_to, self.needs_force = reason, rewind_to, needs_force


class StreamPruned(PerdureError):
    """Some of what follows a reader's offset has been pruned."""


class StoreError(PerdureError):
    """The store could not be opened, read or written.

    `uncertain` is true when the write may have been stored all the same.
    """

    def __init__(self, message: str, *, uncertain: bool = False) -> None:
        super().__init__(message)
        self.uncertain = uncertain


class WriteRejected(StoreError):
    """Nothing was stored, because of what one of the commit's writes holds."""


class CorruptJournal(StoreError):
    """Stored bytes are not the ones that were written."""


class JournalMismatch(PerdureError):
    """An actor's code no longer does what its journal recorded."""


class Fail(Exception):
    """Raise this in an actor to end it as failed."""


class RetryAfter(Exception):
    """Raise this in an activity to set the delay before its next attempt."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self.seconds = seconds


class Cancelled(BaseException):
    """Raised once, at a blocked await, in an actor or task that was cancelled."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason


class WorkError(PerdureError):
    """An outcome of other work. Left uncaught in an actor, it fails the actor."""


class ActorExists(WorkError):
    """The id is taken, by a running actor or a finished one."""


class ActorNotFound(WorkError):
    """No actor has this id."""


class ActorEnded(WorkError):
    """The actor has ended, so it reads and answers nothing more."""


class ActorRunning(WorkError):
    """The actor has not ended, so it cannot be deleted."""


class ActorCancelled(WorkError):
    """The actor was cancelled or terminated."""


class SendRefused(WorkError):
    """An admission policy refused the message."""


class MailboxFull(SendRefused):
    """The actor has as many unread messages as it may."""


class NoReply(WorkError):
    """The request will never be answered. The message says why."""


class RemoteError(WorkError):
    """An exception raised elsewhere, known here by its `type` name, `message` and `traceback`."""

    def __init__(self, subject: str, type: str, message: str, traceback: str = "") -> None:
        super().__init__(subject, type, message, traceback)
        self.subject = subject
        self.type = type
        self.message = message
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.subject}: {self.type}: {self.message}"


class ActivityFailed(RemoteError):
    """The activity's last attempt raised, timed out, or kept killing its worker."""


class ActorFailed(RemoteError):
    """The actor ended as failed."""


class ActorStalled(RemoteError):
    """The actor hit a bug, and waits for new code or `resume()`."""


class AskFailed(RemoteError):
    """The actor answered the request with an error."""
