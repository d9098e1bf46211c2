"""How long a running job has left, by the controller's clock and not by this host's date."""

import re

TIME_FORMAT = {"SLURM_TIME_FORMAT": "%s"}


def period_command(job: str) -> list[str]:
    return ["squeue", "-h", "-j", job, "-o", "period=%S-%e"]


def clock_command(job: str) -> list[str]:
    """Prints the time at which the controller answered, which a listing of the job leaves at 0."""
    return ["squeue", "-v", "-h", "--steps", "-j", job, "-o", "%i"]


def read_seconds_left(output: str, date: float) -> float | None:
    """`output` is that of both commands."""
    period = re.search(r"period=(\d+)-(\d+)", output)
    if not period:
        return None
    answered = re.search(r"last_update_time=([1-9]\d*)", output)
    if answered:
        return int(period[2]) - int(answered[1])
    return seconds_until(int(period[2]), int(period[1]), date)


def seconds_until(end: float, start: float | None, now: float) -> float:
    """A `now` that lies outside the job's period is from a wrong clock, and says nothing."""
    return end - now if start is None or start <= now <= end else end - start
