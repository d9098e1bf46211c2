"""The job ids that Slurm scripts see, and that `pq as-slurm` prints.

They lie where Slurm has no jobs, so one that reaches the real Slurm names nothing there.
"""

from typing import NamedTuple

from pilot.model.script import SERIAL_BITS, SERIALS

FIRST_ID = 31 << SERIAL_BITS  # the last range below 2**31
SLURM_VERSION = "24.11.0"  # the one that the stand-ins follow


class SlurmIds(NamedTuple):
    """Those of one job. Each task has its own, and as in Slurm the last task's is the array's."""

    serial: int
    tasks: int

    @property
    def of_job(self) -> int:
        return self.at(self.tasks - 1)

    def at(self, position: int) -> int:
        return id_of_serial(self.serial + position)

    def position(self, number: int) -> int | None:
        position = (number - FIRST_ID - self.serial) % SERIALS
        return position if is_slurm_id(number) and position < self.tasks else None


def id_of_serial(serial: int) -> int:
    return FIRST_ID + serial % SERIALS


def is_slurm_id(number: int) -> bool:
    return FIRST_ID <= number < FIRST_ID + SERIALS
