"""Finding an activity's function from another process."""

import inspect
from collections.abc import Callable
from typing import Any

from perdure.definitions.definition import label_of
from perdure.journal.errors import UsageError


def require_importable(function: Callable[..., Any]) -> None:
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"process=True needs a plain `def`, which {label_of(function)} is not")
