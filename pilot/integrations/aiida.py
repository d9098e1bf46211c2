"""AiiDA's scheduler plugin `pq`. It uses the command alone, so it works through any transport."""

import json
import math
import re
import shlex
from datetime import datetime
from typing import Any

from aiida.engine import CalcJob, ExitCode
from aiida.schedulers import SchedulerError
from aiida.schedulers.datastructures import JobInfo, JobState, JobTemplate, NodeNumberJobResource

try:
    from aiida.schedulers.plugins.bash import BashCliScheduler
except ImportError:  # up to AiiDA 2.6, the base class had these hooks
    from aiida.schedulers import Scheduler as BashCliScheduler  # type: ignore[assignment]

_REFUSED, _NO_SERVER = 2, 3  # pq's exit codes
_STATES = {"waiting": JobState.QUEUED, "running": JobState.RUNNING}
_EXIT_CODES = {
    "memory": "ERROR_SCHEDULER_OUT_OF_MEMORY",
    "timeout": "ERROR_SCHEDULER_OUT_OF_WALLTIME",
    "walltime": "ERROR_SCHEDULER_OUT_OF_WALLTIME",
    "worker_lost": "ERROR_SCHEDULER_NODE_FAILURE",
}


class PqJobResource(NodeNumberJobResource):
    """AiiDA's standard resources, and `num_gpus_per_machine`."""

    _default_fields = (*NodeNumberJobResource._default_fields, "num_gpus_per_machine")  # type: ignore[assignment]

    @classmethod
    def validate_resources(cls, **kwargs: Any) -> Any:
        resources = super().validate_resources(**kwargs)
        ranks = resources.num_mpiprocs_per_machine
        per_rank, cores = resources.num_cores_per_mpiproc, resources.num_cores_per_machine
        if per_rank is not None and per_rank < 1:
            raise ValueError("`num_cores_per_mpiproc` must be at least one.")
        if cores is not None and (cores < ranks or (per_rank and cores != ranks * per_rank)):
            raise ValueError(
                f"`num_cores_per_machine` is {cores}, but the ranks of a machine take "
                f"{ranks * (per_rank or 1)}."
            )
        if (resources.num_gpus_per_machine or 0) != float(kwargs.get("num_gpus_per_machine") or 0):
            raise ValueError(
                "`num_gpus_per_machine` must be whole. For a share of a GPU, put "
                "`#PQ --gpus 0.5` in `custom_scheduler_commands`."
            )
        return resources


