"""Every public name. `import perdure` gives them all."""

from perdure.app import App
from perdure.blocking.client import SyncClient, connect_sync
from perdure.blocking.ref import SyncEntityRef, SyncRef
from perdure.definitions import Activity, Actor
from perdure.engine.context import Context
from perdure.engine.op import Op
from perdure.engine.reads import Request
from perdure.engine.task import Task
from perdure.entities.handle import EntityHandle
from perdure.entities.ref import EntityRef
from perdure.journal.errors import (
    ActivityFailed,
    ActorCancelled,
    ActorEnded,
    ActorExists,
    ActorFailed,
    ActorNotFound,
    ActorRunning,
    ActorStalled,
    AskFailed,
    Cancelled,
    CorruptJournal,
    Fail,
    JournalMismatch,
    LimitError,
    MailboxFull,
    NoReply,
    PayloadError,
    PerdureError,
    RetryAfter,
    RuntimeClosed,
    SendRefused,
    StoreError,
    UsageError,
)
from perdure.journal.events import Event
from perdure.journal.failures import ErrorInfo
from perdure.journal.limits import Limits
from perdure.journal.rows import Stats, Status
from perdure.plugins.hookspecs import hookimpl
from perdure.plugins.retry import Retry
from perdure.runtime.activities import current_activity
from perdure.runtime.client import Client, Runtime, connect
from perdure.runtime.ref import Ref
from perdure.runtime.views import Backlog, DeadLetter, Info, Message, PendingActivity, Wait
from perdure.schedules.manage import Schedule

__all__ = [
    "Activity",
    "ActivityFailed",
    "Actor",
    "ActorCancelled",
    "ActorEnded",
    "ActorExists",
    "ActorFailed",
    "ActorNotFound",
    "ActorRunning",
    "ActorStalled",
    "App",
    "AskFailed",
    "Backlog",
    "Cancelled",
    "Client",
    "Context",
    "CorruptJournal",
    "DeadLetter",
    "EntityHandle",
    "EntityRef",
    "ErrorInfo",
    "Event",
    "Fail",
    "Info",
    "JournalMismatch",
    "LimitError",
    "Limits",
    "MailboxFull",
    "Message",
    "NoReply",
    "Op",
    "PayloadError",
    "PendingActivity",
    "PerdureError",
    "Ref",
    "Request",
    "Retry",
    "RetryAfter",
    "Runtime",
    "RuntimeClosed",
    "Schedule",
    "SendRefused",
    "Stats",
    "Status",
    "StoreError",
    "SyncClient",
    "SyncEntityRef",
    "SyncRef",
    "Task",
    "UsageError",
    "Wait",
    "connect",
    "connect_sync",
    "current_activity",
    "hookimpl",
]
