"""Finding an activity's function from another process."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, Final, NamedTuple

from perdure.definitions.definition import Definition, label_of
from perdure.journal.errors import UsageError
from perdure.journal.signature import source_of

_SCRIPT: Final = "__mp_main__"  # The name under which `multiprocessing` imports the script too.
_loading_script = ""  # Its path, while this process imports the worker's script.


class Source(NamedTuple):
    """Where a function is."""

    module: str
    name: str
    file: str | None
    package: str | None


def require_importable(function: Callable[..., Any]) -> None:
    if reason := _obstacle(function):
        raise UsageError(
            f"process=True needs a plain `def` at the top level of a file, which another process "
            f"can import, but {label_of(function)} {reason}"
        )


def _obstacle(function: Any) -> str | None:
    name = getattr(function, "__qualname__", None)
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(source_of(function)):
        return "is an `async def`"
    if name is None or inspect.ismethod(function):
        return "is bound to an object or to arguments"
    if "<lambda>" in name:
        return "is a lambda"
    if "<locals>" in name:
        return "is defined inside another function"
    module = sys.modules.get(function.__module__)
    file = getattr(module, "__file__", None) or ""
    if module is None or (module.__name__ == "__main__" and not Path(file).is_file()):
        return "is not defined in a file"
    named = vars(module).get(name)
    if named is not function and inspect.unwrap(function, stop=lambda f: f is named) is named:
        return "was wrapped after its definition. Apply the decorator with @"
    return None


def source_for(function: Callable[..., Any]) -> Source:
    module = sys.modules[function.__module__]
    file = getattr(module, "__file__", None)
    source = Source(function.__module__, function.__qualname__, file, module.__package__)
    if _named(module, source.name) is not function:
        raise UsageError(
            f"process=True finds a function by its name, but {source.module}.{source.name} is "
            "now something else. Give the function a name of its own"
        )
    return source


def load(source: Source) -> Callable[..., Any]:
    """In the other process: import the function."""
    module = _script(source) if source.module == "__main__" else _module(source)
    function: Callable[..., Any] | None = _named(module, source.name)
    if function is None:
        raise UsageError(
            f"process=True imports {source.file} in another process, and that does not define "
            f'{source.name}. Define it outside `if __name__ == "__main__":`'
        )
    return function


def refuse_opening_on_import() -> None:
    if _loading_script:
        raise _unguarded(_loading_script)


def _unguarded(file: str) -> UsageError:
    return UsageError(
        f"process=True imports {file} in another process, which would run the whole script "
        'again. Put the code that starts it under `if __name__ == "__main__":`'
    )


def _named(module: ModuleType, name: str) -> Any:
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        return None
    return found.origin if isinstance(found, Definition) else found


def _module(source: Source) -> ModuleType:
    try:
        return import_module(source.module)
    except ModuleNotFoundError as error:
        if source.file is None or not f"{source.module}.".startswith(f"{error.name}."):
            raise
    return _from_file(source.module, source)  # The worker loaded it by its path, as pytest may.


def _script(source: Source) -> ModuleType:
    global _loading_script
    if sys.modules["__main__"].__name__ == _SCRIPT:
        return sys.modules["__main__"]
    file = str(source.file)
    if b"__main__" not in Path(file).read_bytes():
        raise _unguarded(file)
    _loading_script = file
    try:
        module = sys.modules["__main__"] = _from_file(_SCRIPT, source)
    finally:
        _loading_script = ""
    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, Exception) and value.__module__ == _SCRIPT:
            value.__module__ = "__main__"  # An error is stored under the worker's name for it.
    return module


def _from_file(name: str, source: Source) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = source.file, source.package
    code = compile(Path(str(source.file)).read_bytes(), str(source.file), "exec")
    exec(code, vars(module))
    return module