class PqScheduler(BashCliScheduler):
    """Runs calculations as pq jobs, inside allocations that pq buys and shares between them."""

    _logger = BashCliScheduler._logger.getChild("pq")
    _features = {"can_query_by_user": False}  # noqa: RUF012
    _job_resource_class = PqJobResource

    def _get_submit_script_header(self, job_tmpl: JobTemplate) -> str:
        resources: Any = job_tmpl.job_resource
        ranks = resources.num_mpiprocs_per_machine
        cpus = resources.num_cores_per_machine or ranks * (resources.num_cores_per_mpiproc or 1)
        stdout, custom = job_tmpl.sched_output_path, job_tmpl.custom_scheduler_commands or ""
        # `#PQ --cpus` would win over such lines as `#SBATCH --exclusive`, and so drop them.
        has_sbatch = re.search(r"^#SBATCH\s+-", custom, re.MULTILINE)
        options = {
            "name": job_tmpl.job_name,
            "alloc": job_tmpl.queue_name,
            "nodes": resources.num_machines,
            "ranks-per-node": ranks,
            "cpus": None if has_sbatch else cpus,
            "gpus": resources.num_gpus_per_machine,
            "mem": job_tmpl.max_memory_kb and f"{job_tmpl.max_memory_kb}K",
            "time": job_tmpl.max_wallclock_seconds and f"{job_tmpl.max_wallclock_seconds}s",
            "priority": job_tmpl.priority,
            # A restarted calculation would find the files of its first attempt in its folder.
            "max-restarts": None if job_tmpl.rerunnable else "0",
            "stdout": stdout,
            "stderr": stdout if job_tmpl.sched_join_files else job_tmpl.sched_error_path,
        }
        lines = [
            f"#PQ --{name}={shlex.quote(str(value))}" for name, value in options.items() if value
        ]
        flags = {
            "clean-env": job_tmpl.import_sys_environment is False,
            "hold": job_tmpl.submit_as_hold,
            "notify": job_tmpl.email_on_terminated,
        }
        lines += [f"#PQ --{name}" for name, is_set in flags.items() if is_set]
        if has_sbatch:
            lines.append(f"#SBATCH --cpus-per-task={math.ceil(cpus / ranks)}")
        for name in ("account", "qos", "email"):
            if value := job_tmpl.get(name):
                self.logger.warning(
                    "pq ignores %s=%s, as its queue file decides that.", name, value
                )
        return "\n".join(filter(None, [*lines, custom]))

    def _get_submit_command(self, submit_script: str) -> str:
        # The folder is this calculation's alone, so a submit that AiiDA repeats finds its job.
        return f'pq submit --key "aiida:$(pwd -P)" -- {submit_script}'

    def _parse_submit_output(self, retval: int, stdout: str, stderr: str) -> str | ExitCode:
        if retval == _REFUSED:  # AiiDA's only code for a submission that it need not repeat
            code: ExitCode = CalcJob.exit_codes.ERROR_SCHEDULER_INVALID_ACCOUNT
            return code._replace(message=f"pq refused the job. {stderr.strip()}")
        job = stdout.strip().rpartition("\n")[2]  # login scripts may print before it
        if retval or not job.isdecimal():
            raise _failure("submit", retval, stdout, stderr)
        if stderr.strip():
            self.logger.warning("pq submit: %s", stderr.strip())
        return job

    def _get_joblist_command(self, jobs: list[str] | None = None, user: str | None = None) -> str:
        # Unlike a list of ids, a range may hold forgotten jobs, and is never too long.
        ids = [int(job) for job in jobs or ()]
        selector = f"{min(ids)}-{max(ids)}" if ids else "all"
        return _with_a_server(f"jobs {selector} --state waiting,running --json", bool(ids))

    def _parse_joblist_output(self, retval: int, stdout: str, stderr: str) -> list[JobInfo]:
        """The listed jobs. Raises on any failure, as AiiDA takes an unlisted job as done."""
        rows = None if retval else _rows(stdout)
        if rows is None:
            raise _failure("jobs", retval, stdout, stderr)
        return list(map(_job_info, rows))

    def _get_kill_command(self, jobid: str) -> str:
        return _with_a_server(f"cancel {int(jobid)}")

    def _parse_kill_output(self, retval: int, stdout: str, stderr: str) -> bool:
        if retval:
            self.logger.error(str(_failure("cancel", retval, stdout, stderr)))
        return not retval

    def _get_detailed_job_info_command(self, job_id: str) -> str:
        return _with_a_server(f"tasks {int(job_id)} --json")

    def get_detailed_job_info(self, job_id: str) -> dict[str, Any]:
        """The job's tasks. Raises if no server answers, so that AiiDA asks again."""
        info: dict[str, Any] = super().get_detailed_job_info(job_id)
        if info["retval"] not in (0, _REFUSED):
            raise _failure("tasks", **info)
        return info

    def parse_output(
        self,
        detailed_job_info: dict[str, Any] | None = None,
        stdout: str | None = None,
        stderr: str | None = None,
    ) -> ExitCode | None:
        for task in _rows((detailed_job_info or {}).get("stdout", "")) or ():
            if label := _EXIT_CODES.get(task["reason"]):
                code: ExitCode = CalcJob.exit_codes[label]
                return code
        return None


def _with_a_server(arguments: str, is_about_jobs: bool = True) -> str:
    """Shell code that runs pq, and starts the server if there is none.

    For jobs that were submitted, the folder must be there: a server in a new one would list none
    of them, and AiiDA would take them as done.
    """
    has_folder = ' && [ -d "${PQ_DIR:-$HOME/.pq}" ]' * is_about_jobs
    again = f"pq server start || exit {_NO_SERVER}; pq {arguments}"
    return (
        f"(pq {arguments}; code=$?; "
        f"if [ $code = {_NO_SERVER} ]{has_folder}; then {again}; else exit $code; fi)"
    )


def _rows(stdout: str) -> list[dict[str, Any]] | None:
    """The JSON list that ends the output, if there is one."""
    lines = stdout.splitlines()
    for start, line in enumerate(lines):
        if line.startswith("["):
            try:
                rows: list[dict[str, Any]] = json.loads("\n".join(lines[start:]))
            except ValueError:
                continue
            return rows
    return None


def _job_info(row: dict[str, Any]) -> JobInfo:
    info = JobInfo()
    info.job_id = str(row["id"])
    info.title = row["name"]
    info.job_state = _STATES[row["state"]]
    info.queue_name = ",".join(row["alloc"])
    info.annotation = row["stuck"]
    for field, key in (("submission_time", "submitted"), ("dispatch_time", "started")):
        if row[key]:
            info[field] = datetime.fromisoformat(row[key].replace("Z", "+00:00"))
    return info


def _failure(command: str, retval: int, stdout: str, stderr: str) -> SchedulerError:
    said = stderr.strip() or stdout.strip()[-500:]
    return SchedulerError(f"`pq {command}` gave no answer (exit code {retval}): {said}")
