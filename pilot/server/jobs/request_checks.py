"""Refuses requests that nothing could run, at a submit and when they are changed."""

from collections.abc import Iterator

from pilot.model.changes import (
    Changes,
    Requests,
    changed_requests,
    changed_template,
    check_changed,
    later_values,
)
from pilot.model.errors import Refused
from pilot.model.job import Template
from pilot.model.matching import Request
from pilot.model.units import format_duration, format_size
from pilot.server.jobs.range_checks import check_template
from pilot.server.jobs.slices import Slicer
from pilot.server.queueing.routing import Router

_NEXT_STEP = "\nAsk for less, or add a queue that fits and run `pq alloc load`."


class RequestChecks:
    def __init__(self, router: Router, slicer: Slicer) -> None:
        self._router = router
        self._slicer = slicer

    def check_changes(
        self, template: Template, own: Requests | None, changes: Changes, subject: str
    ) -> None:
        """Refuses what a submit would. `own` are the requests of a task that has its own."""
        before = own or template.requests
        requests = changed_requests(before, changes)
        try:
            check_changed(template, requests, changes)
        except Refused as error:
            raise Refused(f"{subject}: {error}") from None
        new = changed_template(template, changes)
        check_template(new._replace(request=requests[0], alternatives=requests[1:]))
        if requests != before:
            self.check_requests(requests, subject)

    def check_requests(self, requests: Requests, subject: str) -> None:
        """One of them must be able to run, and then with each of its later limits too."""
        now, router = self._slicer.now, self._router
        able = [each for each in requests if not router.unrunnable(each, now)]
        for request in (*filter(router.unknown_name, requests), *(() if able else requests)):
            self._check_runnable(request, subject)
        for later in (later for request in able for later in later_values(request)):
            limit = f"--mem {format_size(later.mem)}"
            if later.mem not in later.more_mem:
                limit = f"--time {format_duration(later.time or 0.0)}"
            self._check_runnable(later, f"{subject}: {limit} (a later value)")

    def useless_ways(self, template: Template) -> Iterator[str]:
        for request in template.requests if template.alternatives else ():
            if reason := self._router.unrunnable(request, self._slicer.now):
                way = f"--or number {request.alternative}" if request.alternative else "first way"
                yield f"The job's {way} is of no use at present: {reason}"

    def _check_runnable(self, request: Request, subject: str) -> None:
        now = self._slicer.now
        if reason := self._router.unknown_name(request) or self._router.unrunnable(request, now):
            step = _NEXT_STEP if "\n" in reason else ""  # a one-line reason has its own advice
            raise Refused(f"{subject}: {reason}{step}{self._wider(request) if step else ''}")

    def _wider(self, request: Request) -> str:
        """A hint for a request whose CPUs would fit if they were spread over nodes."""
        sizes = {offer.cpus for offer in self._router.offers.values() if offer.cpus}
        for size in sorted(sizes, reverse=True) if request.nodes == 1 else ():
            nodes = -(-request.cpus // size)
            wider = request._replace(nodes=nodes, cpus=-(-request.cpus // nodes))
            if nodes > 1 and self._router.routes(wider):
                options = f"--nodes {nodes} --cpus {wider.cpus}"
                return f"\n--cpus counts per node. With MPI, try `{options}`."
        return ""
