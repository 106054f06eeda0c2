"""Values to payloads and back.

A payload is plain JSON, with a note of what JSON cannot say. A hint decides how it is read:
pydantic validates the JSON, and the note mends the result. `encode` reads its payload back before
it returns, so whatever would not survive is refused while the caller can still act.
"""

from perdure.journal.codec.embedding import embed, extract
from perdure.journal.codec.fields import (
    field_paths,
    from_dict,
    keep_unknown,
    to_dict,
    unknown_fields,
)
from perdure.journal.codec.line import (
    SEALED,
    SEPARATOR,
    plain,
    require_unsealed,
    same,
    trace_of,
    with_trace,
    without_note,
)
from perdure.journal.codec.notes import FORMAT_1
from perdure.journal.codec.reading import (
    Decoder,
    decode,
    decoder,
    editable,
    message_decoder,
    untyped,
)
from perdure.journal.codec.vetting import require_storable
from perdure.journal.codec.writing import Encoder, encode, encoder

__all__ = [
    "FORMAT_1",
    "SEALED",
    "SEPARATOR",
    "Decoder",
    "Encoder",
    "decode",
    "decoder",
    "editable",
    "embed",
    "encode",
    "encoder",
    "extract",
    "field_paths",
    "from_dict",
    "keep_unknown",
    "message_decoder",
    "plain",
    "require_storable",
    "require_unsealed",
    "same",
    "to_dict",
    "trace_of",
    "unknown_fields",
    "untyped",
    "with_trace",
    "without_note",
]
