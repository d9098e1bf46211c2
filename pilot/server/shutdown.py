"""`pq server stop`: workers end their tasks, which will run again; then allocations end."""

from dataclasses import replace

from pilot.server.state import State

_WORKERS_PATIENCE = 15.0  # tasks get ten seconds' grace
_PATIENCE = 30.0
_TEARDOWN_PATIENCE = 90.0
_POLL = 2.0


class Shutdown:
    def __init__(self, why: str, now: float) -> None:
        self._why = why
        self._began = now
        self._state: State | None = None

    def advance(self, state: State, now: float) -> bool:
        """Takes the next step, and returns whether the stop is over.

        Allocations that could not be canceled in time are left to the next server.
        """
        if state is not self._state:
            self._begin(state, now)
        age, live = now - self._began, list(state.supply.live.values())
        for worker in list(state.registry.workers.values()) if age >= _WORKERS_PATIENCE else ():
            state.sessions.lose(worker, self._why, now)
        for allocation in live:
            if not allocation.workers and not (allocation.joined and allocation.queue.teardown):
                state.allocator.hasten(allocation, now)
        state.allocator.tick(now)
        tears_down = any(allocation.queue.teardown for allocation in live)
        out_of_time = age >= (_TEARDOWN_PATIENCE if tears_down else _PATIENCE)
        return out_of_time or not (live or state.registry.workers)

    def _begin(self, state: State, now: float) -> None:
        self._state = state
        state.outcomes.is_stopping = True
        state.sessions.closed = self._why
        settings = state.supply.settings
        settings = replace(settings, poll_interval=min(settings.poll_interval, _POLL))
        state.allocator.configure(state.supply.queues, settings, now)
        for worker in state.registry.workers.values():
            state.registry.stop(worker, self._why)
        for allocation in state.supply.live.values():
            state.allocator.release(allocation, self._why, now)
