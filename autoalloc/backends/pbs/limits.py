"""Tells from a site's limits and nodes why a request could never start."""

from collections.abc import Callable, Iterable, Mapping

from autoalloc.backends.pbs.records import amount, under
from autoalloc.backends.pbs.request import Request
from autoalloc.backends.pbs.site import Limit, Path, Site


def obstacle(site: Site, request: Request) -> str | None:
    """Why no queue would take the request, or the one that does would not run it."""
    if why := refusal(site, request):
        return why
    paths = [path for path in _paths(site, request) if not _refusal(site, request, path)]
    if not paths:
        return None
    path = next((path for path in paths if not site.halt(path)), paths[0])
    return site.halt(path) or shortfall(site, request, path[-1])


def refusal(site: Site, request: Request) -> str | None:
    """Why no queue would take the request. Queues that are only disabled do not count."""
    name = first_queue(site, request)
    if not name:
        return None
    if name not in site.queues:
        return f"PBS has no queue {name}"
    reasons = _each(lambda path: _refusal(site, request, path), site.paths(name))
    if reasons is None:
        return None
    if not site.is_route(name):
        return reasons[0]
    details = "; ".join(reasons) or "it has none"
    return f"no destination of the routing queue {name} takes the request: {details}"


def shortfall(site: Site, request: Request, queue: str) -> str | None:
    """Why a queue that holds the job would not run it, even with the whole cluster free."""
    if queue not in site.queues:
        return None
    if why := _beyond(request.totals, site.quotas(queue, request.project)):
        return why
    if not site.nodes or len(fitting := hosts_for(site, request, queue)) >= request.nodes:
        return None
    each = ":".join(f"{name}={value}" for name, value in request.chunk.items())
    having = f" with {each}" if each else ""
    return f"it needs {request.nodes} of the nodes of {queue}{having}, and there are {len(fitting)}"


def exceeded_quota(site: Site, request: Request) -> str | None:
    """The quota that the request exceeds by itself, wherever it is routed."""

    def beyond(path: Path) -> str | None:
        quotas = [limit for name in path for limit in site.quotas(name, request.project)]
        return _beyond(request.totals, quotas) or _refusal(site, request, path)

    return "; ".join(_each(beyond, _paths(site, request)) or ()) or None


def hosts_for(site: Site, request: Request, queue: str) -> set[str]:
    """The nodes that could serve the request in that queue."""
    nodes = site.nodes_of(queue, but_for=request.chunk)
    return {host for host, has in nodes.items() if site.holds(has, request.chunk)}


def first_queue(site: Site, request: Request) -> str:
    return request.queue or site.server.get("default_queue", "")


def _paths(site: Site, request: Request) -> list[Path]:
    name = first_queue(site, request)
    return list(site.paths(name)) if name in site.queues else []


def _each(reason: Callable[[Path], str | None], paths: Iterable[Path]) -> list[str] | None:
    """The reasons against the paths, or None if there is a path without one."""
    reasons = [reason(path) for path in paths]
    return list(dict.fromkeys(filter(None, reasons))) if all(reasons) else None


def _refusal(site: Site, request: Request, path: Path) -> str | None:
    if why := site.denial(path):
        return why
    for name in path:
        defaults = under(site.server, "resources_default")
        defaults |= under(site.queues.get(name, {}), "resources_default")
        for resource in ("nodect", "ncpus"):  # these follow from `select`
            defaults.pop(resource, None)
        totals = defaults | request.totals
        least = totals | {"walltime": totals.get("min_walltime", totals["walltime"])}
        why = _beyond(totals, site.bounds(name, "resources_max"))
        if why := why or _beyond(least, site.bounds(name, "resources_min"), sign=-1):
            return why
    return None


def _beyond(totals: Mapping[str, str], limits: Iterable[Limit], sign: int = 1) -> str | None:
    """The first limit that is exceeded, or with a `sign` of -1, not reached."""
    for resource, value, source in limits:
        asked, allowed = amount(totals.get(resource)), amount(value)
        if asked is not None and allowed is not None and sign * asked > sign * allowed:
            side = "above" if sign > 0 else "below"
            return f"{resource}={totals[resource]} is {side} the {value} in {source}"
    return None
