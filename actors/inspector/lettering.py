"""Users' text as a browser should show it: legible in any script, and unable to mislead."""

import json
import re
import unicodedata
from typing import Final

from markupsafe import Markup, escape

_BEYOND_ASCII: Final = re.compile(r"[^ -~]")
_JOINERS: Final = "\u200c\u200d"
_FLAG: Final = re.compile("\U0001f3f4[\U000e0030-\U000e007a]{2,6}\U000e007f")
_RTL: Final = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff"
# From one right-to-left letter to the last that no quote, bracket or Latin letter parts it from.
_RTL_RUN: Final = re.compile(f"([{_RTL}](?:[^\\n\"'\\[\\]{{}}A-Za-z]*[{_RTL}])?)")


def visible(text: str) -> str:
    """One line, with JSON's escapes for controls, bidi marks and all else that cannot be seen.

    Spaces of any width stay, and so do the joiners that Persian, Indic scripts and emoji need.
    """
    if text.isprintable():
        return text
    in_flags = {index for flag in _FLAG.finditer(text) for index in range(*flag.span())}

    def shown(found: re.Match[str]) -> str:
        character, index = found[0], found.start()
        joins = character in _JOINERS and not text[max(index - 1, 0) : index].isascii()
        if character.isprintable() or joins or index in in_flags:
            return character
        return character if unicodedata.category(character) == "Zs" else json.dumps(character)[1:-1]

    return _BEYOND_ASCII.sub(shown, text)


def prose(text: str) -> Markup:
    """`visible`, with each right-to-left run kept from reordering what is around it."""
    parts = [escape(part) for part in _RTL_RUN.split(visible(text))]
    parts[1::2] = [Markup("<bdi>%s</bdi>") % run for run in parts[1::2]]
    return Markup().join(parts)


def lines(text: str) -> Markup:
    return Markup("\n").join(map(prose, text.split("\n")))
