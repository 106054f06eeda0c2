"""A call's positional arguments as plain JSON, to travel inside a message or another argument."""

from typing import Any

from perdure.journal import codec
from perdure.journal.errors import PayloadError
from perdure.journal.signature import encode_arguments

_NO_KEYWORDS = encode_arguments(())


def to_plain(arguments: bytes) -> dict[str, Any]:
    """`args` holds the values, and `types` their classes' names, which tell a union apart."""
    payloads = arguments.split(codec.SEPARATOR)[1:]
    plain: dict[str, Any] = {"args": [*map(codec.plain, payloads)]}
    if b"\t" in arguments:
        plain["types"] = [payload.partition(b"\t")[2].decode() for payload in payloads]
    return plain


def from_plain(plain: dict[str, Any]) -> bytes:
    args, types = plain.get("args", []), plain.get("types")
    if type(args) is not list:
        raise PayloadError(f'"args" must be a list, not {type(args).__name__}')
    payloads = [*map(codec.encode, args)]
    if types is not None:
        if type(types) is not list or [*map(type, types)] != [str] * len(args):
            raise PayloadError('"types" must be a list with a str for each of "args"')
        payloads = [
            b"%b\t%b" % (payload, name.encode()) if name else payload
            for payload, name in zip(payloads, types, strict=True)
        ]
    return codec.SEPARATOR.join([_NO_KEYWORDS, *payloads])
