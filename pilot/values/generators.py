"""The global random generators, which travel by name so that each process uses its own.

Functions such as `random.choice` are their methods. So a copy would give every process the same
numbers, and be out of the reach of `random.seed`. A runner loads this file too.
"""

import sys
from typing import Any

_PLACES = {  # by the names of their types
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Generator": ("torch", "default_generator"),
}


def by_name(value: object) -> tuple[Any, ...] | None:
    """What a pickler reduces it to, if it is one of them."""
    if place := _PLACES.get(type(value).__name__):
        module, name = sys.modules.get(place[0]), place[1]
        if value is getattr(module, name, None):
            return getattr, (module, name)
    return None
