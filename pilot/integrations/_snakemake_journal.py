"""Lets a restarted Snakemake take up the pq jobs of an earlier one.

Before each submit, a file is written that says what the job makes, and from what. Its name is the
job's key, since on a new or another server an id can be another job's. The file is removed when
Snakemake has been told of the job's end.
"""

import json
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pilot
from pilot.integrations._snakemake_recipe import Recipe, is_same, products, recipe

LIVE = ("waiting", "running")
_FOLDER = ".snakemake/pq_jobs"
_LONGEST_SUBMIT = 3600  # seconds


def members(job: Any) -> list[Any]:
    """The jobs of a group, or else the job itself."""
    return list(job.jobs) if job.is_group() else [job]


@dataclass(eq=False)
class Entry:
    job: "pilot.Job"
    key: str


@dataclass(eq=False)
class Earlier(Entry):
    """A job of an earlier Snakemake."""

    state: str  # when this Snakemake began
    attempt: int
    recipes: dict[str, Recipe]  # by product
    is_wanted: bool = False  # what it makes, this Snakemake would make in the same way


class Journal:
    def __init__(self, workflow: Any, client: "pilot.Client") -> None:
        self._workflow, self._dag, self._client = workflow, workflow.dag, client
        self._cache = str(workflow.sourcecache.runtime_cache_path)
        self._folder = Path(_FOLDER).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._earlier: dict[str, list[Earlier]] = {}  # by product

    def add(self, job: Any) -> str:
        """Returns the key with which to submit the job."""
        unmade = {str(path) for member in members(job) for path in member.output}
        recipes = [(products(each), recipe(each, self._cache, unmade)) for each in members(job)]
        key = f"snakemake-{uuid.uuid4().hex}"
        record = {"name": job.name, "attempt": job.attempt, "recipes": recipes}
        (self._folder / key).write_text(json.dumps(record) + "\n")
        return key

    def add_id(self, entry: Entry) -> None:
        with open(self._folder / entry.key, "a") as file:
            print(entry.job.id, file=file)

    def remove(self, key: str) -> None:
        (self._folder / key).unlink(missing_ok=True)

    def load(self) -> list[Earlier]:
        """The earlier jobs that write what this Snakemake is to make."""
        for earlier in self._find():
            for product in earlier.recipes:
                self._earlier.setdefault(product, []).append(earlier)
        concerned: dict[Earlier, list[Any]] = {}
        for job in self._dag.needrun_jobs() if self._earlier else ():
            for earlier in {each for p in products(job) for each in self._earlier.get(p, ())}:
                concerned.setdefault(earlier, []).append(job)
        for earlier, jobs in concerned.items():
            earlier.is_wanted = earlier.state != "canceled" and self._adopt(earlier, jobs)
        return list(concerned)

    def take(self, job: Any) -> tuple[list[Earlier], list[Earlier]]:
        """The earlier jobs that together do all of this job, and else those that are in its way.

        Each is handed out once, so a retry gets none.
        """
        found = [self._earlier.pop(p, []) for member in members(job) for p in products(member)]
        every = list(dict.fromkeys(earlier for some in found for earlier in some))
        if all(any(earlier.is_wanted for earlier in some) for some in found):
            return [earlier for earlier in every if earlier.is_wanted], []
        return [], every

    def _find(self) -> Iterator[Earlier]:
        import psutil

        records = dict(self._records())
        if not records:
            return
        _start_server()
        ids = [record["id"] for record in records.values()]
        jobs = set(self._client.jobs(filter(None, ids)))
        if None in ids:  # Snakemake was killed during a submit
            names = {record["name"] for record in records.values()}
            jobs.update(job for job in self._client.jobs(state=LIVE) if job.name in names)
        began = psutil.Process().create_time()
        for job in jobs:
            key = job.key or ""
            if not (record := records.pop(key, None)):
                continue
            state = job.state
            if state not in LIVE:
                self.remove(key)
            # Snakemake has judged the outputs of a job that ended before it began.
            ended = job.tasks()[0].ended if state == "finished" else None
            # A canceled job's processes may still live.
            if state in (*LIVE, "canceled") or (ended and ended.timestamp() > began):
                recipes = {product: each for made, each in record["recipes"] for product in made}
                yield Earlier(job, key, state, record["attempt"], recipes)
        for key, record in records.items():  # another Snakemake may be submitting one just now
            if record["id"] or record["written"] < began - _LONGEST_SUBMIT:
                self.remove(key)

    def _records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for path in self._folder.glob("snakemake-*"):
            try:
                text, _, rest = path.read_text().partition("\n")
                more = {"id": int(rest) if rest else None, "written": path.stat().st_mtime}
                yield path.name, json.loads(text) | more
            except (FileNotFoundError, ValueError, TypeError):  # it is being written or removed
                continue

    def _adopt(self, earlier: Earlier, jobs: list[Any]) -> bool:
        """True if it does just what these jobs would. They then go on from its attempt."""
        first = {job: job.attempt for job in jobs}
        for job in jobs:
            parents = filter(self._dag.needrun, self._dag.dependencies[job])
            if job.is_local or self._is_forced(job) or any(each not in first for each in parents):
                return False
            if earlier.state not in LIVE and not all(map(os.path.exists, job.output)):
                return False
        for job in jobs:
            job.attempt = max(job.attempt, earlier.attempt)  # its resources may depend on that
            job.reset_params_and_resources()
        if all(
            is_same(earlier.recipes.get(products(job)[0], {}), recipe(job, self._cache))
            for job in jobs
        ):
            return True
        for job in jobs:
            job.attempt = first[job]
        return False

    def _is_forced(self, job: Any) -> bool:
        """The DAG's own forced files will not do, as --rerun-incomplete adds to them."""
        settings = self._workflow.dag_settings
        files = (*settings.forcerun, *(self._dag.targetfiles if settings.forcetargets else ()))
        is_named = set(map(os.path.abspath, files)) & set(map(os.path.abspath, job.output))
        return bool(is_named) or job.rule in self._dag.forcerules


def _start_server() -> None:
    """What ended Snakemake may have ended the server too, while the jobs ran on."""
    command = [sys.executable, "-P", "-m", "pilot", "server", "start"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise pilot.ServerUnavailable(done.stderr.strip().removeprefix("pq: "))
