"""The filter of `pq top`. The server applies it, or the client does for an older server."""

from collections.abc import Collection, Sequence

from pilot.model.job import STATES


class Search:
    """Words such as `failed canceled relax`: any of the states, and all of the other words."""

    def __init__(self, text: str, states: Collection[str] = STATES) -> None:
        words = text.casefold().split()
        self.states = frozenset(word for word in words if word in states) or frozenset(states)
        self.words = [word for word in words if word not in states]

    def is_in(self, *fields: str | None) -> bool:
        text = " ".join(filter(None, fields)).casefold()
        return all(word in text for word in self.words)

    def takes_job(
        self, job: int, state: str, name: str, campaign: str | None, command: Sequence[str]
    ) -> bool:
        return state in self.states and (
            not self.words or self.is_in(str(job), name, campaign and f"@{campaign}", *command)
        )

    def takes_task(self, job: int, task: int, state: str, *fields: str | None) -> bool:
        return state in self.states and (not self.words or self.is_in(f"{job}.{task}", *fields))
