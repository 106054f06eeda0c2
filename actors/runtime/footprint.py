"""Estimating the memory that objects take, with all that they refer to, from a small sample."""

import gc
import sys
from collections.abc import Iterable
from itertools import repeat
from logging import Logger
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Final

_COMMON: Final = (type, ModuleType, FunctionType, CodeType, Logger)  # They belong to the program.
# By identity, as a class need not be hashable.
_SCALARS: Final = frozenset(map(id, (int, float, bool, str, bytes, NoneType)))
_MOST_SAMPLED: Final = 2000
_WIDEST: Final = 32  # Parts sampled of one object. It falls to 1 as the sample grows.


def footprint(roots: Iterable[object], excluded: tuple[type, ...]) -> int:
    """Bytes, leaving out the instances of `excluded` and whatever only they lead to."""
    total, seen, skipped = 0.0, set(), _COMMON + excluded
    sample: list[tuple[object, float]] = [([*roots], 1)]  # With how many objects each stands for.
    for each, stands_for in sample:  # The loop appends to the list.
        is_scalar = id(type(each)) in _SCALARS
        if (identity := id(each)) in seen or (not is_scalar and issubclass(type(each), skipped)):
            continue
        seen.add(identity)
        total += (each.__sizeof__() if is_scalar else _size(each)) * stands_for
        if not is_scalar and len(sample) < _MOST_SAMPLED and (parts := gc.get_referents(each)):
            if type(each) is dict and len(parts) == len(each):
                parts += each  # A dict does not report its keys if they are all strings.
            width = _WIDEST - 2 * _WIDEST * len(sample) // _MOST_SAMPLED
            if (count := len(parts)) > width:
                stride = -(-count // max(1, width)) | 1  # Odd, to reach both keys and values.
                parts = parts[len(seen) % min(stride, count) :: stride]
            sample += zip(parts, repeat(stands_for * count / len(parts)))
    return int(total)


def _size(each: object) -> int:
    try:
        return sys.getsizeof(each)
    except Exception:  # A class's own `__sizeof__` failed.
        return 0
