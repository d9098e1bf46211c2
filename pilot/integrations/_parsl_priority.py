"""From an app's `priority`, which is any number, to pq's, which is a whole one."""

import logging
import math
import struct
from typing import Any

from pilot.integrations._parsl_keys import number

log = logging.getLogger("pilot")

# pq's priorities reach 10**12. That holds a sign, and these bits of a float.
_EXPONENT_BITS, _FRACTION_BITS = 8, 30
_STEPS = 1 << (_EXPONENT_BITS + _FRACTION_BITS)


class Priorities:
    """Whole numbers are pq's own priorities, until a fraction needs room between them."""

    def __init__(self, lowest_first: bool) -> None:
        self._lowest_first = lowest_first
        self.are_spread = lowest_first
        self._given: dict[int, float] = {}
        self._has_warned = False

    def of(self, priority: Any) -> int:
        """An app without a priority has 0, as other jobs do."""
        if priority is None:
            return 0
        given = number("priority", priority)
        if given.is_integer() and not self.are_spread:
            return int(given)
        self.are_spread = True
        found = _STEPS - _step(given) if self._lowest_first else _step(given)
        if (other := self._given.setdefault(found, given)) != given and not self._has_warned:
            self._has_warned = True
            log.warning("pq: the priorities %r and %r are too close to tell apart.", other, given)
        return found


def _step(value: float) -> int:
    """Rises with `value`, within ±_STEPS. It tells nine digits apart, from 1e-38 to 1e38."""
    (bits,) = struct.unpack("<q", struct.pack("<d", abs(value)))
    least_exponent = 1023 - (1 << (_EXPONENT_BITS - 1))
    step = (bits >> (52 - _FRACTION_BITS)) - (least_exponent << _FRACTION_BITS)
    return int(math.copysign(min(max(step, 1), _STEPS), value)) if value else 0
