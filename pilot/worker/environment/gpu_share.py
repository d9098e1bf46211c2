"""The variables that keep GPU frameworks within a task's fraction of a card.

PyTorch is missing, since releases before 2.10 reject its key. `calls/runner_gpus.py` sets that
for function calls, where the release is known.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from pilot.model.job import Template
from pilot.model.own_variables import GPU_DEFAULTS
from pilot.model.units import PARTS
from pilot.worker.environment.hostfiles import Part

# A process's context and libraries lie outside what a framework counts. They get the larger of:
_CONTEXT_FRACTION = 0.03
_CONTEXT_BYTES = 1 << 30

# Every release of JAX reads the first. Those that know the second refuse to use a GPU with both.
_JAX, _JAX_NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
_USES_JAX_NEW = re.compile(rb"^(?![ \t]*#).*" + _JAX_NEW.encode(), re.MULTILINE)


def is_shared(template: Template) -> bool:
    return 0 < template.request.gpus < PARTS and not template.request.all_gpus


def sets_jax_fraction(code: Iterable[str | bytes]) -> bool:
    """Whether a command's words or a script name the variable that JAX refuses beside pq's."""
    texts = map(os.fsencode, code)
    return any(_JAX_NEW.encode() in text and _USES_JAX_NEW.search(text) for text in texts)


def for_frameworks(
    template: Template,
    command: Sequence[str],
    parts: Sequence[Part],
    card_bytes: int | None,
    environment: Mapping[str, str],
) -> dict[str, str]:
    """What to add to `environment`, whose own settings stay, for a task that `is_shared`."""
    script, share = template.script, template.request.gpus / PARTS
    # Launchers copy the first node's variables to the others, so one value must suit them all.
    ranks = 1 if script and script.spread.fills else max(part.ranks for part in parts)
    fraction = memory_fraction(share, ranks, card_bytes)
    percent = f"{100 * fraction:.4g}%"
    defaults = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "CUPY_GPU_MEMORY_LIMIT": percent}
    code: list[str | bytes] = [*command, script.body if script else b""]
    if not (_has_jax_settings(environment) or sets_jax_fraction(code)):
        defaults[_JAX] = f"{fraction:.4g}"
    if not environment.keys() & {"JULIA_CUDA_SOFT_MEMORY_LIMIT", "JULIA_CUDA_MEMORY_LIMIT"}:
        defaults["JULIA_CUDA_HARD_MEMORY_LIMIT"] = percent
    defaults = {name: value for name, value in defaults.items() if name not in environment}
    return defaults | {
        GPU_DEFAULTS: " ".join(f"{name}={value}" for name, value in defaults.items()),
        "PQ_GPU_SHARE": f"{share:g}",
        "PQ_GPU_MEMORY_FRACTION": f"{fraction:.4g}",
    }


def memory_fraction(share: float, ranks: int, card_bytes: int | None) -> float:
    """How much of the card each rank may allocate. Its context gets at most half of its part."""
    each = share / ranks
    context = max(_CONTEXT_FRACTION, _CONTEXT_BYTES / card_bytes if card_bytes else 0.0)
    return max(each - context, each / 2)


def _has_jax_settings(environment: Mapping[str, str]) -> bool:
    """Whether the user has given JAX a fraction, or made it allocate on demand."""
    return (
        _JAX_NEW in environment
        or environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0")
        or environment.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform"
    )
