"""The three workloads of `thrift`, and the limits that every tool gets.

A tool is told each stage's name, the cores of its tasks and what they wait for, but no duration.
"""

import math
import random
from typing import NamedTuple

NODES, CORES, IDLE, WALLTIME = 4, 4, 10, "00:30:00"

# `task.sh STAGE.INDEX:SECONDS` notes where and when it starts and ends.
TASK = """
read -r host </proc/sys/kernel/hostname
echo "${1%:*} $host $EPOCHREALTIME" >>"${0%/*}/started"
sleep "${1#*:}"
echo "${1%:*} $host $EPOCHREALTIME" >>"${0%/*}/ended"
"""


class Stage(NamedTuple):
    name: str
    seconds: list[float]
    cores: int = 1
    after: str | None = None  # the stage whose tasks must all have ended

    def arguments(self):
        return [f"{self.name}.{index}:{each}" for index, each in enumerate(self.seconds)]


def stages(workload, seed):
    draw = random.Random(seed)

    def uneven(count, median, sigma):
        """Log-normal, cut off at five times the median."""
        factors = (min(math.exp(draw.gauss(0, sigma)), 5) for _ in range(count))
        return [round(median * factor, 1) for factor in factors]

    if workload == "burst":
        return [Stage("burst", uneven(64, 6, 0.8))]
    if workload == "pipeline":
        return [
            Stage("prepare", [4]),
            Stage("simulate", uneven(40, 5, 0.4), after="prepare"),
            Stage("fit", [12], after="simulate"),
            Stage("refine", uneven(8, 6, 0.4), after="fit"),
            Stage("report", [3], after="refine"),
        ]
    return [
        Stage("small", uneven(32, 5, 0.5)),
        Stage("half", uneven(10, 8, 0.5), cores=CORES // 2),
        Stage("whole", uneven(4, 10, 0.5), cores=CORES),
    ]
