"""Gives a task its submitter's resource limits."""

import resource
from collections.abc import Sequence
from typing import NamedTuple

from pilot.hardware.limits import RESOURCES, Limits, soft_limits

_NONE = resource.RLIM_INFINITY
_NAMES = {number: name for name, number in RESOURCES.items()}
# Lowering these even for a moment could harm the worker. Each has ulimit's option and unit.
_HARMFUL = {
    **{resource.RLIMIT_CPU: ("t", 1), resource.RLIMIT_FSIZE: ("f", 1024)},
    **{resource.RLIMIT_DATA: ("d", 1024), resource.RLIMIT_AS: ("v", 1024)},
    **{resource.RLIMIT_NPROC: ("u", 1), resource.RLIMIT_STACK: ("s", 1024)},
}
_REMEMBERED = 64


class Change(NamedTuple):
    resource: int
    task: tuple[int, int]  # soft and hard
    worker: tuple[int, int]


class Plan(NamedTuple):
    """How a process gets its limits."""

    inherited: Sequence[Change] = ()  # the worker has these itself while it starts the process
    by_shell: Sequence[Change] = ()  # a shell sets these, and then becomes the process
    warnings: Sequence[str] = ()

    def for_descriptors(self, highest: int) -> "Plan":
        """A worker with many open files cannot lower its own limit on them."""
        for change in self.inherited:
            if change.resource == resource.RLIMIT_NOFILE and highest >= change.task[0] // 2:
                others = [each for each in self.inherited if each is not change]
                return Plan(others, (*self.by_shell, change))
        return self

    def shell_words(self) -> list[str]:
        units = _HARMFUL | {resource.RLIMIT_NOFILE: ("n", 1)}
        settings = (
            f"ulimit -S -{units[each.resource][0]} {each.task[0] // units[each.resource][1]}"
            for each in self.by_shell
        )
        return ["/bin/bash", "-p", "-c", f'{" && ".join(settings)} && exec "$@"', "pq"]


class TaskLimits:
    def __init__(self, original: Limits) -> None:
        """`original` is what the worker was started with."""
        self._original = dict(original)
        self._own: dict[int, int] = {}
        self._plans: dict[tuple[Limits, tuple[int, ...]], Plan] = {}

    def plan(self, wanted: Limits, shared: tuple[int, ...] = ()) -> Plan:
        """A limit `shared` with the server is the login node's, and only ever raises the node's.

        Sites cap CPU time and memory on login nodes, and keep those caps from their batch jobs.
        """
        if (plan := self._plans.get((wanted, shared))) is None:
            if len(self._plans) >= _REMEMBERED:
                self._plans.clear()
            plan = self._plans[wanted, shared] = self._plan(wanted, shared)
        return plan

    def _plan(self, wanted: Limits, shared: tuple[int, ...]) -> Plan:
        inherited, by_shell, warnings = list[Change](), list[Change](), []
        # Read once, before any start: later the worker may be lending its limits to a task.
        now = self._own = self._own or dict(soft_limits())
        for each, soft in wanted:
            if each not in now:
                continue
            hard = resource.getrlimit(each)[1]
            is_changed = each not in shared
            if not is_changed:
                soft = max(soft, self._original[each], key=_height)
            if _height(soft) > _height(hard):
                soft = hard
                if is_changed:
                    warnings.append(
                        f"This node caps the limit {_NAMES[each]} at {hard}, below yours."
                    )
            if soft != now[each]:
                is_harmful = each in _HARMFUL and _height(soft) < _height(now[each])
                change = Change(each, (soft, hard), (now[each], hard))
                (by_shell if is_harmful else inherited).append(change)
        return Plan(inherited, by_shell, warnings)


def _height(limit: int) -> float:
    return float("inf") if limit == _NONE else limit
