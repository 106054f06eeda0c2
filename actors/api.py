"""Every public name. `import perdure` gives them all."""

from perdure.app import App as App
from perdure.app import Runtime as Runtime
from perdure.blocking.client import SyncClient as SyncClient
from perdure.blocking.client import SyncEntityRef as SyncEntityRef
from perdure.blocking.client import SyncRef as SyncRef
from perdure.blocking.client import connect_sync as connect_sync
from perdure.client.client import Client as Client
from perdure.client.client import connect as connect
from perdure.client.entity import EntityRef as EntityRef
from perdure.client.ref import Ref as Ref
from perdure.client.schedules import Schedule as Schedule
from perdure.client.views import Backlog as Backlog
from perdure.client.views import DeadLetter as DeadLetter
from perdure.client.views import Info as Info
from perdure.client.views import Message as Message
from perdure.client.views import PendingActivity as PendingActivity
from perdure.client.views import Wait as Wait
from perdure.definitions.activity import Activity as Activity
from perdure.definitions.actor import Actor as Actor
from perdure.engine.context import Context as Context
from perdure.engine.entity_handle import EntityHandle as EntityHandle
from perdure.engine.op import Op as Op
from perdure.engine.reads import Request as Request
from perdure.engine.task import Task as Task
from perdure.journal.errors import *  # noqa: F403
from perdure.journal.events import Event as Event
from perdure.journal.failures import ErrorInfo as ErrorInfo
from perdure.journal.limits import Limits as Limits
from perdure.journal.rows import Stats as Stats
from perdure.journal.rows import Status as Status
from perdure.plugins.hookspecs import hookimpl as hookimpl
from perdure.plugins.retry import Retry as Retry
from perdure.runtime.activities import current_activity as current_activity
