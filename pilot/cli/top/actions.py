"""What `pq top` can change. Each action runs in a thread, and returns what to tell."""

from collections.abc import Callable
from typing import NamedTuple

from pilot.cli.top.view import Target
from pilot.client import edits
from pilot.client.channel import Channel
from pilot.model.changes import NO_CHANGES
from pilot.model.units import counted


class Action(NamedTuple):
    verb: str
    run: Callable[[Channel, Target], str]


def _cancel(channel: Channel, target: Target) -> str:
    count = channel.api.cancel([(str(target.job), target.task)])
    if channel.has_repeated_edit:  # the count lacks what the server before had done
        return f"Nothing of {target.label} waits or runs any more."
    if not count:
        return f"Nothing of {target.label} was waiting or running."
    return f"Canceled {_tasks(count, target)}."


def _retry(channel: Channel, target: Target) -> str:
    done = edits.retry(channel.api, [(str(target.job), target.task)], NO_CHANGES, False)
    told = [f"Nothing of {target.label} has failed or was canceled."]
    if done["tasks"]:
        told = [f"{_tasks(done['tasks'], target).capitalize()} will run again."]
    if done["downstream"]:
        told.append(
            f"`pq retry {target.typed} --downstream` also revives "
            f"{counted(done['downstream'], 'canceled task')} downstream."
        )
    return " ".join([*told, *done["notes"]])


def _tasks(count: int, target: Target) -> str:
    return f"{counted(count, 'task')} of {target.label}" if target.task is None else target.label


ACTIONS = {"c": Action("cancel", _cancel), "r": Action("retry", _retry)}
