"""A call's positional arguments as one value, to travel inside a message or another argument."""

from typing import Any

from perdure.journal import codec
from perdure.journal.errors import PayloadError
from perdure.journal.signature import encode_arguments

_NO_KEYWORDS = encode_arguments(())


def to_plain(arguments: bytes) -> dict[str, Any]:
    """`args` holds the values, and `types` their classes' names, which tell a union apart."""
    parts = [*map(codec.embed, arguments.split(codec.SEPARATOR)[1:])]
    plain: dict[str, Any] = {"args": [value for value, _ in parts]}
    if any(name for _, name in parts):
        plain["types"] = [name for _, name in parts]
    return plain


def from_plain(plain: dict[str, Any]) -> bytes:
    args, types = plain.get("args", []), plain.get("types")
    if type(args) is not list:
        raise PayloadError(f'"args" must be a list, not {type(args).__name__}')
    if types is None:
        types = [""] * len(args)
    elif type(types) is not list or [*map(type, types)] != [str] * len(args):
        raise PayloadError('"types" must be a list with a str for each of "args"')
    return codec.SEPARATOR.join([_NO_KEYWORDS, *map(codec.extract, args, types)])
