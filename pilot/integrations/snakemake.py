"""A Snakemake executor: each job of the workflow is a pq job."""

import asyncio
import math
import os
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Optional

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

import pilot  # its names load lazily, which matters as every Snakemake command imports this
from pilot.integrations import _snakemake_wrapper
from pilot.integrations._snakemake_journal import LIVE, Earlier, Entry, Journal, members
from pilot.integrations._snakemake_resources import request_of
from pilot.integrations._snakemake_submit import submit

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # listings show the command, and these may be secrets
    auto_deploy_default_storage_provider=False,
)

_LOGS = ".snakemake/pq_logs"
_JOBS_PER_SECOND = 1000  # each such number of active jobs adds a second between status checks
_MOST_WRAPPER_MB = 1024  # a Snakemake that takes more holds a large DAG, which no job's does


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    # Snakemake makes the option from this annotation, and knows only `Optional`.
    wrapper_mem_mb: Optional[int] = field(  # noqa: UP045
        default=None,
        metadata={
            "help": "Memory that is added to each rule's, for the Snakemake that runs it on the "
            "node. By default it is a little more than this Snakemake takes at its start."
        },
    )


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("The pq executor has no --immediate-submit. Leave it out.")
        chosen = self.executor_settings and self.executor_settings.wrapper_mem_mb
        self._wrapper_mb: int = _measured_wrapper_mb() if chosen is None else chosen
        if self._wrapper_mb < 0:
            raise WorkflowError("--pq-wrapper-mem-mb is negative. Give 0 or more.")
        self._logs = os.path.abspath(_LOGS)
        # Snakemake's own list is empty during a status check, so a cancel could miss jobs.
        self._unended: dict[int, pilot.Job] = {}
        self._notes: set[str] = set()
        self._server_is_away = False
        try:
            self._client = pilot.Client()
            self._journal = Journal(self.workflow, self._client)
            for earlier in self._journal.load():
                if earlier.is_wanted:
                    self._unended[earlier.job.id] = earlier.job
                else:
                    self._cancel_outdated(earlier)
        except pilot.PilotError as error:
            raise WorkflowError(f"pq: {error}") from None

    def get_python_executable(self) -> str:
        python: str = super().get_python_executable()
        return _snakemake_wrapper.PYTHON if python == sys.executable else python

    def run_job(self, job: JobExecutorInterface) -> None:
        taken, in_the_way = self._journal.take(job)
        entries: list[Entry] = [*taken]
        if taken:
            if job.is_group() and (attempt := max(each.attempt for each in job.jobs)) > job.attempt:
                job.attempt = attempt
        else:
            try:
                entries.append(self._submit(job, in_the_way))
            except pilot.Refused as error:
                self._report_error(SubmittedJobInfo(job), f"pq: {error}")
                return
            except pilot.PilotError as error:
                raise WorkflowError(f"pq: {error}") from None
            getattr(self.workflow, "async_run", asyncio.run)(self._record_metadata(job))
        ids = ", ".join(str(entry.job.id) for entry in entries)
        origin = ", which an earlier Snakemake submitted" if taken else ""
        self.logger.info(f"Job {job.jobid} is pq job {ids}{origin}.")
        canceled = [earlier for earlier in in_the_way if not earlier.is_wanted]
        aux = {"jobs": {entry.job for entry in entries}, "entries": [*entries, *canceled]}
        self.report_job_submission(SubmittedJobInfo(job, ids, aux=aux))

    async def check_active_jobs(
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncIterator[SubmittedJobInfo]:
        # Snakemake waits ten seconds, to spare a batch system. pq's server can be asked more often.
        self.next_seconds_between_status_checks = min(
            self.workflow.remote_execution_settings.seconds_between_status_checks,
            1 + len(active_jobs) / _JOBS_PER_SECOND,
        )
        remaining = dict(enumerate(active_jobs))
        if remaining:
            self._settle(remaining)
        for info in remaining.values():
            yield info

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        try:
            for job in list(self._unended.values()):
                with suppress(pilot.Refused):  # it has been forgotten
                    job.cancel()
        except pilot.ServerUnavailable as error:
            self.logger.error(f"pq: {error} Then end the workflow's jobs with `pq cancel`.")

    def shutdown(self) -> None:
        super().shutdown()
        self._client.close()

    def _cancel_outdated(self, earlier: Earlier) -> None:
        if earlier.state in LIVE and earlier.job.cancel():
            self.logger.info(
                f"Canceled pq job {earlier.job.id} of an earlier Snakemake, since "
                f"{earlier.job.name} has changed or is forced."
            )

    def _submit(self, job: Any, in_the_way: list[Earlier]) -> Entry:
        for earlier in in_the_way:  # a checkpoint may have added this job only now
            if not earlier.is_wanted:
                self._cancel_outdated(earlier)
        wrappers_mb = self._wrapper_mb * _wrappers(job)
        key = self._journal.add(job)
        options = {"key": key, "after_any": [earlier.job for earlier in in_the_way] or None}
        try:
            try:
                submitted = self._submit_with(job, wrappers_mb, options)
            except pilot.Refused:  # a rule may ask for all of a node's memory
                submitted = self._submit_with(job, 0, options)
        except pilot.Refused:
            self._journal.remove(key)
            raise
        self._unended[submitted.id] = submitted
        self._journal.add_id(entry := Entry(submitted, key))
        return entry

    def _submit_with(self, job: Any, wrappers_mb: int, options: dict[str, Any]) -> "pilot.Job":
        request, log = request_of(job, wrappers_mb), f"{self._logs}/{{job}}.log"
        code = self.format_job_exec(job)
        if request.lines:
            # pq makes a site's folder such as /scratch/$SLURM_JOB_ID if the script's text names it.
            lines = (
                line for each in members(job) for line in (each.rule.shellcmd or "").split("\n")
            )
            code += "".join(f"\n# In the rule: {line}" for line in lines if "SLURM_JOB" in line)
        submitted = submit(
            self._client,
            request,
            code,
            os.path.join(self.tmpdir, f"{options['key']}.sh"),
            name=job.name,
            cwd=self.workflow.workdir_init,  # from which `--directory` and `workdir:` count
            env=self.envvars(),
            stdout=log,
            stderr=log,
            **options,
        )
        for note in request.notes:
            if note not in self._notes:
                self._notes.add(note)
                self.logger.warning(f"pq, first for {job.name}: {note}")
        return submitted

    async def _record_metadata(self, job: Any) -> None:
        """Stores the job's code, params and inputs, as Snakemake does when it sees a job end.

        Without them, the outputs of a job that ends while Snakemake is away would pass for those
        of a rule that has changed since. The outputs are marked as incomplete right after this.
        """
        for member in members(job):
            await self.workflow.persistence.finished(member)
            member.register()

    def _settle(self, remaining: dict[int, SubmittedJobInfo]) -> None:
        """Reports the jobs that have ended, and removes them. Does nothing without a server."""
        jobs = {index: info.aux["jobs"] for index, info in remaining.items()}
        try:
            live = set(self._client.jobs(set().union(*jobs.values()), state=LIVE))
            for index, own in jobs.items():
                if live.isdisjoint(own) and self._report(remaining[index]):
                    for entry in remaining.pop(index).aux["entries"]:
                        self._unended.pop(entry.job.id, None)
                        self._journal.remove(entry.key)
        except pilot.ServerUnavailable as error:
            if not self._server_is_away:
                self.logger.warning(f"pq: {error} Waiting for it.")
            self._server_is_away = True
        else:
            self._server_is_away = False

    def _report(self, info: SubmittedJobInfo) -> bool:
        """Tells Snakemake how a job ended. False if `pq retry` has revived it meanwhile."""
        try:
            tasks = [task for job in info.aux["jobs"] for task in job.tasks()]
        except pilot.Refused as error:
            self._report_error(info, f"pq: {error}")
            return True
        if any(task.state not in ("finished", "failed", "canceled") for task in tasks):
            return False
        if task := next((task for task in tasks if task.state != "finished"), None):
            cause = ": ".join(filter(None, (task.reason, task.message)))
            message = f"pq job {task.job} {task.state} ({cause}). See `pq why {task.job}`."
            logs = [f"{self._logs}/{task.job}.log"] if task.attempt else []
            self._report_error(info, message, aux_logs=logs)
        else:
            self.report_job_success(info)
        return True

    def _report_error(self, info: SubmittedJobInfo, message: str, **more: Any) -> None:
        if info.job.is_group():  # Snakemake leaves out the message of a group
            self.logger.error(f"Group {info.job.name}: {message}")
        self.report_job_error(info, msg=f"{message} ", **more)


def _measured_wrapper_mb() -> int:
    """A job's Snakemake reads the same Snakefile as this one, so it takes about as much."""
    import psutil

    own: float = psutil.Process().memory_info().rss / 2**20
    # Rounded, since the server schedules equal requests together.
    return min(math.ceil(own * 1.2 / 32) * 32, _MOST_WRAPPER_MB)


def _wrappers(job: Any) -> int:
    """How many Snakemakes run at once for it. In a group, some rules get one of their own."""
    levels = job.toposorted if job.is_group() else ()
    own = (sum(bool(each.is_run or each.is_shadow) for each in level) for level in levels)
    return 1 + max(own, default=0)
