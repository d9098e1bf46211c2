"""The states of a task, and the only ways in which it may move between them.

An array's task is `WAITING` without an object of its own until it is first assigned. A task that
has ended has no object either: its outcome is in the store. A retry leaves it there, until the
task is assigned again.
"""

from pilot.model.job import CANCELED, FAILED, FINISHED, RUNNING, WAITING

ASSIGNED = "assigned"  # a worker holds it behind another run; users see it as waiting

# From one state to another, and when that happens.
TRANSITIONS = {
    (WAITING, ASSIGNED): "placement or prefetch gives it to a worker",
    (WAITING, FAILED): "a failure that was in doubt becomes final",
    (WAITING, CANCELED): "`pq cancel`, a failed dependency or `--max-fails`",
    (ASSIGNED, RUNNING): "it is the first run of its slot",
    (ASSIGNED, WAITING): "the worker hands it back, or is lost",
    (ASSIGNED, CANCELED): "`pq cancel` or `--max-fails`",
    (RUNNING, FINISHED): "it exits with 0",
    (RUNNING, FAILED): "it fails or is cut short, and may not run again",
    (RUNNING, WAITING): "it is to be retried, restarted or continued, or was handed back",
    (RUNNING, CANCELED): "`pq cancel` or `--max-fails`",
    (FAILED, WAITING): "`pq retry`",
    (CANCELED, WAITING): "`pq retry`",
}
