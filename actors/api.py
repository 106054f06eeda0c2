"""Every public name. `import perdure` gives them all."""

from perdure.app import App, Runtime
from perdure.blocking.client import SyncClient, connect_sync
from perdure.blocking.ref import SyncEntityRef, SyncRef
from perdure.client.client import Client, connect
from perdure.client.entity import EntityRef
from perdure.client.ref import Ref
from perdure.client.schedules import Schedule
from perdure.client.views import Backlog, DeadLetter, Info, Message, PendingActivity, Wait
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.engine.context import Context
from perdure.engine.entity_handle import EntityHandle
from perdure.engine.op import Op
from perdure.engine.reads import Request
from perdure.engine.task import Task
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
