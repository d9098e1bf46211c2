"""A call of a wrapper, and its ways to the real command and to its worker."""

import os
import resource
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

PROGRAMS = f"{os.path.dirname(os.path.dirname(os.path.abspath(__file__)))}/bin"
SET_BY_PQ = "PQ_SET"  # lists the variables that hold only where the task runs
RLIMIT_LOCKS = 10
MARK_BITS = 32
STEP_PROCESS = b"pq-step"  # the name of the parent of the ranks that pq's own srun starts on a node


class Failure(Exception):
    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


class JobIds(NamedTuple):
    """A batch system's id as the task sees it, and its allocation's. Either may be empty."""

    own: str = ""
    allocation: str = ""

    @property
    def is_of_script(self) -> bool:
        return self.own != self.allocation


class Call(NamedTuple):
    name: str
    arguments: list[str]
    environment: dict[str, str]  # the caller's

    @classmethod
    def of_this_process(cls, name: str, libraries: str, arguments: list[str]) -> "Call":
        """`libraries` is the caller's `LD_LIBRARY_PATH=...`, which `bin/wrapper` has replaced."""
        with open("/proc/self/environ", "rb") as file:  # Python has changed `os.environ`'s locale
            entries = os.fsdecode(file.read()).split("\0")
        entries = [each for each in entries if not each.startswith("LD_LIBRARY_PATH=")]
        pairs = (entry.partition("=") for entry in (*entries, libraries))
        return cls(name, arguments, {key: value for key, equals, value in pairs if equals})

    def ids(self, prefix: str) -> JobIds:
        return JobIds(*self.environment.get(f"{prefix}PQ_JOB", "").split()[:2])

    def real(self) -> str:
        """The command that this wrapper stands in front of."""
        folders = f"{self.environment.get('PATH', '')}:{self.environment.get('PQ_WORKER_PATH', '')}"
        paths = [f"{folder}/{self.name}" for folder in folders.split(":") if folder]
        if srun := self.environment.get("SLURM_PQ_SRUN"):
            paths.append(f"{os.path.dirname(srun)}/{self.name}")
        for path in paths:
            if (
                "/pilot/worker/bin/" not in path
                and os.path.isfile(path)
                and os.access(path, os.X_OK)
            ):
                return path
        raise Failure("this node has no such command.", 127)

    def become(self, arguments: Sequence[str] | None = None, program: str = "") -> NoReturn:
        """Replaces this process with the real command, or with `program`."""
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        sys.stdout.flush()
        program = program or self.real()
        words = [program, *(self.arguments if arguments is None else arguments)]
        try:
            os.execvpe(program, words, self.environment)
        except OSError as error:
            raise Failure(f"cannot run {program}: {error.strerror}.", 127) from None

    def output_of(self, arguments: Sequence[str]) -> tuple[int, str]:
        """The real command's exit code, and what it printed."""
        import subprocess

        done = subprocess.run(
            [self.real(), *arguments], env=self.environment, stdout=subprocess.PIPE
        )
        return done.returncode, done.stdout.decode(errors="replace")

    def ask_worker(self, *request: str) -> str:
        """Has this node's worker do something to the calling task; see `task/own_requests.py`."""
        import socket

        mark = resource.getrlimit(RLIMIT_LOCKS)[0]
        name = agent_name(mark >> MARK_BITS) if mark > 0 else self.environment.get("PQ_AGENT")
        try:
            with socket.socket(socket.AF_UNIX) as worker:
                worker.connect(f"\0{name}")
                worker.sendall(os.fsencode(f"\0{' '.join(request)}\0\0"))
                worker.shutdown(socket.SHUT_WR)
                code, _, text = os.fsdecode(worker.makefile("rb").read()).partition(" ")
        except OSError:
            code = text = ""
        if code != "0":
            raise Failure(text or "the task's worker does not answer.")
        return text

    def variables_of_task(self) -> dict[str, str]:
        """pq's own, as the calling task began with them. Empty outside a task."""
        import json

        try:
            return dict(json.loads(self.ask_worker("variables")))
        except Failure:
            return {}

    def end_task(self, request: str) -> None:
        """The task's SIGTERM must spare this process: its caller may take that for a failure."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.ask_worker(request)

    def signal_task(self, name: str, to: str) -> None:
        """Signals the calling task, but not this process, whose caller waits for its exit code."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.ask_worker("signal", name, to)

    def cancel_in_array(self, tasks: Sequence[int]) -> None:
        """Cancels these tasks of the caller's own job, or all of them, through the server."""
        import subprocess

        job, python = self.environment["PQ_JOB_ID"], sys.executable
        targets = [f"{job}.{task}" for task in tasks] or [job]
        libraries = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        command = [python, "-I", "-m", "pilot", "cancel", *targets]
        done = subprocess.run(command, env=self.environment | libraries, capture_output=True)
        if done.returncode:
            raise Failure(done.stderr.decode(errors="replace").strip())

    def outside_the_task(self) -> "Call":
        """For a command that submits a batch job, which must not inherit this task's set-up."""
        from pilot.model.own_variables import without_pq_s

        listed = self.environment.get(SET_BY_PQ, "").split(",")
        kept = {
            name: value
            for name, value in without_pq_s(self.environment).items()
            if name == "PQ_DIR"
            or not (name in listed or name.startswith(("PQ_", "SLURM_PQ_", "PBS_PQ_")))
        }
        folders = kept.get("PATH", "").split(":")
        kept["PATH"] = ":".join(each for each in folders if not each.startswith(PROGRAMS))
        return self._replace(environment=kept)


def agent_name(mark_prefix: int) -> str:
    """A worker's socket, which a process can so find from its mark, whatever its variables."""
    return f"pq-agent-{mark_prefix:x}"
