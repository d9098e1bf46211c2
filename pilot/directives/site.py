"""Finds the queues that a script's partition and constraints stand for, and its layout there."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from pilot.directives.header import Header
from pilot.directives.needs import Extra, Layout, Needs, Wish, pbs_bytes
from pilot.directives.partitions import Partitions
from pilot.model.errors import Refused
from pilot.model.matching import Offer, Request, mismatches
from pilot.model.options import make_template
from pilot.model.units import format_duration
from pilot.protocol.rpc import Api
from pilot.protocol.views import Recipe, WorkerView

_AMOUNTS = ("nodes", "cpus", "gpus", "mem", "ranks_per_node", "resources", "tags", "not_tags")
_TIMES = ("time", "min_time", "signal")
_AMOUNT = re.compile(r"([\w-]+)=(\d{1,9}[kmgt]?[bw])", re.IGNORECASE | re.ASCII)


def placed(
    header: Header,
    needs: Needs,
    overrides: Mapping[str, Any],
    server: Api,
    partitions: Partitions,
    counters: Collection[str],
) -> Layout:
    """The first layout that fits a queue, with options that pin it to the queues meant.

    `counters` are the resources that the server counts, which no queue needs to have.
    """
    chosen: dict[str, Any] = {}
    recipes = server.recipes()
    if "alloc" in overrides:
        names = overrides["alloc"].replace(",", " ").split()
        meant = [recipe for recipe in recipes if recipe["name"] in names]
        for extra in needs.extras:
            if not (meant and all(_has_extra(recipe, needs, extra) for recipe in meant)):
                header.ignore(extra.line, extra.typed, "--alloc counts instead")
    else:
        workers = functools.cache(lambda: server.workers(False))
        meant = _meant(header, needs, recipes, workers, chosen)
    is_named = "alloc" in overrides or (needs.partition and _in_partition(needs.partition, meant))
    usable = [recipe for recipe in meant if is_named or not recipe.get("pinned_only")]
    fitter = _Fitter(header, needs, overrides, partitions, counters)
    # If none fits, all stay, so that the server gives its reasons.
    layout, fitting = fitter.best(usable) or (fitter.layouts(False, 1)[0], meant)
    suits_only_these = layout.spread.threads > 1 or "min_time" in layout.options
    if len(meant) < len(recipes) or is_named or suits_only_these:
        chosen.setdefault("alloc", [recipe["name"] for recipe in fitting])
    if partitions.failure:
        header.remarks.append(
            f"pq assumes that the partition shares its nodes, since {partitions.failure}"
        )
    return layout._replace(options={**layout.options, **chosen})


class _Fitter:
    """Tries a script's layouts on queues."""

    def __init__(
        self,
        header: Header,
        needs: Needs,
        overrides: Mapping[str, Any],
        partitions: Partitions,
        counters: Collection[str],
    ) -> None:
        self._header, self._needs, self._counters = header, needs, counters
        self._overrides, self._partitions = overrides, partitions

    def layouts(self, whole: bool, threads: int) -> list[Layout]:
        return self._needs.layouts(whole, threads) or [Layout({})]

    def best(self, recipes: Sequence[Recipe]) -> tuple[Layout, list[Recipe]] | None:
        for threads, able in self._by_threads(recipes):
            found = self._first(self.layouts(False, threads), able)
            if found and all(map(self._gives_whole_nodes, found[1])):
                found = self._first(self.layouts(True, threads), found[1]) or found
            if found:
                return self._with_later_requests(*self._with_all_the_time(*found), able)
        return None

    def _by_threads(self, recipes: Sequence[Recipe]) -> Iterator[tuple[int, Sequence[Recipe]]]:
        """A CPU is a core if it can be, and else a hardware thread, as it is to Slurm."""
        yield 1, recipes
        groups: dict[int, list[Recipe]] = {}
        for recipe in recipes if self._needs.counts_threads else ():
            traits = self._partitions.traits(recipe)
            if traits and traits.threads > 1 and not recipe["hyperthreads"]:
                groups.setdefault(traits.threads, []).append(recipe)
        yield from sorted(groups.items())

    def _gives_whole_nodes(self, recipe: Recipe) -> bool:
        if self._needs.whole_by_queue and recipe.get("exclusive"):
            return True
        if not self._needs.whole_by_partition:
            return False
        is_named = self._needs.partition or "alloc" in self._overrides
        traits = self._partitions.traits(recipe, of_default=not is_named)
        return bool(traits and traits.whole_nodes)

    def _first(
        self, layouts: Sequence[Layout], recipes: Sequence[Recipe]
    ) -> tuple[Layout, list[Recipe]] | None:
        for layout in layouts:
            request = self._request(layout)
            for with_margin in (True, False):
                if fitting := self._least_wasteful(request, recipes, with_margin):
                    return layout, fitting
        return None

    def _with_all_the_time(
        self, layout: Layout, fitting: list[Recipe]
    ) -> tuple[Layout, list[Recipe]]:
        """Lets a time that reaches into the queues' start-up margin have a fresh allocation."""
        request = self._request(layout)
        most = min(Offer(*recipe["offer"]).time or request.time_needed for recipe in fitting)
        # A --min-time would hold for longer limits too, and so start those where they cannot end.
        has_longer = any((each.time or 0) > request.time_needed for each in self._requests(layout))
        if request.time_needed <= most or has_longer:
            return layout, fitting
        self._header.remarks.append(
            "Its time is all of an allocation's, so each task waits for a new one, and may get "
            f"only {format_duration(most)}. With --min-time, tasks can follow each other in one."
        )
        options = {**layout.options, "min_time": f"{max(most - request.signal_lead, 1)}s"}
        return layout._replace(options=options), fitting

    def _with_later_requests(
        self, layout: Layout, fitting: list[Recipe], recipes: Sequence[Recipe]
    ) -> tuple[Layout, list[Recipe]]:
        """Adds the queues that a task needs once its limits have grown, or for another way."""
        for request in self._requests(layout)[1:]:
            if request.allocs and layout.spread.threads > 1:
                raise Refused(
                    f"--or cannot change alloc for {self._header.script}, whose CPUs fit only as "
                    "hardware threads of its own partition. Give --cpus, or leave alloc out."
                )
            if not (request.allocs or self._least_wasteful(request, fitting, True)):
                fitting = fitting + self._least_wasteful(request, recipes, True)
        return layout, fitting

    def _request(self, layout: Layout) -> Request:
        return self._requests(layout)[0]

    def _requests(self, layout: Layout) -> list[Request]:
        """All that a task may come to ask of a node, beginning with what it asks first."""
        options = {**self._needs.options, **layout.options, **self._overrides}
        asked = {k: options.get(k) for k in (*_AMOUNTS, *_TIMES, "alternatives")}
        found = []
        for way in layout.applied_to(make_template(asked, "/", b"")).requests:
            of_nodes = tuple(pair for pair in way.resources if pair[0] not in self._counters)
            limits = itertools.product((way.mem, *way.more_mem), (way.time, *way.more_time))
            found += [way._replace(resources=of_nodes, mem=m, time=t) for m, t in limits]
        return found

    def _least_wasteful(
        self, request: Request, recipes: Sequence[Recipe], with_margin: bool
    ) -> list[Recipe]:
        """The fitting queues that waste least, so that small tasks stay off large allocations.

        The server chooses in the same way for a task that names no queue.
        """
        waste = {}
        for recipe in recipes:
            offer = Offer(*recipe["offer"])
            if not with_margin and request.min_time is None:
                offer = offer._replace(time=recipe.get("walltime", offer.time))
            if (
                offer.cpus is None
                and request.cpus > 1
                and (traits := self._partitions.traits(recipe))
            ):
                threads = traits.threads if recipe["hyperthreads"] else 1
                offer = offer._replace(cpus=traits.cores * threads)
            if not mismatches(request, offer):
                size = min(size for size in recipe["sizes"] if size >= request.nodes)
                waste[recipe["name"]] = (bool(offer.gpus) and not request.gpus, size)
        return [
            r for r in recipes if r["name"] in waste and waste[r["name"]] == min(waste.values())
        ]


