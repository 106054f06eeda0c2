"""Labels as a line of text: `customer=Ada Lovelace region=eu`, or with JSON's quotes."""

import json
import re
from typing import Final

from perdure import UsageError

_QUOTED: Final = r'"(?:[^"\\]|\\.)*"'
_PLAIN: Final = re.compile(r'[^\s,="]+(?: [^\s,="]+)*')
_KEY: Final = rf'{_QUOTED}|[^\s,="]+'
# A value without quotes runs up to the next key.
_LABEL: Final = re.compile(
    rf'({_QUOTED}|[^="]+)=\s*({_QUOTED}|(?!["\s]).*?)(?:\Z|[,\s]\s*(?=(?:{_KEY})=))', re.DOTALL
)


def read(text: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    rest = text.strip()
    while rest:
        if (found := _LABEL.match(rest)) is None:
            raise UsageError(f'labels are written key=value or key="value", not {rest[:80]!r}')
        key, value = map(_unquoted, found.groups())
        if labels.setdefault(key, value) != value:
            raise UsageError(f"an actor has only one value for the label {key!r}")
        rest = rest[found.end() :]
    return labels


def write(key: str, value: str) -> str:
    """Text that `read` takes for exactly this label."""
    return "=".join(
        part if _PLAIN.fullmatch(part) else json.dumps(part, ensure_ascii=False)
        for part in (key, value)
    )


def _unquoted(part: str) -> str:
    if not part.startswith('"'):
        return part.strip()
    try:
        return str(json.loads(part))
    except ValueError:
        raise UsageError(f"a label in quotes is a JSON string, not {part[:80]!r}") from None
