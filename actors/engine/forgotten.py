"""Whether an operation that was dropped unstarted lacks its `await`, or was cut off by an error.

Python does not say why an object was dropped, so the answer comes from the source of the code that
made the operation, which reads the same on every version of Python.
"""

import ast
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

# The calls that led to an operation, innermost first, each as its code and its offset there.
Origin: TypeAlias = Sequence[tuple[CodeType, int]]

_LIBRARY = os.path.join(sys.modules["perdure"].__path__[0], "")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CATCHERS = (ast.Try, ast.TryStar, ast.With, ast.AsyncWith)
_HOLDERS = (
    *(ast.List, ast.Tuple, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp),
    *(ast.IfExp, ast.BoolOp),
)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")  # Calls of their own before 3.12.


class Verdict(Enum):
    FORGOTTEN = auto()  # The code does nothing with the operation.
    SUSPECT = auto()  # Forgotten, unless an error passes through the engine meanwhile.
    EXCUSED = auto()  # The code awaits the operation on another path, or may have caught an error.


class Unawaited:
    """The operation that one run of an actor has dropped for lack of an `await`, if any."""

    __slots__ = ("origin", "latest", "errors", "_certain")

    def __init__(self) -> None:
        self.origin: Origin = ()
        self.latest: Origin = ()  # Of the operation made last, for the next to share.
        self.errors = 0  # How many errors have passed between the engine and user code.
        self._certain = False

    def note_drop(self, origin: Origin, errors_before: int, dropper: FrameType | None) -> None:
        verdict = judge(origin, dropper)
        if verdict is Verdict.FORGOTTEN:
            self.origin, self._certain = origin, True
        elif verdict is Verdict.SUSPECT and errors_before == self.errors and not self._certain:
            self.origin = origin

    def note_error(self) -> None:
        """An error may be why the operations made so far are never started."""
        self.errors += 1
        if not self._certain:
            self.origin = ()


class _Site(NamedTuple):
    """A place in the code, with the nodes around it, innermost first. Without source, none."""

    name: str
    call: list[ast.AST]
    function: ast.AST | None


def place(origin: Origin) -> tuple[str, int]:
    code, offset = (_users(origin) or origin)[0]
    return code.co_filename, _position(code, offset)[0] or 0


def judge(origin: Origin, dropper: FrameType | None) -> Verdict:
    """`dropper` is the frame that was running when the operation was dropped."""
    if verdict := _judge_source(tuple(origin)):
        return verdict
    discarded = dropper is not None and _is_just_after(dropper, *origin[0])
    return Verdict.FORGOTTEN if discarded else Verdict.EXCUSED


def is_statement(frame: FrameType, method: str) -> bool:
    """Whether the frame is at a statement that is no more than a call of this method."""
    call = _site(frame.f_code, frame.f_lasti).call
    return bool(call) and _callee(call[0]) == method and isinstance(call[1], ast.Expr)


