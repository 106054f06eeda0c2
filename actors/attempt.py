"""The types of `current_activity()`, in an `async def` and in a plain `def`."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from perdure.blocking.client import SyncClient
from perdure.client.client import Client
from perdure.journal.generics import P, T
from perdure.plugins.retry import Retry
from perdure.runtime import current

D_co = TypeVar("D_co", covariant=True)


class _Attempt(Protocol[D_co]):
    name: str
    actor_id: str
    attempt: int  # From 1. A crash repeats the number.
    retry: Retry | None
    trace: str
    cancelled: bool  # A thread cannot be stopped, so a long one should poll this.

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt. Inside a step it is the step's own."""

    @property
    def deps(self) -> D_co: ...

    # For plugins, and not with `process=True`

    function: Callable[..., Any] | None  # The activity's.

    @property
    def claim(self) -> int:
        """Higher each time that a worker takes the activity."""

    @property
    def may_have_succeeded(self) -> bool:
        """Whether the activity may have run before, with an outcome that was never stored."""

    def shield(self) -> bool:
        """Hold back a timeout or a cancel until `unshield`. False if one has come already."""

    def unshield(self) -> None: ...


class ActivityContext(_Attempt[D_co], Protocol[D_co]):
    """An attempt at an `async def` activity."""

    @property
    def client(self) -> Client: ...

    def emit(self, stream: str, value: Any) -> Awaitable[None]:
        """Append to a stream of the actor. It waits only while too much is still to be stored."""

    @overload
    async def step(
        self, key: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def step(
        self, key: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def step(self, key: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function and store its result, unless an earlier attempt has done so."""


class SyncActivityContext(_Attempt[D_co], Protocol[D_co]):
    """An attempt at a plain `def` activity."""

    @property
    def client(self) -> SyncClient: ...

    def emit(self, stream: str, value: Any) -> None:
        """Append to a stream of the actor. It waits only while too much is still to be stored."""

    def step(self, key: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function and store its result, unless an earlier attempt has done so."""


@overload
def current_activity(*, sync: Literal[False] = False) -> ActivityContext[Any]: ...
@overload
def current_activity(*, sync: Literal[True]) -> SyncActivityContext[Any]: ...
@overload
def current_activity(deps: type[T], *, sync: Literal[False] = False) -> ActivityContext[T]: ...
@overload
def current_activity(deps: type[T], *, sync: Literal[True]) -> SyncActivityContext[T]: ...
def current_activity(deps: object = None, *, sync: bool = False) -> Any:
    """In an activity, its attempt. The arguments only tell a type checker what that is.

    `deps` is the class of `app.open(deps=...)`, and `sync` says that the caller is a plain `def`.
    """
    return current.current_activity()