def _meant(
    header: Header,
    needs: Needs,
    recipes: Sequence[Recipe],
    workers: Callable[[], Sequence[WorkerView]],
    chosen: dict[str, Any],
) -> list[Recipe]:
    """The queues that have the script's partition, features and type of GPU.

    A wish that only hand-started workers meet becomes an option in `chosen`. One that nothing
    meets is refused if the queues name something else in its place, and else ignored.
    """
    meant = list(recipes)
    if wish := needs.partition:
        if found := _in_partition(wish, meant):
            meant = found
        elif names := [n for n in wish.any_of if any(n in w["allocs"] for w in workers())]:
            chosen["alloc"] = names
        else:
            _unmet(header, wish, [recipe["partition"] for recipe in meant if recipe["partition"]])
    for wish in (*needs.features, *filter(None, [needs.gpu_type])):
        if found := [recipe for recipe in meant if _has_feature(recipe, wish.any_of)]:
            meant = found
        elif tags := [t for t in wish.any_of if any(t in w["tags"] for w in workers())]:
            chosen["tags"] = (*chosen.get("tags", ()), tags[0])
        else:
            named = [recipe["constraint"] for recipe in meant]
            if wish is needs.gpu_type:
                named = [recipe["gpu_type"] for recipe in meant if Offer(*recipe["offer"]).gpus]
            _unmet(header, wish, list(filter(None, named)) if all(named) else [])
    for extra in needs.extras:
        meant = [recipe for recipe in meant if _has_extra(recipe, needs, extra)]
        if not meant:
            with header.at(extra.line):
                raise Refused(
                    f"only an allocation can ask for {extra.typed}, and no fitting queue does. Add "
                    "it to a queue's `extra_args`, or choose a queue with --alloc."
                    + " pq counts a licence itself under `server: resources`."
                    * bool(extra.licences)
                )
    return meant


