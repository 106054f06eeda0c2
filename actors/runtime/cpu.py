"""Whether a worker's process uses so much of a core that sharing its work pays."""

import math
from dataclasses import dataclass
from typing import Final

_SAMPLE: Final = 0.1  # Seconds.
_MEMORY: Final = 5  # Seconds for which a finding holds.
_BUSY: Final = 0.75  # Of a core, in one sample.
_SATURATED: Final = 0.85  # Of a core, averaged over about half a second.


@dataclass(slots=True)
class CpuUse:
    is_saturated: bool = False
    # It is free now, and was busy lately. So the work that peers take may keep them busy too.
    can_help: bool = False
    _sample: tuple[float, float] = (-math.inf, 0)  # A time, and the CPU seconds used by then.
    _average: float = 0
    _busy_at: float = -math.inf
    _saturated_at: float = -math.inf

    def note(self, now: float, used: float) -> None:
        then, before = self._sample
        if now < then + _SAMPLE:
            return
        self._sample, share = (now, used), min(1, (used - before) / (now - then))
        self._average += (share - self._average) / 3
        if share > _BUSY:
            self._busy_at = now
        if self._average > _SATURATED:
            self._saturated_at = now
        self.is_saturated = now < self._saturated_at + _MEMORY
        self.can_help = self._busy_at < now < self._busy_at + _MEMORY
