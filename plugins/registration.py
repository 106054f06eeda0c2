"""Find plugins, and refuse at once the mistakes that pluggy would let pass in silence."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cached_property, lru_cache
from importlib.metadata import EntryPoint, entry_points
from typing import Final

import pluggy

from perdure.journal.errors import UsageError
from perdure.plugins import hookspecs

_HOOKS: Final = [name for name in vars(hookspecs) if name.startswith("perdure_")]
# Their implementations are called one by one, so there is no single call to wrap.
_UNWRAPPABLE: Final = (
    "perdure_encode_payload",
    "perdure_decode_payload",
    "perdure_committed",
    "perdure_background",
)


def installed() -> Iterator[object]:
    """The plugins of the `perdure` entry-point group, in order of name."""
    for entry in _entry_points(tuple(sys.path)):
        try:
            yield entry.load()
        except Exception as error:
            raise UsageError(
                f"cannot load the installed plugin {entry.name} ({entry.value}): {error!r}; "
                "repair or uninstall it"
            ) from error


@lru_cache(1)
def _entry_points(path: tuple[str, ...]) -> list[EntryPoint]:
    """Reading every distribution takes milliseconds, so it is done once for a `sys.path`."""
    return sorted(entry_points(group="perdure"), key=lambda entry: entry.name)


def manager_of(plugins: Iterable[object]) -> pluggy.PluginManager:
    manager = pluggy.PluginManager("perdure")
    manager.add_hookspecs(hookspecs)
    for index, plugin in enumerate(plugins):
        if manager.is_registered(plugin):
            continue
        _check(manager, plugin)
        try:
            manager.register(plugin, f"{name_of(plugin)}#{index}")
        except pluggy.PluginValidationError as error:
            raise UsageError(str(error)) from None
    return manager


def name_of(plugin: object) -> str:
    return getattr(plugin, "__name__", type(plugin).__name__)


def _check(manager: pluggy.PluginManager, plugin: object) -> None:
    name = name_of(plugin)
    if isinstance(plugin, type):
        raise UsageError(f"the plugin {name} is a class; pass an instance, {name}()")
    found = False
    for attribute in dir(plugin):
        if attribute.startswith("__") or _is_property(plugin, attribute):
            continue
        function, where = getattr(plugin, attribute, None), f"{name}.{attribute}"
        options = manager.parse_hookimpl_opts(plugin, attribute)
        if options is not None:
            found = True
            _check_hook(where, options.get("specname") or attribute, function, options)
        elif attribute.startswith("perdure_") and inspect.isroutine(function):
            raise UsageError(f"{where} would never be called; mark it with @perdure.hookimpl")
    if not found:
        raise UsageError(
            f"{name} is not a plugin: it has no function marked with @perdure.hookimpl; "
            "pass a module or an instance that has"
        )


def _is_property(plugin: object, attribute: str) -> bool:
    """Looking one up would run it."""
    return isinstance(getattr(type(plugin), attribute, None), property | cached_property)


def _check_hook(where: str, hook: str, function: object, options: pluggy.HookimplOpts) -> None:
    if hook not in _HOOKS and not options.get("optionalhook"):
        nearest = get_close_matches(hook, _HOOKS, n=1, cutoff=0)[0]
        raise UsageError(f"{where} is not a hook; the nearest is {nearest}")
    assert callable(function)
    layers = function, inspect.unwrap(function)
    is_coroutine = any(map(inspect.iscoroutinefunction, layers))
    if hook == "perdure_background":
        if not is_coroutine:
            raise UsageError(f"{where} runs as a task, so make it an async def that does not yield")
    elif is_coroutine or any(map(inspect.isasyncgenfunction, layers)):
        raise UsageError(f"{where} is an async def, and this hook is never awaited; use a def")
    if options.get("wrapper") or options.get("hookwrapper"):
        if hook in _UNWRAPPABLE:
            raise UsageError(f"{where} cannot be a wrapper; make it a plain hook")
    elif inspect.isgeneratorfunction(function):
        raise UsageError(f"{where} is a generator, so it would never run; add @contextmanager")
