"""What a commit changed, in a form that is small enough to tell other processes.

A hint may be lost or may name too much, so it only ever says where to look.
"""

from collections.abc import Set
from typing import Final, TypeAlias
from zlib import crc32

# The topics of the actors that changed and of the workers that have news. True means "anything".
Changes: TypeAlias = Set[int] | bool

ANY_WORKER: Final = 0  # The topic of work that has no owner.
# The topics of such work if one worker may have no room for it: a job, or a backlog of actors.
EVERY_WORKER: Final = frozenset({ANY_WORKER, 1})


def topic(id: str) -> int:
    """The 32 bits that stand for an actor or a worker."""
    return crc32(id.encode("utf-8", "surrogatepass"))
