"""What a URL says, kept so that its password reaches nothing but the server."""

import os
import re
import secrets
from contextlib import suppress
from typing import Any, Final
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from perdure.journal.errors import StoreError

_DEFAULTS: Final = {
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 20_000,
    "fallback_application_name": "perdure",
}


class Target:
    """A server, a database and a schema."""

    def __init__(self, url: str, read_only: bool = False) -> None:
        address, _, query = url.partition("?")
        # asyncpg's URLs say ssl= for sslmode=.
        pairs = [re.sub("^ssl=(?!true)", "sslmode=", pair) for pair in query.split("&") if pair]
        schemas = [pair for pair in pairs if pair.startswith("schema=")]
        others = "&".join(pair for pair in pairs if pair not in schemas)
        self.schema = unquote(schemas[-1].partition("=")[2]) if schemas else "perdure"
        params = _parse(f"{address}?{others}" if others else address)
        # An "@" out of place means that libpq would take part of the password for something else.
        if params is None or re.search(r"[/?@].*@", url.partition("://")[2], re.DOTALL):
            raise StoreError(
                "The PostgreSQL address is malformed, or has an unknown parameter. Its form is "
                "postgresql://user:password@host:port/database?schema=name, with any of "
                "@ / ? & % and space inside a part percent-encoded."
            )
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,62}", self.schema):
            raise StoreError(
                "The schema in a PostgreSQL URL is a letter or _, then up to 62 letters, digits, "
                "_ or -."
            )
        self._params: dict[str, Any] = {**_DEFAULTS, **params, "client_encoding": "UTF8"}
        hosts = params.get("host") or params.get("hostaddr") or os.environ.get("PGHOST", "")
        if not read_only and ("," in hosts or "service" in params):
            self._params.setdefault("target_session_attrs", "primary")
        self.lock_key = secrets.randbits(63)  # Of the lock that shows this process to be connected.
        self.hung = False  # A call gave up on its silence, and none has succeeded since.
        self.silent_backends: set[int] = set()  # Given up on, and perhaps still holding locks.

    def __repr__(self) -> str:
        host, port, database = (self._params.get(key, "") for key in ("host", "port", "dbname"))
        host = host or self._params.get("service", "")
        return self.scrub(f"{host}{port and f':{port}'}/{database} (schema {self.schema})")

    def scrub(self, text: str) -> str:
        for key in ("password", "sslpassword"):
            if secret := self._params.get(key):
                text = text.replace(secret, "***")
        return text

    def connect(self, beside: psycopg.Connection[Any] | None = None) -> psycopg.Connection[Any]:
        """With `beside`, to the very server that has that connection."""
        params = {"connect_timeout": 2 if self.hung else 5, **self._params}
        if beside is not None:
            where = {key: getattr(beside.info, key) for key in ("host", "hostaddr", "port")}
            params = {**params, **where, "target_session_attrs": "any"}
        return psycopg.connect(autocommit=True, prepare_threshold=None, **params)


def _parse(url: str) -> dict[str, Any] | None:
    """None if it is malformed. libpq's own complaint would quote it."""
    with suppress(psycopg.Error, UnicodeError):
        params = conninfo_to_dict(url)
        if "\0" not in url and re.fullmatch(r"[\d,]*", str(params.get("port", ""))):
            return params
    return None
