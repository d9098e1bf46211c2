"""A Snakemake executor: each job of the workflow is a pq job."""

import math
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface
from snakemake_interface_executor_plugins.settings import CommonSettings

import pilot  # its names load lazily, which matters as every Snakemake command imports this

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # listings show the command, and these may be secrets
    auto_deploy_default_storage_provider=False,
)

_LOGS = ".snakemake/pq_logs"
_JOBS_PER_SECOND = 1000  # each such number of active jobs adds a second between status checks


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("The pq executor has no --immediate-submit. Leave it out.")
        try:
            self._client = pilot.Client()
        except pilot.PilotError as error:
            raise WorkflowError(f"pq: {error}") from None
        self._logs = os.path.abspath(_LOGS)
        # Snakemake's own list is empty during a status check, so a cancel could miss jobs.
        self._unended: dict[int, pilot.Job] = {}
        self._server_is_away = False

    def run_job(self, job: JobExecutorInterface) -> None:
        log = f"{self._logs}/{{job}}.log"
        try:
            submitted = self._client.submit(
                ["/bin/sh", "-c", self.format_job_exec(job)],
                name=job.name,
                cwd=self.workflow.workdir_init,  # from which `--directory` and `workdir:` count
                env=self.envvars(),
                stdout=log,
                stderr=log,
                **_options_of(job),
            )
        except pilot.Refused as error:
            self.report_job_error(SubmittedJobInfo(job), msg=f"pq: {error} ")
            return
        except pilot.PilotError as error:
            raise WorkflowError(f"pq: {error}") from None
        self._unended[submitted.id] = submitted
        self.logger.info(f"Job {job.jobid} is pq job {submitted.id}.")
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=str(submitted.id)))

    async def check_active_jobs(
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncIterator[SubmittedJobInfo]:
        # Snakemake waits ten seconds, to spare a batch system. pq's server can be asked more often.
        self.next_seconds_between_status_checks = min(
            self.workflow.remote_execution_settings.seconds_between_status_checks,
            1 + len(active_jobs) / _JOBS_PER_SECOND,
        )
        remaining = {int(info.external_jobid): info for info in active_jobs}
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

    def _settle(self, remaining: dict[int, SubmittedJobInfo]) -> None:
        """Reports the jobs that have ended, and removes them. Does nothing without a server."""
        try:
            live = self._client.jobs(list(remaining), state=("waiting", "running"))
            for ended in sorted(remaining.keys() - {job.id for job in live}):
                if self._report(self._unended[ended], remaining[ended]):
                    del remaining[ended], self._unended[ended]
        except pilot.ServerUnavailable as error:
            if not self._server_is_away:
                self.logger.warning(f"pq: {error} Waiting for it.")
            self._server_is_away = True
        else:
            self._server_is_away = False

    def _report(self, job: "pilot.Job", info: SubmittedJobInfo) -> bool:
        """Tells Snakemake how a job ended. False if `pq retry` has revived it meanwhile."""
        try:
            (task,) = job.tasks()
        except pilot.Refused as error:
            self.report_job_error(info, msg=f"pq: {error} ")
            return True
        if task.state == "finished":
            self.report_job_success(info)
        elif task.state in ("failed", "canceled"):
            cause = ": ".join(filter(None, (task.reason, task.message)))
            message = f"pq job {job.id} {task.state} ({cause}). See `pq why {job.id}`. "
            logs = [f"{self._logs}/{job.id}.log"] if task.attempt else []
            self.report_job_error(info, msg=message, aux_logs=logs)
        else:
            return False
        return True


def _options_of(job: JobExecutorInterface) -> dict[str, Any]:
    # Snakemake writes <TBD> for what depends on files that do not exist yet.
    given = {name: value for name, value in job.resources.items() if value != "<TBD>"}
    nodes, gpus = _whole(given, "nodes"), given.get("gpu", given.get("gpus"))
    ranks = None
    if tasks := _whole(given, "tasks"):
        ranks = math.ceil(tasks / (nodes or 1))
    elif nodes and not gpus:
        ranks = 1  # pq would count a rank for each of the threads
    return {
        "alloc": given.get("pq_alloc") or None,
        "tags": given.get("pq_tags") or None,
        "nodes": nodes,
        "ranks_per_node": ranks,
        "cpus": max(job.threads, 1) * (ranks or 1),
        "gpus": gpus,
        "mem": f"{given['mem_mb']}M" if given.get("mem_mb") else None,
        "time": f"{given['runtime']}m" if given.get("runtime") else None,
    }


def _whole(resources: dict[str, Any], name: str) -> int | None:
    try:
        return int(resources.get(name) or 0) or None
    except ValueError:
        raise pilot.Refused(f"The resource {name}={resources[name]} is not a number.") from None
