"""Durable, event-sourced actors for asyncio and trio."""

from perdure.app import App
from perdure.definitions import Activity, Actor
from perdure.engine.context import Context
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
from perdure.journal.limits import Limits
from perdure.plugins.hookspecs import hookimpl
from perdure.plugins.retry import Retry
from perdure.runtime.activities import current_activity
from perdure.runtime.client import Client, Runtime, connect
from perdure.runtime.ref import Ref
from perdure.runtime.views import DeadLetter, Info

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
    "Cancelled",
    "Client",
    "Context",
    "CorruptJournal",
    "DeadLetter",
    "Event",
    "Fail",
    "Info",
    "JournalMismatch",
    "LimitError",
    "Limits",
    "MailboxFull",
    "NoReply",
    "Op",
    "PayloadError",
    "PerdureError",
    "Ref",
    "Request",
    "Retry",
    "RetryAfter",
    "Runtime",
    "RuntimeClosed",
    "SendRefused",
    "StoreError",
    "Task",
    "UsageError",
    "connect",
    "current_activity",
    "hookimpl",
]
