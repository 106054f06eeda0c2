"""What a URL says, kept so that its password reaches nothing but the server."""

import re
from contextlib import suppress
from typing import Any, Final
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from perdure.journal.errors import StoreError

_DEFAULTS: Final = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 20_000,
    "fallback_application_name": "perdure",
}


class Target:
    """A server, a database and a schema."""

    def __init__(self, url: str) -> None:
        address, _, query = url.partition("?")
        pairs = [pair for pair in query.split("&") if pair]
        schemas = [pair for pair in pairs if pair.startswith("schema=")]
        others = "&".join(pair for pair in pairs if pair not in schemas)
        self.schema = unquote(schemas[-1].partition("=")[2]) if schemas else "perdure"
        params = _parse(f"{address}?{others}" if others else address)
        # An "@" out of place means that libpq would take part of the password for something else.
        if params is None or re.search(r"[/?@].*@", url.partition("://")[2], re.DOTALL):
            raise StoreError(
                "The PostgreSQL URL is malformed, or has an unknown parameter. Its form is "
                "postgresql://user:password@host:port/database?schema=name, with any of "
                "@ / ? & % and space inside a part percent-encoded."
            )
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,62}", self.schema):
            raise StoreError(
                "The schema in a PostgreSQL URL is a letter or _, then up to 62 letters, digits, "
                "_ or -."
            )
        self._params: dict[str, Any] = {**_DEFAULTS, **params, "client_encoding": "UTF8"}

    def __repr__(self) -> str:
        host, port, database = (self._params.get(key, "") for key in ("host", "port", "dbname"))
        return self.scrub(f"{host}{port and f':{port}'}/{database} (schema {self.schema})")

    def scrub(self, text: str) -> str:
        for key in ("password", "sslpassword"):
            if secret := self._params.get(key):
                text = text.replace(secret, "***")
        return text

    def connect(self) -> psycopg.Connection[Any]:
        return psycopg.connect(autocommit=True, prepare_threshold=None, **self._params)


def _parse(url: str) -> dict[str, Any] | None:
    """None if it is malformed. libpq's own complaint would quote it."""
    with suppress(psycopg.Error, UnicodeError):
        params = conninfo_to_dict(url)
        if "\0" not in url and re.fullmatch(r"[\d,]*", str(params.get("port", ""))):
            return params
    return None
