"""How `pq run` ends, with or without a terminal: with the task's code, or by canceling it."""

from typing import TYPE_CHECKING

from pilot.cli.commands.wait import report_failures
from pilot.cli.exit_codes import EXIT_FAILED
from pilot.cli.render.terminal import note
from pilot.model.errors import ServerUnavailable
from pilot.model.job import FAILED, FINISHED
from pilot.model.units import signal_name
from pilot.protocol.rpc import Api, list_tasks
from pilot.protocol.views import Progress

if TYPE_CHECKING:
    from pilot.client.channel import Channel


def exit_code(server: Api, job: Progress, is_array: bool) -> int:
    if job.state == FINISHED:
        return 0
    if is_array or job.state != FAILED:
        report_failures([job])
        return EXIT_FAILED
    task = next(list_tasks(server, str(job.job)))
    if task["reason"] != "exit" or task["signal"]:
        cause = signal_name(task["signal"]) if task["reason"] == "exit" and task["signal"] else None
        said = task["message"]
        detail = f" {said[0].upper()}{said[1:].rstrip('.')}." if said else ""
        note(f"Job {job.job} failed ({cause or task['reason']}).{detail} See `pq why {job.job}`.")
    return task["exit_code"] or EXIT_FAILED


def cancel(channel: "Channel", job: int) -> None:
    channel.close()  # it may have been interrupted in the middle of an RPC
    try:
        count = channel.api.cancel([(str(job), None)])
    except ServerUnavailable as error:
        note(f"Job {job} is not canceled. {error} Then run `pq cancel {job}`.")
    else:
        had_ended = not (count or channel.has_repeated_edit)
        note(f"Job {job} has ended. See `pq why {job}`." if had_ended else f"Canceled job {job}.")
