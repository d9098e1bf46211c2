"""`pq server salvage`."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING

from pilot.cli.base import command, json_option
from pilot.cli.render.terminal import print_json, say
from pilot.model.units import counted
from pilot.protocol.folder import Folder

if TYPE_CHECKING:
    from pilot.server.salvage.rebuild import Findings

_MOST_RANGES = 30


@command("pq server salvage", "pq server salvage --json")
@json_option
def salvage(as_json: bool) -> None:
    """Make a new store from what can be read of a damaged one.

    No server may be running. It keeps the old files, and says what is missing.
    """
    from pilot.client.environment import capture_own
    from pilot.server.salvage import main

    folder = Folder()
    old, new, findings = main.salvage(folder, capture_own(folder.path, clean=False))
    if as_json:
        failed = [{"job": job, "tasks": count} for job, count in findings.unknown_tasks.items()]
        print_json({"old": old, "store": new, **asdict(findings), "unknown_tasks": failed})
        return
    say(f"Saved {counted(findings.jobs, 'job')} in {new}. New ids follow {findings.last_job}.")
    for line in list(_losses(findings)) or ["Nothing was found to be missing."]:
        say(line)
    say(f"Go on with `pq server start`. {old}* is kept, and no longer used.")


def _losses(findings: "Findings") -> Iterator[str]:
    if findings.missing:
        yield f"Missing: {_jobs(findings.missing)}. Submit again what you still need."
    if unknown := findings.unknown_tasks:
        yield (
            f"Failed with reason salvage: {counted(sum(unknown.values()), 'task')} of "
            f"{_jobs(unknown)}, whose records are lost. `pq retry` runs such tasks again."
        )
    if findings.new_environment:
        yield (
            f"Lost: the environment of {_jobs(findings.new_environment)}. "
            "`pq retry` would use this shell's in its place."
        )
    if findings.canceled:
        yield f"Canceled for a dependency that is missing or failed: {_jobs(findings.canceled)}."
    if findings.lacks_latest:
        yield (
            "The latest results and changes may be lost, so tasks that had just ended or been "
            "canceled may run again."
        )
    if findings.lost_allocations:
        yield (
            f"Missing: {counted(findings.lost_allocations, 'allocation')}. Live ones are named "
            "pq-* in the batch system, and end by themselves."
        )
    for name in findings.lost_accounts:
        yield f"Lost: what queue {name} has spent of its budget, and whether it was paused."


def _jobs(ids: Iterable[int]) -> str:
    listed = sorted(ids)
    runs = [list(run) for _, run in groupby(enumerate(listed), lambda pair: pair[1] - pair[0])]
    ranges = [f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs]
    more = " and more" if len(ranges) > _MOST_RANGES else ""
    return f"job{'s' * (len(listed) > 1)} {', '.join(ranges[:_MOST_RANGES])}{more}"
