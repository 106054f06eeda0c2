"""Durable, event-sourced actors for asyncio and trio."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure import testing as testing
    from perdure.api import *  # noqa: F403
else:
    # Loaded at first use, so that `perdure --help` does not wait for the runtime.
    def __getattr__(name):
        if find_spec(f"perdure.{name}"):  # Such as `perdure.testing`.
            return import_module(f"perdure.{name}")
        api = vars(import_module("perdure.api"))
        public = sorted(each for each in api if not each.startswith("_"))
        globals().update({each: api[each] for each in public}, __all__=public)
        if name not in globals():
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), "testing"]