def _is_just_after(frame: FrameType, code: CodeType, offset: int) -> bool:
    """Whether a call has returned and no other expression has begun. This needs no source."""
    if frame.f_code is not code or frame.f_lasti <= offset or code.co_name == "<genexpr>":
        return False
    spans = set(islice(code.co_positions(), offset // 2, frame.f_lasti // 2 + 1))
    return len(spans) == 1 and None not in spans.pop()


@lru_cache(256)
def _judge_source(origin: Origin) -> Verdict | None:
    sites = [_site(code, offset) for code, offset in _users(origin)]
    if not sites or not sites[0].call:
        return None
    site = _receiver(sites)
    if _goes_nowhere(site):
        return Verdict.FORGOTTEN
    if _is_used_later(site) or any(map(_may_catch, sites)):
        return Verdict.EXCUSED
    return Verdict.SUSPECT


def _receiver(sites: Sequence[_Site]) -> _Site:
    """The call that gives the operation to its user, past the functions that only return it."""
    site = sites[0]
    for caller in sites[1:]:
        if not isinstance(_consumer(site), ast.Return) or not caller.call:
            break
        unwrap = isinstance(site.function, ast.AsyncFunctionDef)
        if _callee(caller.call[0]) != site.name or (
            unwrap and not isinstance(caller.call[1], ast.Await)
        ):
            break
        site = caller._replace(call=caller.call[unwrap:])
    return site


def _consumer(site: _Site) -> ast.AST:
    return next(node for node in site.call[1:] if not isinstance(node, _HOLDERS))


def _goes_nowhere(site: _Site) -> bool:
    """Whether the value is discarded, or is assigned to names that nothing reads."""
    consumer = _consumer(site)
    if not isinstance(consumer, ast.Assign | ast.AnnAssign) or site.function is None:
        return isinstance(consumer, ast.Expr)
    targets = consumer.targets if isinstance(consumer, ast.Assign) else [consumer.target]
    read: set[str] = set()
    for node in ast.walk(site.function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            read.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            read.update(node.names)
    return all(isinstance(target, ast.Name) and target.id not in read for target in targets)


def _is_used_later(site: _Site) -> bool:
    """Whether an `await` has the call in it, or a name that the call's statement may put it in.

    Such a name inside a `try` or `with` counts too, as an error there may skip what starts it.
    """
    statement = next(node for node in site.call if isinstance(node, ast.stmt))
    holders = set(_names(statement)) - set(_names(site.call[0]))
    return any(isinstance(node, ast.Await) for node in site.call[1:]) or any(
        isinstance(node, (ast.Await, *_CATCHERS)) and not holders.isdisjoint(_names(node))
        for node in ast.walk(site.function or statement)
    )


def _may_catch(site: _Site) -> bool:
    """Whether the call is inside a `try` or `with`, or cannot be found."""
    if not site.call:
        return site.name != "<lambda>"
    return any(isinstance(node, _CATCHERS) for node in site.call)


def _names(tree: ast.AST) -> Iterator[str]:
    """The names in the tree, but for those that are only measured."""
    if isinstance(tree, ast.Name):
        yield tree.id
    elif _callee(tree) != "len":
        for child in ast.iter_child_nodes(tree):
            yield from _names(child)


def _callee(call: ast.AST) -> str | None:
    function = getattr(call, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", None)


def _users(origin: Origin) -> Origin:
    """The user's part of an origin, with one entry for a comprehension and the code around it."""
    return tuple(
        entry
        for index, entry in enumerate(origin)
        if not entry[0].co_filename.startswith(_LIBRARY)
        and not (index and origin[index - 1][0].co_name in _COMPREHENSIONS)
    )


def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(islice(code.co_positions(), offset // 2, None))


def _site(code: CodeType, offset: int) -> _Site:
    line, end_line, _, end_column = _position(code, offset)
    node: ast.AST | None = _parse("".join(linecache.getlines(code.co_filename)))
    path: list[ast.AST] = []
    call: list[ast.AST] = []
    end = (end_line or line or 0, end_column or 0)
    while node is not None:
        path.insert(0, node)
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end:
            call = path.copy()
            break
        node = next((child for child in ast.iter_child_nodes(node) if _spans(child, end)), None)
    function = next((node for node in path if isinstance(node, _FUNCTIONS)), None)
    name = function.name if function and code.co_name in _COMPREHENSIONS else code.co_name
    return _Site(name, call, function)


def _spans(node: ast.AST, end: tuple[int, int]) -> bool:
    if isinstance(node, ast.expr | ast.stmt):
        last = (node.end_lineno or 0, node.end_col_offset or 0)
        if (node.lineno, node.col_offset) < end <= last:
            return True
        return any(_spans(child, end) for child in getattr(node, "decorator_list", ()))
    return any(_spans(child, end) for child in ast.iter_child_nodes(node))


@lru_cache(8)
def _parse(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None
