"""Taking the large payloads out of a chunk, job or envelope, so that each can be kept once."""

from collections.abc import Iterable, Sequence
from typing import Final, TypeAlias

LARGE: Final = 16_384  # Bytes.
# Opens a rest and its values, each sealed by itself. No sealed bytes have 0 layers.
FRAMED: Final = b"\0\0framed "

Named: TypeAlias = tuple[str, bytes]  # A value, with a name that only equal values share.

_BOUNDARIES: Final = b"\n\x1f\t"  # Between lines, between a bundle's payloads, and before a tag.


def split(data: bytes, known: Sequence[bytes] = ()) -> tuple[bytes, list[bytes]]:
    """The rest of `data`, and its distinct large values. With none, the rest is `data` itself.

    A value that equals one of `known` is that object, and no copy.
    """
    values: list[bytes] = []
    places, kept, done, length = [], [], 0, 0
    start = data.find(b"\n") + 1 if data[8:11] == b'[["' else 0  # Past a chunk's headers.
    while start + LARGE <= len(data):
        if (cut := _some_boundary(data, start)) >= 0:
            start = cut + 1
            continue
        if (value := _value_at(data, start, (*values[-1:], *known))) not in values:
            values.append(value)
        kept.append(data[done:start])
        length += start - done
        places.append(b"%d %d" % (length, values.index(value)))
        start = done = start + len(value)
    if not values:
        return data, values
    return b"".join([b",".join(places), b"\n", *kept, data[done:]]), values


def _some_boundary(data: bytes, start: int) -> int:
    """The last of its kind in the next `LARGE` bytes, or -1 if they have none."""
    for mark in _BOUNDARIES:
        if (found := data.rfind(mark, start, start + LARGE)) >= 0:
            return found
    return -1


def _value_at(data: bytes, start: int, likely: Iterable[bytes]) -> bytes:
    for value in likely:
        end = start + len(value)
        if data[end : end + 1] in _BOUNDARIES and data.startswith(value, start):
            return value
    end = len(data)
    for mark in _BOUNDARIES:
        if (found := data.find(mark, start + LARGE, end)) >= 0:
            end = found
    return data[start:end]


def join(rest: bytes, values: Sequence[bytes]) -> bytes:
    """Undo `split`."""
    if not values:
        return rest
    places, _, kept = rest.partition(b"\n")
    parts: list[bytes] = []
    done = 0
    for place in places.split(b","):
        offset, index = map(int, place.split())
        parts += kept[done:offset], values[index]
        done = offset
    return b"".join([*parts, kept[done:]])


def listing(values: Sequence[Named]) -> bytes:
    """A line with the name and length of each value."""
    return ",".join(f"{name} {len(value)}" for name, value in values).encode() + b"\n"


def read_listing(data: bytes, start: int) -> tuple[list[tuple[str, int]], int]:
    """The names and lengths that are listed at `start`, and where the line after them begins."""
    end = data.index(b"\n", start)
    pairs = map(str.split, data[start:end].decode().split(","))
    return [(name, int(length)) for name, length in pairs], end + 1


def frame(rest: bytes, values: Sequence[Named]) -> bytes:
    return b"".join([FRAMED, listing(values), *(value for _, value in values), rest])


def unframe(data: bytes) -> tuple[bytes, list[Named]]:
    listed, start = read_listing(data, len(FRAMED))
    values = []
    for name, length in listed:
        values.append((name, data[start : start + length]))
        start += length
    return data[start:], values
