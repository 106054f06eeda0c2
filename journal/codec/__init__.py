"""Values to payloads and back.

The bytes depend on the value alone. A hint decides how they are read, and `encode` reads them
back before it returns, so whatever would not survive is refused while the caller can still act.
"""

from perdure.journal.codec.line import (
    SEALED,
    SEPARATOR,
    json_of,
    plain,
    require_unsealed,
    same,
    trace_of,
    with_trace,
)
from perdure.journal.codec.reading import Decoder, decode, decoder
from perdure.journal.codec.writing import Encoder, encode, encoder

__all__ = [
    "SEALED",
    "SEPARATOR",
    "Decoder",
    "Encoder",
    "decode",
    "decoder",
    "encode",
    "encoder",
    "json_of",
    "plain",
    "require_unsealed",
    "same",
    "trace_of",
    "with_trace",
]
