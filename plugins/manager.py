"""One runtime's plugins, behind calls that say what happens when a plugin misbehaves."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, cast

import pluggy

from perdure.journal import codec, writes
from perdure.journal.errors import MailboxFull, PerdureError, SendRefused, StoreError, UsageError
from perdure.journal.failures import storable
from perdure.journal.rows import ActorRow
from perdure.journal.store import Store, StoreOptions
from perdure.journal.time import seconds
from perdure.mailbox.envelope import Envelope
from perdure.plugins import postgres, sqlite
from perdure.plugins.hookspecs import Attempt, CommittedTurn
from perdure.plugins.policies import Defaults
from perdure.plugins.registration import installed, manager_of, name_of
from perdure.plugins.sealing import SealedStore, Sealer

log = logging.getLogger("perdure")


class Plugins:
    """Where one answer is wanted, the last plugin in `extra` is asked first, as pluggy has it."""

    def __init__(self, extra: Iterable[object], defaults: Defaults) -> None:
        if not isinstance(extra, Iterable) or isinstance(extra, str):
            raise UsageError(f"plugins must be a list of plugin objects, not {extra!r}")
        listed = list(extra)
        chosen = [plugin for plugin in installed() if plugin not in listed] + listed
        # Of the hooks marked `trylast`, the last registered is the very last to be asked.
        self._hook = manager_of([*chosen, sqlite, postgres, defaults]).hook
        self._defaults = defaults
        self.sealer = self._make_sealer(chosen)
        self._observers = self._hook.perdure_committed.get_hookimpls()[::-1]
        self.admits = self._is_implemented(self._hook.perdure_admit)
        self._custom_continue = self._is_implemented(self._hook.perdure_should_continue)
        self.traces = self._is_implemented(self._hook.perdure_trace)
        self.observes = bool(self._observers)
        self.wraps_activities = self._is_implemented(self._hook.perdure_around_activity)
        self.retains = self._is_implemented(self._hook.perdure_retention)
        self.retains |= defaults.retention is not None

    def _is_implemented(self, hook: pluggy.HookCaller) -> bool:
        return any(each.plugin is not self._defaults for each in hook.get_hookimpls())

    def _make_sealer(self, chosen: list[object]) -> Sealer | None:
        """Plugins encode in the order listed, moved by `tryfirst` or `trylast`, and decode back."""
        encoders = self._hook.perdure_encode_payload.get_hookimpls()
        decoders = self._hook.perdure_decode_payload.get_hookimpls()
        if not encoders and not decoders:
            return None
        if encoders and not decoders:
            raise UsageError(
                f"{name_of(encoders[0].plugin)} encodes payloads, and nothing could read them "
                "back; implement perdure_decode_payload too"
            )
        shift = {id(each.plugin): each.trylast - each.tryfirst for each in decoders + encoders}

        def place(each: pluggy.HookImpl) -> tuple[int, int]:
            return shift[id(each.plugin)], chosen.index(each.plugin)

        return Sealer(
            [partial(_call, each) for each in sorted(encoders, key=place)],
            [partial(_call, each) for each in sorted(decoders, key=place, reverse=True)],
        )

    def open_store(self, url: str, **settings: Any) -> Store:
        """`settings` are fields of `StoreOptions`."""
        options = StoreOptions(admit=self._admit, **settings)
        if options.durability not in ("full", "process"):
            raise UsageError(f'durability must be "full" or "process", not {options.durability!r}')
        # The rest of a URL may hold a password.
        kind = f"{url.partition(':')[0]}:// URLs" if "://" in url else "this store"
        try:
            store: Store | None = self._hook.perdure_open_store(url=url, options=options)
        except PerdureError:
            raise
        except Exception as error:
            raise StoreError(f"the plugin for {kind} raised {type(error).__name__}") from error
        if store is None:
            raise StoreError(
                f'no plugin opens {kind}; use a path, ":memory:" or postgresql://..., or add a '
                "plugin that implements perdure_open_store"
            )
        return cast(Store, SealedStore(store, self.sealer)) if self.sealer else store

    def _admit(self, actor: ActorRow, envelope: Envelope) -> writes.Answer | None:
        try:
            if not self.admits:
                self._defaults.perdure_admit(actor, envelope)
                return None
            if self.sealer:
                actor, envelope = self.sealer.unseal((actor, envelope))
            if False in self._hook.perdure_admit(actor=actor, envelope=envelope):
                raise SendRefused("perdure_admit returned False")
        except MailboxFull:
            return writes.FULL
        except SendRefused as refusal:
            reason = str(refusal)
        except Exception as error:
            log.exception("perdure_admit failed, so a send to %r is refused", actor.id)
            reason = f"perdure_admit raised {error!r}"
        else:
            return None
        refused = writes.Refusal(codec.encode(storable(reason)))
        return self.sealer.seal(refused) if self.sealer else refused

    def retry_delay(self, attempt: Attempt, error: Exception) -> float | None:
        """Seconds until the next attempt, or None to give up."""
        for ask in (self._hook.perdure_retry_delay, self._defaults.perdure_retry_delay):
            try:
                delay = ask(activity=attempt, attempt=attempt.attempt, error=error)
                return None if delay is False or delay == math.inf else _seconds(delay)
            except Exception:
                log.exception("perdure_retry_delay failed for %s", attempt.name)
        return None

    def should_continue(self, name: str, events: int, size: int) -> bool:
        if self._custom_continue:
            try:
                answer = self._hook.perdure_should_continue(actor=name, events=events, size=size)
                if not isinstance(answer, bool):
                    raise TypeError(f"expected a bool or None, not {answer!r}")
                return answer
            except Exception:
                log.exception("perdure_should_continue failed, so the default decides")
        return self._defaults.perdure_should_continue(events, size)

    def retention(self, row: ActorRow) -> float | None:
        """Seconds to keep the actor's finished history, or None for ever."""
        try:
            keep = self._hook.perdure_retention(actor=row)
            return None if keep is None or keep == math.inf else _seconds(keep)
        except Exception:
            log.exception("perdure_retention failed, so the history of %r is kept", row.id)
            return None

    @contextmanager
    def around_activity(self, attempt: Attempt) -> Iterator[None]:
        """Asks the plugins on entry, so that they run in the attempt's own task or thread."""
        with ExitStack() as entered:
            for manager in self._hook.perdure_around_activity(activity=attempt):
                entered.push(_unsuppressing(manager))
            yield

    def trace(self, action: str, actor_id: str) -> str:
        try:
            trace = self._hook.perdure_trace(action=action, actor_id=actor_id) or ""
            if not (isinstance(trace, str) and trace.isascii() and trace.isprintable()):
                raise TypeError(f"expected printable ASCII or None, not {trace!r}")
        except Exception:
            log.exception("perdure_trace failed, so the %s goes untraced", action)
            return ""
        return trace

    def committed(self, turns: Sequence[CommittedTurn]) -> None:
        for observer in self._observers:
            try:
                _call(observer, turns)
            except Exception:
                log.exception("perdure_committed failed in %s", name_of(observer.plugin))

    def background_tasks(self, client: object) -> list[tuple[str, Callable[[], Awaitable[object]]]]:
        """Each with the name of its plugin."""
        found = self._hook.perdure_background.get_hookimpls()
        return [(name_of(each.plugin), partial(_call, each, client)) for each in found]


def _call(implementation: pluggy.HookImpl, argument: object) -> Any:
    """Call one implementation of a hook that has one parameter, which it may leave out."""
    function = implementation.function
    return function(argument) if implementation.argnames else function()


def _seconds(answer: float | timedelta) -> float:
    duration = seconds(answer)
    if duration < 0:
        raise ValueError(f"a duration cannot be negative, as {answer!r} is")
    return duration


def _unsuppressing(manager: AbstractContextManager[Any]) -> Callable[..., None]:
    """Enter it, and return its exit. An attempt that raised has no result, so it must raise."""
    manager.__enter__()

    def exit(*exception: Any) -> None:
        manager.__exit__(*exception)

    return exit
