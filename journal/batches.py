"""A write that takes effect once, however often and however late it is repeated."""

from collections.abc import Sequence

from perdure.journal.writes import Answer, ClientWrite, Refusal, Send, Spawn, immutable


@immutable
class LatestBatch:
    """What a store keeps of each source."""

    number: int
    digest: str
    answers: list[tuple[int, Answer]]  # Those that were not OK, by the index of their write.


@immutable
class Batch(ClientWrite[LatestBatch]):
    """Apply `writes` in order, if `number` is past the source's latest, which starts as 0.

    Either way it answers with the source's latest batch. A `Refusal` among the writes changes
    nothing, and is its own answer.
    """

    source: str
    number: int
    digest: str
    writes: Sequence[Send | Spawn | Refusal]
