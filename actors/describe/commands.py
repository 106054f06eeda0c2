"""Command lines to suggest: safe to paste into a shell, and free of passwords."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

_PASSWORDS: Final = (
    re.compile(r"/[^/:@]*(:)(?!//)(.+)(@)", re.DOTALL),
    re.compile(r"^[^/:@]*(:)(?!//)(.+)(@)(?=.*[/:])", re.DOTALL),
    re.compile(r"((?:password|pwd)\s*=\s*)([^&]+)()", re.IGNORECASE),
)


class Command(NamedTuple):
    purpose: str
    name: str
    arguments: Sequence[str]  # After the store.
    options: str = ""

    def line(self, store: str = "STORE") -> str:
        """A store that has a password is left for the reader to fill in."""
        words = [store if without_passwords(store, [store]) == store else "STORE", *self.arguments]
        quoted = [_quote(word) for word in words]
        dashed = any(word.startswith("-") for word in words)
        parts = (self.options, "--", *quoted) if dashed else (*quoted, self.options)
        return " ".join(filter(None, ("perdure", self.name, *parts)))


def without_passwords(text: str, words: Iterable[str]) -> str:
    """`text` less every password in the `words` of a command line, even in a mistyped URL."""
    for word in words:
        for pattern in _PASSWORDS:
            for before, secret, after in pattern.findall(word):
                for spelling in (secret, repr(secret)[1:-1]):
                    text = text.replace(f"{before}{spelling}{after}", f"{before}***{after}")
    return text


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    octets = word.encode(errors="surrogateescape")
    escaped = (chr(o) if 32 <= o < 127 and o not in b"'\\!" else f"\\x{o:02x}" for o in octets)
    return f"$'{''.join(escaped)}'"
