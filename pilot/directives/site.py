"""Finds the queues that a script's partition and constraints stand for."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pilot.directives.header import Header
from pilot.directives.needs import Needs, Wish
from pilot.model.errors import Refused
from pilot.model.matching import Offer, mismatches
from pilot.model.options import make_template
from pilot.protocol.views import Recipe, WorkerView

_AMOUNTS = ("nodes", "cpus", "gpus", "mem", "ranks_per_node", "resources", "tags", "not_tags")
_TIMES = ("time", "min_time", "signal")


def placed(
    header: Header,
    needs: Needs,
    overrides: Mapping[str, Any],
    recipes: Sequence[Recipe],
    workers: Sequence[WorkerView],
) -> dict[str, Any]:
    """The first layout that fits a queue, with options that pin it to the queues meant."""
    chosen: dict[str, Any] = {}
    if "alloc" in overrides:
        names = overrides["alloc"].replace(",", " ").split()
        meant = [recipe for recipe in recipes if recipe["name"] in names]
    else:
        meant = _meant(header, needs, recipes, workers, chosen)
    layouts = needs.layouts or [{}]
    for layout in layouts:
        if fitting := _least_wasteful(meant, {**needs.options, **layout, **overrides}):
            break
    else:
        layout, fitting = layouts[0], meant  # so that the server gives its reasons
    if len(meant) < len(recipes) or (needs.partition and _in_partition(needs.partition, meant)):
        chosen.setdefault("alloc", [recipe["name"] for recipe in fitting])
    return {**layout, **chosen}


def _meant(
    header: Header,
    needs: Needs,
    recipes: Sequence[Recipe],
    workers: Sequence[WorkerView],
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
        elif names := [n for n in wish.any_of if any(n in w["allocs"] for w in workers)]:
            chosen["alloc"] = names
        else:
            _unmet(header, wish, [recipe["partition"] for recipe in meant if recipe["partition"]])
    for wish in (*needs.features, *filter(None, [needs.gpu_type])):
        if found := [recipe for recipe in meant if _features(recipe) & set(wish.any_of)]:
            meant = found
        elif tags := [t for t in wish.any_of if any(t in w["tags"] for w in workers)]:
            chosen["tags"] = (*chosen.get("tags", ()), tags[0])
        else:
            named = [recipe["constraint"] for recipe in meant]
            if wish is needs.gpu_type:
                named = [recipe["gpu_type"] for recipe in meant if Offer(*recipe["offer"]).gpus]
            _unmet(header, wish, list(filter(None, named)) if all(named) else [])
    return meant


def _in_partition(wish: Wish, recipes: Sequence[Recipe]) -> list[Recipe]:
    found = [recipe for recipe in recipes if recipe["partition"] in wish.any_of]
    return found or [recipe for recipe in recipes if recipe["name"] in wish.any_of]


def _features(recipe: Recipe) -> set[str | None]:
    """What each of the queue's nodes surely has."""
    terms = re.split("[&,:]", recipe["constraint"] or "")
    return {*terms, *Offer(*recipe["offer"]).tags, recipe["gpu_type"]}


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


def _least_wasteful(recipes: Sequence[Recipe], options: Mapping[str, Any]) -> list[Recipe]:
    """The fitting queues that waste least, so that small tasks stay off large allocations.

    The server chooses in the same way for a task that names no queue.
    """
    asked = {keyword: options.get(keyword) for keyword in (*_AMOUNTS, *_TIMES)}
    request = make_template(asked, "/", b"").request
    waste = {}
    for recipe in recipes:
        offer = Offer(*recipe["offer"])
        if not mismatches(request, offer):
            size = min(size for size in recipe["sizes"] if size >= request.nodes)
            waste[recipe["name"]] = (bool(offer.gpus) and not request.gpus, size)
    return [r for r in recipes if r["name"] in waste and waste[r["name"]] == min(waste.values())]
