"""Where each attempt of a task wrote its output."""

from pilot.protocol.views import AttemptOutput
from pilot.server.api.views.jobs import so_far
from pilot.server.entities.job import Job
from pilot.server.jobs.lookup import position_or_refuse
from pilot.server.state import State

_MOST_ATTEMPTS = 5000  # the latest


def output_attempts(state: State, job: Job, task: int) -> list[AttemptOutput]:
    """Oldest first, with the one that runs. Those of an earlier release are missing."""
    position_or_refuse(job, task)
    live = job.tasks.get(task)
    outcomes = [
        *state.reader.attempts(job.id, task, _MOST_ATTEMPTS),
        *state.reader.outcomes(job.id, task, task).values(),  # also one that a retry has overruled
        *([live.doubt.outcome if live.doubt else so_far(live)] if live else []),
    ]
    by_number = {each.attempt: each for each in outcomes if each.nodes}
    return [
        {
            "attempt": number,
            "node": outcome.nodes[0],
            "extents": outcome.extents,
            "checksums": outcome.checksums,
        }
        for number, outcome in sorted(by_number.items())
    ]
