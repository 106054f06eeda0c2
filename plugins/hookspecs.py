"""The hooks that a plugin can implement. All are plain functions, and may run in any thread."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pluggy

from perdure.journal.events import Event
from perdure.journal.rows import ActorRow
from perdure.journal.store import Store, StoreOptions
from perdure.mailbox.envelope import Envelope

hookspec = pluggy.HookspecMarker("perdure")
hookimpl = pluggy.HookimplMarker("perdure")
