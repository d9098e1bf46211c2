"""How long a running job has left, by the controller's clock and not by this host's date."""

import re

TIME_FORMAT = {"SLURM_TIME_FORMAT": "%s"}


def period_command(job: str) -> list[str]:
    """With -v, squeue also prints the time at which the controller answered."""
    return ["squeue", "-v", "-h", "-j", job, "-o", "period=%S-%e"]


def read_seconds_left(output: str, date: float) -> float | None:
    period = re.search(r"period=(\d+)-(\d+)", output)
    if not period:
        return None
    answered = re.search(r"last_update_time=(\d+)", output)
    return seconds_until(int(period[2]), int(period[1]), int(answered[1]) if answered else date)


def seconds_until(end: float, start: float | None, now: float) -> float:
    """A `now` that lies outside the job's period is from a wrong clock, and says nothing."""
    return end - now if start is None or start <= now <= end else end - start
