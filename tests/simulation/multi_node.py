"""Runs the real `FirstNode`, `RemoteNodes` and `OtherNode` over made-up processes and links.

The classes here implement `pilot.worker.task.interfaces`. `Resources.check_report` has the
invariants, and `plan_mishap` what may befall a multi-node run in a storm.
"""

from collections import deque

from pilot.model.job import GRACE
from pilot.output.paths import STDOUT
from pilot.protocol import messages as m
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.peer_messages import Launch
from pilot.worker.task.first_node import FirstNode
from pilot.worker.task.other_node import OtherNode
from pilot.worker.task.output import Output
from tests.simulation.links import Network

LINE = [b"result\n"]
FLOOD = [bytes(400_000)] * 6  # more than another node may send ahead
_SIGTERM = -15
_CONTINUE = 75


class RunHost:
    """One simulated worker, as its multi-node runs see it. It is its own clock and `outputs`."""

    def __init__(self, node):
        self.node, self.world, self.name = node, node.world, node.profile.host
        self.loop = self.outputs = self
        self.progress = node.machine
        self.peers = Network(node, self)
        self.runs = {}  # the `Resources` of every multi-node run that it has had, by id
        self.prints = LINE  # what each process here prints before it exits

    @property
    def worker_timeout(self):
        return self.world.config.server.worker_timeout

    def now(self):
        return self.world.now

    def soon(self, callback):
        self.after(0, callback)

    def after(self, seconds, callback):
        self.world.after(seconds, self._call_if_alive, callback)

    def open(self, run, template, then):
        then(Output(run, (self.runs[run.id].written, None)))

    def prepare(self, execution, report):
        """The real object that runs this node's part. `report` gets its `Ended`, once checked."""
        run = execution.run
        assert run.id not in self.runs, "a run started twice on one node"
        resources = self.runs[run.id] = Resources(self, execution)

        def check_and_report(ended):
            resources.check_report(ended)
            report(ended)

        if run.node_rank:
            return OtherNode(self, resources, run, check_and_report)
        if self.world.chance(self.world.weather.multi_node):
            plan_mishap(self.world, run)
        return FirstNode(self, resources, run, execution.template, check_and_report)

    def check_all_is_over(self):
        assert all(each.report for each in self.runs.values()), "a node never reported"
        assert not self.peers.dialled, "a link outlived its run"

    def _call_if_alive(self, callback):
        if self.node.is_alive:
            callback()


class ByteCount:
    """An output file that keeps only its size."""

    size = 0

    def append(self, data):
        self.size += len(data)


class Process:
    """Prints, then exits. Its pipe holds one chunk, so while it is paused it may be stuck."""

    def __init__(self, resources, on_output, on_exit):
        self.status = None
        self.size = 0  # of all that it set out to print
        self._resources, self._on_output, self._on_exit = resources, on_output, on_exit
        self._unread = deque()
        self._code = None
        self._is_paused = False
        resources.processes.append(self)

    @property
    def is_closed(self):
        return self.status is not None and not self._unread

    def finish(self, code):
        if self.status is None and self._code is None:
            self._code = code
            self._unread += self._resources.host.prints
            self.size = sum(map(len, self._unread))
            self._flow()

    def exit(self, status):
        if self.status is None:
            self.status = status
            self._on_exit(status)
            self._resources.finish_release()

    def signal(self, number):
        assert self.status is None, "a signal for a process that has exited"
        self._resources.host.after(0.5, lambda: self.exit(_CONTINUE))

    def pause(self):
        self._is_paused = True

    def resume(self):
        self._is_paused = False
        self._resources.host.soon(self._flow)

    def drain(self):
        while self._unread:
            self._on_output(STDOUT, self._unread.popleft())

    def close(self):
        self.drain()

    def _flow(self):
        while self._unread and not self._is_paused:
            self._on_output(STDOUT, self._unread.popleft())
        if self._code is not None and len(self._unread) <= 1:
            self.exit(self._code)


