"""All that `FirstNode`, `RemoteNodes` and `OtherNode` need of the machine that they run on.

They touch no clock, socket, process or file except through these. So the simulator can run them,
with its own implementations.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from pilot.model.job import Template
from pilot.protocol.messages import Run
from pilot.worker.io.event_loop import Timers
from pilot.worker.io.joins import Joins
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.peer_messages import FromFirstNode, Launch, Message
from pilot.worker.task.output import Output
from pilot.worker.task.output_files import Opened

OnOutput = Callable[[int, bytes], object]  # gets a stream's number and data
OnExit = Callable[[int], object]  # gets an exit code, or the negative number of a signal
OnTrouble = Callable[[str, str | None], object]  # gets a reason to end the run, and a message
Done = Callable[[LaunchError | None], object]
Started = Callable[["Child | LaunchError"], object]


class Child(Protocol):
    """A process that a run has started, and the pipes that carry its output."""

    @property
    def is_closed(self) -> bool:
        """Whether no more output can come."""

    def signal(self, number: int, alone: bool = False) -> None:
        """Signals its process group, or it `alone`, unless it has exited."""

    def pause(self) -> None:
        """Stops reading its output, so that it blocks once the pipes are full."""

    def resume(self) -> None: ...

    def drain(self) -> None:
        """Reads the output that is waiting, even while paused."""

    def close(self) -> None:
        """Drains the pipes and closes them."""


class LaunchRequest(Protocol):
    """An MPI launcher's request to run shell code on `host`. The launcher waits for the answer."""

    host: str
    launcher: int  # its process id

    def message(self, process: int) -> Launch:
        """The request in the form in which the other node gets it."""

    def answer(self, code: int, message: str = "") -> None: ...


class Resources(Protocol):
    """What one run holds on this node: CPUs, processes, a port and folders.

    What may block gives its outcome to `then` later. After `release`, that no longer happens.
    """

    @property
    def port(self) -> int:
        """The task's `MASTER_PORT`, on its first node."""

    @property
    def cpu_time(self) -> float: ...

    @property
    def peak_mem(self) -> int: ...

    @property
    def grace(self) -> float:
        """The seconds from SIGTERM to SIGKILL."""

    def take_cpus(self) -> None: ...

    def watch(
        self,
        on_trouble: OnTrouble,
        on_output: OnOutput,
        on_launch_request: Callable[[LaunchRequest], object] | None = None,
    ) -> None:
        """Sets the callbacks for what the processes do. `on_output` gets warnings about them."""

    def prepare(self, then: Done) -> None:
        """Sets up the run's variables and files. On its first node, it also makes its folders."""

    def make_folders(self, then: Done) -> None:
        """On another node: after `prepare`, and after the first node's."""

    def set_port(self, port: int) -> None: ...

    def share_line(self, rank: int | None = None) -> str:
        """This node's `Share` as a line, or what is known here of node `rank`'s."""

    def set_share_lines(self, lines: Sequence[str]) -> None:
        """Tells the wrappers what the run has on each of its nodes, in their order."""

    def start_command(
        self,
        on_output: OnOutput,
        on_exit: OnExit,
        then: Started,
        output: Output | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        """Starts the run's command.

        It writes straight to `output`'s files where it can, and gets `descriptors` from number 3.
        """

    def start_for_launcher(
        self, launch: Launch, on_output: OnOutput, on_exit: OnExit, then: Started
    ) -> None:
        """Starts shell code for a launcher on the first node."""

    def find_shortage(self, status: int, stderr_tail: str, then: Done) -> None:
        """After `release`: what the command, which exited by itself, was short of, if anything."""

    def signal(self, number: int, to: str | None = None) -> None:
        """Signals some of the run's processes on this node: by default those of its `--signal`."""

    def has_hanging_launcher(self, pid: int) -> bool:
        """Whether `pid` is a live launcher of this run, of a kind that waits for a dead helper."""

    def spare_srun(self, is_spared: bool) -> None:
        """Holds back srun's SIGTERM while its ranks on other nodes use their grace period."""

    def release(self, then: Callable[[], object], gently: bool = False) -> None:
        """Ends all processes, gives back the rest, and runs `then`, possibly at once.

        `gently` first gives the processes a moment to finish by themselves.
        """

    def remove_files(self, then: Callable[[], object]) -> None:
        """After `release`: removes what was made for the run, and runs `then`, possibly at once."""


class Link(Protocol):
    """A connection to another worker: in order and without gaps, until it breaks."""

    def send(self, message: FromFirstNode) -> None:
        """Does nothing once the link is broken or closed."""

    def close(self) -> None: ...


class Network(Protocol):
    """The connections between this worker and others."""

    @property
    def joins(self) -> Joins: ...

    def dial(
        self,
        contact: bytes,
        then: Callable[[Link | None], object],
        on_message: Callable[[Message], object],
        on_broken: Callable[[], object],
    ) -> None:
        """Dials a worker. Later, `then` gets the link, or None if nobody answers."""


class OutputOpener(Protocol):
    def open(self, run: Run, template: Template, then: Opened) -> None:
        """Gives `then` the output or the error, possibly at once, but not after the release."""


class Progress(Protocol):
    """The time for which a run's processes run, as opposed to its start and its cleaning up."""

    def began(self, run: int, now: float) -> None: ...

    def stopped(self, run: int, now: float) -> None: ...

    def time_limit(self, run: int) -> float | None:
        """Its `--time` at present, which `pq modify` may have changed."""


class RunHost(Protocol):
    """What the runs of one worker have in common."""

    @property
    def name(self) -> str: ...

    @property
    def worker_timeout(self) -> float: ...

    @property
    def loop(self) -> Timers: ...

    @property
    def peers(self) -> Network: ...

    @property
    def outputs(self) -> OutputOpener: ...

    @property
    def progress(self) -> Progress: ...
