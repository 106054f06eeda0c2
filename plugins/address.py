"""Which built-in store an address names. No error quotes the address, which may hold a password."""

import os
import re
from typing import Final, Literal, NamedTuple
from urllib.parse import quote, unquote, urlencode

from perdure.journal.errors import StoreError

MEMORY: Final = ":memory:"

_NEVER_A_PATH: Final = re.compile(r"://|^\s*postgres(ql)?:|(^|\s)password\s*=")
_SQLITE_URL: Final = re.compile(
    r"(?:sqlite3?(?:\+\w+)?://(?:/|(?=:memory:$))|file:(?://(?:localhost)?(?=/)|(?!//)))"
    r"(?!file:)([^?]+)",
    re.IGNORECASE,
)
_LIBPQ_KEYWORD: Final = re.compile(
    r"(^|\s)(host|hostaddr|port|dbname|user|password|passfile|service|sslmode)\s*="
)
_LIBPQ_PAIR: Final = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^\\'])*)'|(?!')(\S+))\s*")
_VARIABLE: Final = re.compile(r"\$[{(A-Za-z_]|%[A-Za-z_]\w{2,}%|^%\w+%$|\{.*\}|<.*>|%\(\w+\)s")
_FILE_SUFFIX: Final = re.compile(r"\.(db|sqlite3?)$")
# Each is tried on a relative path, with what the path is more likely to be.
_MISTAKES: Final = {
    r"^jdbc:": "is a JDBC URL",
    r"^(sqlite3?|file)(\+\w+)?:": "is an SQLite URL with a host, options or too few slashes",
    r"^(:memory:?|memory:)(\?|$)": f"is a misspelling of {MEMORY}",
    r"^(none|null|undefined|(?-i:[A-Z_]*(URL|URI|DSN)))$": "looks like a setting that was not read",
    r"^postgres(ql)?(\+\w+)?[:/]|:.*@": "looks like a server's address with no postgresql://",
}
_MISTAKES_WITHOUT_SUFFIX: Final = {
    r"=": "looks like settings, but not like libpq's host=... dbname=...",
    r"[@:]|^(localhost|\d+(\.\d+){3})(/|$)": "looks like a server's address with no postgresql://",
}


class Address(NamedTuple):
    kind: Literal["sqlite", "postgres", "other"]
    location: str  # A path or MEMORY for SQLite, and otherwise a URL.


def parse(text: str) -> Address:
    if not _NEVER_A_PATH.search(text) and os.path.isfile(text):
        return Address("sqlite", text)  # A file that exists may have any name.
    text = re.sub(r"""^(['"])(.*)\1$""", r"\2", text.strip().lstrip("\ufeff")).strip()
    if text == MEMORY:
        return Address("sqlite", text)
    if url := re.fullmatch(r"postgres(?:ql)?(?:\+\w+)?://(.*)", text, re.IGNORECASE | re.DOTALL):
        return Address("postgres", f"postgresql://{url[1]}")
    if url := _SQLITE_URL.fullmatch(text):
        _refuse_raw_setting(url[1])
        return Address("sqlite", os.path.expanduser(unquote(url[1])))
    if re.match(r"(?!sqlite|file:)[a-z][\w+.-]*://", text, re.IGNORECASE):
        return Address("other", text)
    if _LIBPQ_KEYWORD.search(text) and not os.path.isdir(os.path.dirname(text)):
        return Address("postgres", _url_from_keywords(text))
    path = os.path.expanduser(text)
    _refuse_mistakes(path)
    return Address("sqlite", path)


def _url_from_keywords(text: str) -> str:
    pairs = {key: quoted or bare for key, quoted, bare in _LIBPQ_PAIR.findall(text)}
    # Errors show these parts, so a password must not have run into one.
    shown = " ".join(pairs.get(key, "") for key in ("host", "dbname", "user", "service"))
    if _LIBPQ_PAIR.sub("", text) or re.search(r"=|:.*@", shown):
        raise _refusal("is not a well-formed libpq string of keyword=value pairs and spaces")
    values = {key: re.sub(r"\\(.)", r"\1", value) for key, value in pairs.items()}
    return f"postgresql://?{urlencode(values, quote_via=quote, errors='surrogateescape')}"


def _refuse_mistakes(path: str) -> None:
    _refuse_raw_setting(path)
    mistakes = _MISTAKES if _FILE_SUFFIX.search(path) else _MISTAKES | _MISTAKES_WITHOUT_SUFFIX
    if not os.path.isdir(os.path.dirname(path)):
        for pattern, mistake in mistakes.items():
            if re.search(pattern, path, re.IGNORECASE):
                raise _refusal(mistake)
    if _NEVER_A_PATH.search(path):
        raise _refusal("has a URL or a password in the middle of other text")


def _refuse_raw_setting(path: str) -> None:
    directory, name = os.path.split(path)
    new_part = name if os.path.isdir(directory) else path
    if _VARIABLE.search(new_part):
        raise _refusal("has a variable or placeholder that was not expanded")
    if re.search(r"^['\"`]|['\"`]$|[\r\n]|\s#", new_part):
        raise _refusal("has a stray quote, line break or comment")


def _refusal(mistake: str) -> StoreError:
    return StoreError(
        f"The store's address {mistake}. Use postgresql://user@host:port/database, a path, or "
        "sqlite:///path with any unusual characters percent-encoded."
    )