class LaunchRequest:
    """Asks for a helper that takes `seconds` and exits with `code`."""

    launcher = 1

    def __init__(self, host, seconds, code, on_answer):
        self.host, self._script, self._on_answer = host, f"{seconds} {code}", on_answer
        self.code = None

    def message(self, process):
        return Launch(process=process, code=self._script, environment={}, cwd="/", agent="agent")

    def answer(self, code, message=""):
        assert self.code is None, "a launcher was answered twice"
        self.code = code
        self._on_answer()


class Resources:
    """What a run holds on one simulated node."""

    cpu_time = 0.0

    def __init__(self, host, execution):
        self.host, self.world, self.run = host, host.world, execution.run
        self.port = 0
        self.peak_mem = execution.mark
        self.processes, self.requests = [], []
        self.written = ByteCount()
        self.report = None
        self.uses_launcher = self.world.chance(0.8)
        self.launcher_hangs = self.world.chance(self.world.weather.multi_node)
        self._began = execution.started
        self._each_node = execution.template.each_node
        self._holds_cpus = self._is_ending = False
        self._on_trouble = self._on_launch_request = self._on_released = None

    grace, _has_folders = GRACE, False

    def take_cpus(self):
        self._holds_cpus = True

    def watch(self, on_trouble, on_output, on_launch_request=None):
        self._on_trouble, self._on_launch_request = on_trouble, on_launch_request

    def prepare(self, then):
        def work():
            if not self.run.node_rank:
                self.port, self._has_folders = 20_000, True

        self._later("prepare the task", work, then)

    def make_folders(self, then):
        self._later("make its folders", lambda: setattr(self, "_has_folders", True), then)

    def find_shortage(self, status, stderr_tail, then):
        then(None)

    def remove_files(self, then):
        assert not self._live_processes(), "folders were removed under a process"
        self._has_folders = False
        then()

    def signal(self, number, to=None):
        for process in (
            self._live_processes()[:1] if self._each_node or not self.run.node_rank else ()
        ):
            process.signal(number)

    def set_port(self, port):
        self.port = port

    def share_line(self, rank=None):
        return f"{self.run.nodes[self.run.node_rank if rank is None else rank].host}|"

    def set_share_lines(self, lines):
        assert list(lines) == [f"{node.host}|" for node in self.run.nodes]

    def start_command(self, on_output, on_exit, then, output=None, descriptors=()):
        self._later("run the command", lambda: self._start_command(on_output, on_exit), then)

    def start_for_launcher(self, launch, on_output, on_exit, then):
        self._later("run the helper", lambda: self._start_helper(launch, on_output, on_exit), then)

    def _start_command(self, on_output, on_exit):
        assert self.port, "a command started without the task's port"
        assert self._has_folders, "a command started without its folders"
        assert not self.processes, "a command started twice"
        assert self._each_node or not self.run.node_rank
        process = self._start(on_output, on_exit)
        self.host.node.running[self.run.id].has_begun = True
        seconds, code = self.world.scripts[self.run.name](self.run)
        if self.uses_launcher and not self._each_node:
            self.host.soon(lambda: self._act_as_launcher(process, seconds, code))
        else:
            self.host.after(seconds, lambda: process.finish(code))
        return process

    def _start_helper(self, launch, on_output, on_exit):
        process = self._start(on_output, on_exit)
        seconds, code = launch.code.split()
        self.host.after(float(seconds), lambda: process.finish(int(code)))
        return process

    def has_hanging_launcher(self, pid):
        return self.processes[0].status is None

    def spare_srun(self, is_spared):
        """No srun runs here."""

    def release(self, then, gently=False):
        assert not self._is_ending, "released twice"
        self._is_ending, self._on_released = True, then
        for process in self._live_processes():
            is_stubborn = self.world.chance(self.world.weather.multi_node / 4)
            seconds = GRACE if is_stubborn else self.world.random.choice((0.01, 0.5, 3))
            self.host.after(seconds, lambda process=process: process.exit(_SIGTERM))
        self.finish_release()

    def finish_release(self):
        if self._on_released and not self._live_processes():
            then, self._on_released, self._holds_cpus = self._on_released, None, False
            then()

    def exceed_memory(self):
        if self.host.node.is_alive and self._live_processes() and not self._is_ending:
            self._on_trouble(m.MEMORY, f"It used too much memory on {self.host.name}.")

    def check_report(self, ended):
        assert not self.report, "a node reported twice"
        self.report = ended
        peers = self.host.peers
        assert not self._holds_cpus and not self._live_processes(), "a report came too early"
        assert not self._has_folders, "folders were left behind"
        assert all(process.is_closed for process in self.processes), "output was left unread"
        assert all(each.code is not None for each in self.requests), "a launcher got no answer"
        assert self.run.id not in peers.joins, "a run is still expected"
        assert all(link.run != self.run.id for link in peers.dialled), "a link outlived its run"
        if not self.run.node_rank:
            self._check_other_nodes(ended)

    def _check_other_nodes(self, ended):
        hosts = [host for host in hosts_of(self.world, self.run)[1:] if self.run.id in host.runs]
        others = [host.runs[self.run.id] for host in hosts]
        for other in others:
            if other.host.node.is_alive and self.run.id not in other.host.peers.disturbed:
                assert not other._live_processes(), "a process outlived its run on another node"
        if "cannot reach" in (ended.message or ""):
            assert any(
                host.peers.cut_until > self._began or not host.node.is_alive
                for host in hosts_of(self.world, self.run)
            ), "a sound network was blamed"
        if (ended.reason, ended.exit_code) == (m.EXIT, 0):
            processes = [process for each in (self, *others) for process in each.processes]
            count = len(self.run.nodes) if self._each_node or self.uses_launcher else 1
            assert [each.status for each in processes] == [0] * count, "a false success"
            assert self.written.size == sum(each.size for each in processes), "output was lost"

    def _live_processes(self):
        return [process for process in self.processes if process.status is None]

    def _start(self, on_output, on_exit):
        assert self._holds_cpus and not self._is_ending, "a process started after its run's end"
        return Process(self, on_output, on_exit)

    def _later(self, what, work, then):
        """As in the worker, a result that comes after the release is dropped."""

        def finish():
            if self._is_ending:
                return
            if self.world.chance(self.world.weather.multi_node / 20):
                then(LaunchError(what, "the node is out of order"))
            else:
                then(self.host.node.shortage(self.run, what) or work())

        assert not self._is_ending, "work began after its run's end"
        self.host.after(self.world.launch_delay(), finish)

    def _act_as_launcher(self, process, seconds, code):
        """As mpirun: a helper on every other node, and the first one's failure is its own."""

        def answered():
            codes = [request.code for request in self.requests]
            if any(codes) and not self.launcher_hangs:
                self.host.soon(lambda: process.finish(next(filter(None, codes))))
            elif set(codes) == {0}:
                self.host.soon(lambda: process.finish(0))

        if process.status is None:
            nodes = self.run.nodes[1:]
            self.requests = [LaunchRequest(node.host, seconds, code, answered) for node in nodes]
            for request in self.requests:
                self._on_launch_request(request)


def hosts_of(world, run):
    return [world.nodes[int(node.contact)].host for node in run.nodes]


def plan_mishap(world, run):
    """Picks one of the run's nodes and one mishap, for a time from a millisecond to 20 s away."""
    dice = world.random
    host = dice.choice(hosts_of(world, run))

    def cut_from_workers():
        host.peers.cut_until = world.now + dice.choice((1, 5, 15, 40))

    def cut_from_all():
        cut_from_workers()
        host.node.cut_until = host.peers.cut_until

    def break_links():
        host.peers.sever_all(is_silent=dice.random() < 0.5)

    def die():
        if host.node.is_alive:
            host.node.die()

    def exceed_memory():
        if run.id in host.runs:
            host.runs[run.id].exceed_memory()

    def flood():
        host.prints = FLOOD
        world.after(10, setattr, host, "prints", LINE)

    mishaps = (cut_from_workers, cut_from_all, break_links, die, exceed_memory, flood)
    world.after(10 ** dice.uniform(-3, 1.3), dice.choice((*mishaps, host.node.terminate)))
