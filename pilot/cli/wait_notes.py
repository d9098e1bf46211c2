"""Says on stderr why a job waits, once for each reason."""

import contextlib
import re
from collections.abc import Callable

from pilot.client.explanation import laid_out
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import WAITING
from pilot.protocol.rpc import Api
from pilot.protocol.views import Explanation, Progress

_PATIENCE = 5.0  # seconds; a shorter wait needs no explanation
_LONGEST_PAUSE = 30.0  # between two questions
_NUMBER = re.compile(r"[\w.]*\d[\w.]*")
_OF_THE_NEXT_TASK = re.compile(r"^Its next task (.*)", re.MULTILINE)


class WaitNotes:
    def __init__(self, server: Api, note: Callable[[str], None]) -> None:
        self._server, self._note = server, note
        self._told: set[str] = set()
        self._ended = 0  # tasks
        self._since: float | None = None  # when the job last moved
        self._due = 0.0

    def update(self, job: Progress, now: float) -> None:
        ended = job.finished + job.failed + job.canceled
        # `ProgressDisplay` tells of a job that is stuck.
        if job.running or not job.waiting or job.stuck or ended != self._ended:
            self._ended, self._since = ended, None
        elif self._since is None:
            self._since, self._due = now, now + _PATIENCE
        elif now >= self._due:
            self._due = now + min((now - self._since) / 2, _LONGEST_PAUSE)
            with contextlib.suppress(ServerUnavailable, Refused):  # the display says what happened
                self._tell(self._server.why(str(job.job), None))

    def _tell(self, answer: Explanation) -> None:
        if answer["state"] != WAITING:
            return
        if found := _OF_THE_NEXT_TASK.search(answer["summary"]):  # the rest is about ended tasks
            hints = [hint for hint in answer["hints"] if not re.match("`pq (retry|logs|why)", hint)]
            answer["summary"] = f"The next task of job {answer['job']} {found[1]}"
            answer["hints"] = hints
        reasons = [answer["summary"], *(each["reason"] for each in answer["queues"])]
        # Times and counts change while the reason stays.
        key = _NUMBER.sub("", " ".join(reason.partition(";")[0] for reason in reasons))
        if key not in self._told:
            self._told.add(key)
            self._note(laid_out(answer).replace("\n\n", "\n"))