def _in_partition(wish: Wish, recipes: Sequence[Recipe]) -> list[Recipe]:
    found = [recipe for recipe in recipes if recipe["partition"] in wish.any_of]
    return found or [recipe for recipe in recipes if recipe["name"] in wish.any_of]


def _has_feature(recipe: Recipe, any_of: Sequence[str]) -> bool:
    """Whether each of the queue's nodes surely has one of these."""
    terms = re.split("[&,:]", recipe["constraint"] or "")
    features = {*terms, *Offer(*recipe["offer"]).tags, recipe["gpu_type"]}
    return any(w in features or any(_has_as_much(term, w) for term in terms) for w in any_of)


def _has_as_much(offered: str, wanted: str) -> bool:
    """For two sizes of a PBS resource, such as `scratch=1tb` and `scratch=10gb`."""
    have, want = (_AMOUNT.fullmatch(term) for term in (offered, wanted))
    return bool(have and want and have[1] == want[1] and pbs_bytes(have[2]) >= pbs_bytes(want[2]))


def _has_extra(recipe: Recipe, needs: Needs, extra: Extra) -> bool:
    try:
        offered = needs.extras_of_queue(recipe.get("extra_args", ()), recipe["constraint"])
    except Refused:  # its words are for another batch system
        return False
    return extra.is_met_by(offered)


def _unmet(header: Header, wish: Wish, others: list[str]) -> None:
    wanted = " or ".join(wish.any_of)
    if not others:
        header.ignore(wish.line, wish.typed, f"no queue or worker names {wanted}")
        return
    with header.at(wish.line):
        raise Refused(
            f"no queue has {wanted}, only {', '.join(dict.fromkeys(others))}. "
            "Add one to the queue file, or choose one with --alloc."
        )
