"""Turning the words of a command line into values."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from datetime import datetime
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any, Final, TypeVar
from urllib.parse import unquote

import click

import perdure

F = TypeVar("F", bound=Callable[..., Any])

STATUSES: Final = ("running", "stalled", "completed", "failed", "cancelled")
_UNITS: Final = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A parameter read by a function that raises `ValueError` with the reason."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _location(word: str) -> str:
    if re.fullmatch(r"""[\s'"]*((sqlite[\w+]*|file):/*)?:memory:[\s'"]*""", unquote(word), re.I):
        raise ValueError("a store in memory would be lost with this command; name a file or a URL")
    return word


def _json(word: str) -> Any:
    """Parse with `json`: orjson reads only UTF-8, and makes floats of integers past 64 bits."""
    source, hint = "it", """; text needs double quotes inside the shell's, as in '"hello"'"""
    try:
        if word == "-":
            source, hint = "standard input", ""
            data = sys.stdin.buffer.read()
        elif word.startswith("@"):
            source, hint = word[1:], ""
            data = Path(os.path.expanduser(source)).read_bytes()
        else:
            data = os.fsencode(word)
        return json.loads(
            data, object_pairs_hook=_object, parse_float=_float, parse_constant=_float
        )
    except OSError as error:
        raise ValueError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{source} is not UTF-8, UTF-16 or UTF-32; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{source} is not one JSON value: {error}{hint}") from None
    except RecursionError:
        raise ValueError(f"{source} is nested too deep") from None


def _float(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"JSON has no {number}; write it as text")
    whole = re.fullmatch(r"(-?\d+)\.0+", literal)
    if whole and int(whole[1]) != number:
        raise ValueError(f"{literal} would lose digits as a float; write it as {whole[1]}")
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} more than once; keep one")
    return found


def _duration(word: str) -> float:
    match = re.fullmatch(rf"(\d+\.?\d*|\.\d+) ?({'|'.join(_UNITS)})?", word)
    if match is None:
        raise ValueError(f"{word!r} is not a duration such as 500ms, 30s, 15m, 12h, 7d or 2w")
    return float(match[1]) * _UNITS[match[2] or "s"]


def _age(word: str) -> float:
    """An age decides what is removed, so 30 must not be taken for seconds when it means days."""
    if (seconds := _duration(word)) and not word[-1].isalpha():
        raise ValueError(f"{word} needs a unit, such as {word}s, {word}h or {word}d")
    return seconds


def _part(word: str) -> str:
    if not word:
        raise ValueError("empty text would match every actor; leave the option out for that")
    return word


def _label(word: str) -> tuple[str, str]:
    key, _, value = word.partition("=")
    if not (key and value):
        raise ValueError(f"{word!r} is not KEY=VALUE, such as customer=42")
    return key, value


def _labels(
    ctx: click.Context, param: click.Parameter, pairs: Sequence[tuple[str, str]]
) -> dict[str, str] | None:
    labels = dict(pairs)
    for key, value in pairs:
        if labels[key] != value:
            raise click.BadParameter(f"an actor has one value for {key!r}, so give only one")
    return labels or None


def _moment(word: str) -> datetime:
    moment = datetime.fromisoformat(word)
    if moment.tzinfo is None:
        raise ValueError(f"{word!r} needs its offset from UTC, as in 2027-01-31T02:00Z")
    return moment


def _limit(word: str) -> tuple[str, int]:
    names = [field.name for field in dataclasses.fields(perdure.Limits)]
    name, _, number = word.partition("=")
    if name not in names or not number.isdecimal():
        raise ValueError(f"{word!r} is not NAME=NUMBER with one of the names {', '.join(names)}")
    return name, int(number)


def _imported(word: str) -> object:
    """`package.module:name` from the current directory, or `path/to/file.py:name`."""
    module, _, name = word.rpartition(":")
    directory = Path.cwd()
    if module.endswith(".py"):
        if not (file := Path(module).resolve()).is_file():
            raise ValueError(f"there is no file {module}")
        directory, module = file.parent, file.stem
    if not re.fullmatch(r"\w[^/:]*:\w[\w.]*", f"{module}:{name}"):
        raise ValueError(f"{word!r} is not of the form package.module:name or file.py:name")
    sys.path.insert(0, str(directory))
    try:
        with redirect_stdout(sys.stderr):  # What the module prints is not this command's output.
            return attrgetter(name)(import_module(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at {f.filename}:{f.lineno}" for f in frames if f.name == "<module>"]
        raise ValueError(
            f"importing {word} from {directory} raised {type(error).__name__}: {error}"
            + "".join(lines[-1:])
        ) from None


def _app(word: str) -> perdure.App:
    if not isinstance(app := _imported(word), perdure.App):
        raise ValueError(f"{word} is of type {type(app).__name__}, not a perdure.App")
    return app


LOCATION: Final = Parsed("store", _location)
JSON: Final = Parsed("json", _json)
DURATION: Final = Parsed("duration", _duration)
AGE: Final = Parsed("age", _age)
PART: Final = Parsed("text", _part)
MOMENT: Final = Parsed("time", _moment)
LIMIT: Final = Parsed("name=number", _limit)
IMPORTED: Final = Parsed("module:name", _imported)
APP: Final = Parsed("module:app", _app)


def label_option(help: str) -> Callable[[F], F]:
    kind, help = Parsed("key=value", _label), f"{help} May be repeated."
    return click.option("--label", "labels", type=kind, multiple=True, callback=_labels, help=help)


def require_id_or_filters(id: str | None, filters: dict[str, Any], example: str) -> None:
    if (id is None) == all(value is None for value in filters.values()):
        raise click.UsageError(f"give either an ID, or filters such as {example}")


def filter_options(*statuses: str) -> Callable[[F], F]:
    """The options that select actors. They are named as the parameters of `Client.list`."""
    options = (
        click.option("--name", help="Only actors with this name."),
        click.option("--version", type=click.IntRange(1, 2**31 - 1), help="Only this version."),
        click.option(
            "--status",
            type=click.Choice(statuses),
            multiple=True,
            callback=lambda ctx, param, chosen: chosen or None,
            help="Only this status. May be repeated.",
        ),
        click.option("--prefix", type=PART, help="Only ids that start with this."),
        click.option("--contains", type=PART, help="Only ids that hold this, in any case."),
        label_option("Only actors with this label."),
        click.option("--parent", metavar="ID", help="Only the children that this actor called."),
    )

    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate
