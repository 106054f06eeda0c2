"""What a worker and one of its activity processes say to each other.

The worker sends a `Load` and then a `Run` for each attempt. The process answers each with bytes,
`Raised` or `Unstorable`. Before that it may send `Call`s, which get bytes or `Raised`.
"""

from typing import NamedTuple

from perdure.definitions.importing import Source
from perdure.journal.failures import Declared, encode_error, read_error, rebuild
from perdure.journal.limits import Limits
from perdure.plugins.hookspecs import Attempt


class Load(NamedTuple):
    source: Source
    log_level: int


class Run(NamedTuple):
    """Call the function that was loaded last."""

    arguments: bytes
    attempt: Attempt
    limits: Limits
    raises: frozenset[tuple[str, str]]  # The module and name of each declared class.


class Call(NamedTuple):
    name: str
    data: bytes


class Unstorable(NamedTuple):
    """The function returned a value that cannot be encoded."""

    message: str


class Raised(NamedTuple):
    stored: bytes  # As the journal has it.
    whole: bytes  # With its class and attributes, declared or not.

    @classmethod
    def of(cls, error: BaseException, declared: Declared = ()) -> "Raised":
        plain = as_exception(error)
        return cls(encode_error(error, declared), encode_error(plain, (Exception, type(plain))))

    def copy(self) -> BaseException:
        """The error, as the nearest of its classes that this process has loaded."""
        info = read_error(self.stored)
        error = rebuild(self.whole, (Exception,)) or Exception(info.message)
        BaseException.__setattr__(error, "__cause__", Exception(info.traceback))
        return error


def as_exception(error: BaseException) -> Exception:
    """`SystemExit` or a stray cancellation in an activity is a failure like any other."""
    return error if isinstance(error, Exception) else RuntimeError(repr(error))
