"""Puts a worker together, and runs it until it leaves."""

import contextlib
import gc
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import zmq

from pilot.hardware import gpus, nvidia, nvml
from pilot.hardware.limits import soft_limits
from pilot.model.errors import NO_SPACE, PilotError, Refused, ServerUnavailable
from pilot.model.job import GRACE
from pilot.model.units import counted, format_duration, format_size
from pilot.protocol import features, wire
from pilot.protocol.access import Access, find_server, is_loopback, parse_access, read_access_file
from pilot.protocol.connection import Connection, Crowded, dial
from pilot.protocol.folder import Folder, write_private
from pilot.protocol.messages import Farewell, Profile
from pilot.version import __version__
from pilot.worker.environment.card_sizes import CardSizes
from pilot.worker.environment.setup_diff import Changes, find_changes, parse_environment
from pilot.worker.environment.site import Site, find_site
from pilot.worker.environment.variables import Environments, NodeEnvironment
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.log import log
from pilot.worker.io.peers import Peers
from pilot.worker.io.unreachable import explain
from pilot.worker.machine import WorkerMachine
from pilot.worker.node.batch_job import BatchJob, ask_seconds_left, first_task_id, read_batch_job
from pilot.worker.node.cores import FreeCores, thread_ids
from pilot.worker.node.detect import NodeResources, detect_resources
from pilot.worker.node.options import WorkerOptions
from pilot.worker.node.pools import Division, divide
from pilot.worker.node.scratch import (
    make_local_folder,
    make_scratch,
    remove_scratch,
    remove_scratches,
    room_for_values,
)
from pilot.worker.preload import preload
from pilot.worker.process.limits import TaskLimits
from pilot.worker.process.node_script import VARIABLE, NodeScript, read_node_script
from pilot.worker.process.supervisor import Supervisor
from pilot.worker.process.watchdog import (
    ENDING_SIGNALS,
    end_leftovers,
    interruptible,
    pause,
    run_with_watchdog,
)
from pilot.worker.runtime import SIGNALS, Runtime
from pilot.worker.task.agent_server import AgentServer
from pilot.worker.task.output_files import Outputs
from pilot.worker.task.services import Services
from pilot.worker.usage.gpu_reader import GpuReader

_FIRST_PATIENCE, _LAST_PATIENCE = 4.0, 16.0
_PREDECESSOR_PATIENCE = 20.0  # beyond the grace of its tasks
_FULL_DISK_PATIENCE, _SAVE_INTERVAL = 600.0, 2.0
_EXIT_REFUSED, _EXIT_NO_SERVER = 2, 3
_OBJECTS_PER_COLLECTION = 20_000  # more than a node's short tasks hold at once
_MOST_SOCKETS = 30_000  # a multi-node run takes three for each of its nodes


class _Plan(NamedTuple):
    """What is settled before the worker's own process starts."""

    options: WorkerOptions
    folder: Folder
    locate: Callable[[], Access]
    environment: Mapping[str, str]
    site: Site
    changes: Changes
    batch_job: BatchJob
    resources: NodeResources
    division: Division
    deadline: float | None
    scratch: str
    mark_prefix: int
    first_task_id: int | None
    node_script: str  # its id


def run_worker(options: WorkerOptions) -> int:
    """Runs a worker until it leaves, and returns its exit code.

    It forks, so no thread or socket may exist yet.
    """
    began = time.monotonic()
    preload()
    with open("/proc/self/environ", "rb") as file:  # Python has changed `os.environ`'s locale
        environment = parse_environment(file.read())
    os.environ.pop(VARIABLE, None)
    script = read_node_script(environment.get(VARIABLE, "")) if options.allocation else None
    folder = Folder()
    locate = _locator(options, folder)
    batch_job = BatchJob() if options.declared else read_batch_job(environment)
    if script and script.starts > 1:
        _clear_up(script, _grace(options))  # first, as an earlier worker still claims the GPUs
    resources = detect_resources(options, batch_job, environment)
    division = divide(options, resources)
    site, changes = _site(options, batch_job, environment), _changes(options, environment)
    environment.pop(VARIABLE, None)  # only now, as the baseline has it too
    deadline = _deadline(options, script, batch_job, environment, began)
    mark_prefix = script.mark_prefix if script else int.from_bytes(os.urandom(4), "big") >> 2 | 1
    scratch = make_scratch(script.scratch_name if script else "")
    plan = _Plan(
        options,
        folder,
        locate,
        environment,
        site,
        changes,
        batch_job,
        resources,
        division,
        deadline,
        scratch,
        mark_prefix,
        first_task_id(batch_job, environment),
        script.id if script else "",
    )
    try:
        return run_with_watchdog(partial(_work, plan), mark_prefix, _grace(options))
    finally:
        remove_scratch(scratch)


def _clear_up(script: NodeScript, grace: float) -> None:
    """Ends what the script's earlier workers have left, before their tasks can run again."""
    are_gone = script.await_predecessors(grace + _PREDECESSOR_PATIENCE)
    end_leftovers(script.earlier_mark_prefixes, grace)
    if are_gone:
        remove_scratches(script.scratch_name)
    else:
        log("The last worker on this node has not left yet. Starting all the same.")


def _locator(options: WorkerOptions, folder: Folder) -> Callable[[], Access]:
    if options.access == "-":
        access = parse_access(sys.stdin.buffer.read(), "Standard input")
        return lambda: access
    if options.access:
        path = os.path.abspath(options.access)
        first = read_access_file(path)

        def reread() -> Access:
            """Reads the file again, since the user may have replaced it with a newer server's."""
            try:
                return read_access_file(path) if os.path.isfile(path) else first
            except Refused:
                return first

        return reread
    if not options.allocation:
        find_server(folder)
    elif not os.path.isdir(folder.path):
        raise Refused(
            f"{os.uname().nodename} does not see {folder.path}. Set PQ_DIR to a folder that the "
            "nodes share, and start the server again."
        )
    return partial(find_server, folder)


def _site(options: WorkerOptions, batch_job: BatchJob, environment: Mapping[str, str]) -> Site:
    def saved(variable: str) -> dict[str, str] | None:
        with (
            contextlib.suppress(KeyError, FileNotFoundError),
            open(environment[variable], "rb") as file,
        ):
            return parse_environment(file.read())
        return None

    job = saved("PQ_JOB_ENVIRONMENT") if options.allocation else None
    submitted = saved("PQ_SUBMITTED_ENVIRONMENT") if job and batch_job.system else None
    batch_id = batch_job.batch_id or ""
    return find_site(batch_job.system, batch_id, job or environment, submitted, options.scratch)


def _changes(options: WorkerOptions, environment: Mapping[str, str]) -> Changes:
    if options.baseline_env is None:
        return {}
    with open(options.baseline_env, "rb") as file:
        return find_changes(parse_environment(file.read()), environment)


def _deadline(
    options: WorkerOptions,
    script: NodeScript | None,
    batch_job: BatchJob,
    environment: Mapping[str, str],
    began: float,
) -> float | None:
    if script and script.deadline is not None:
        return script.deadline
    left = None
    if options.ends_at is not None:  # the script is older, or `pq_command` has dropped its variable
        left = options.ends_at - time.time()
    elif not (options.allocation and options.walltime):
        left = ask_seconds_left(batch_job, environment)
    deadlines = [] if left is None else [time.monotonic() + left]
    deadlines += [] if options.walltime is None else [began + options.walltime]
    return min(deadlines, default=None)


def _work(plan: _Plan, lifeline: int) -> int:
    options = plan.options
    limits = TaskLimits(soft_limits())
    _allow_enough_files(plan.resources.cpus)
    zmq.Context.instance().set(zmq.MAX_SOCKETS, _MOST_SOCKETS)
    uid = os.urandom(8).hex()
    try:
        # In an allocation, wait for a server however long it takes. Started by hand, fail early.
        connection = None if options.allocation else _first_connection(plan.locate)
        if connection and options.pools:
            _require_pools(connection)
        driver = _gpu_driver(plan.resources)
        services = _services(plan, uid, limits, driver)
    except PilotError as error:
        log(str(error))
        return _EXIT_NO_SERVER if isinstance(error, ServerUnavailable) else _EXIT_REFUSED
    profile = _profile(plan, uid, services.peers.contact)
    offered = [counted(profile.cpus, "CPU"), counted(len(profile.gpus), "GPU")]
    log(f"Offering {', '.join(offered)} and {format_size(profile.mem)} of memory.")
    for line in plan.division.described(profile.gpus):
        log(line)
    gpu_reader = GpuReader(driver) if driver else None
    machine = WorkerMachine(profile, time.monotonic(), plan.deadline)
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    shared = None if options.access else plan.folder
    runtime = Runtime(services, machine, plan.locate, shared, gpu_reader)
    left = runtime.run(connection, lifeline)
    if left.farewell:
        _save(left.farewell, plan)
    log(f"Leaving: {left.reason}. {runtime.complaint}".rstrip())
    services.peers.close()
    remove_scratch(plan.scratch)
    return 0


def _first_connection(locate: Callable[[], Access]) -> Connection:
    with interruptible():
        access = locate()
        if connection := _answer(access, _FIRST_PATIENCE):
            return connection
        complaint = explain(access)
        log(f"{complaint} Still trying.")
        if connection := _answer(access, _LAST_PATIENCE):
            return connection
    raise ServerUnavailable(complaint)


def _require_pools(connection: Connection) -> None:
    if features.POOLS not in connection.info.get("features", ()):
        raise Refused(
            "The server is older than this pq, and would ignore the pools. "
            "Run `pq server restart`, which disturbs no task."
        )


def _answer(access: Access, patience: float) -> Connection | None:
    try:
        return dial(access, patience)
    except Crowded:
        raise
    except ServerUnavailable:
        return None


def _services(plan: _Plan, uid: str, limits: TaskLimits, driver: nvml.Driver | None) -> Services:
    options, loop = plan.options, EventLoop(SIGNALS)
    steps = make_local_folder(plan.scratch) if plan.batch_job.has_srun else None
    supervisor = Supervisor(loop, plan.mark_prefix, steps, plan.resources.mem)
    agent_server = AgentServer(loop, supervisor, plan.scratch, plan.mark_prefix)
    fixed = agent_server.variables | {
        "PQ_BATCH_ID": options.batch_id or plan.batch_job.batch_id or ""
    }
    if not options.access:
        fixed["PQ_DIR"] = plan.folder.path
    found, ids = plan.resources.found_gpus, plan.resources.gpus
    node = NodeEnvironment(
        host=os.uname().nodename,
        scratch=plan.scratch,
        agent=agent_server.program,
        gpus=found,
        near_gpus=gpus.nearby_cpus(found, ids) if plan.resources.cores else {},
        is_pinning=bool(plan.resources.cores),
        system=plan.batch_job.system,
        own=plan.environment,
        site=plan.site,
        changes=plan.changes,
        fixed=fixed | gpus.numbering(found, ids),
        first_task_id=plan.first_task_id,
        card_sizes=CardSizes(driver) if driver else None,
    )
    cores = FreeCores(plan.resources.cores, plan.division.cpu_ids, plan.division.pools)
    outputs = Outputs(loop, uid)
    environments, peers = Environments(node), _peers(plan, loop)
    ends_at = plan.deadline and plan.deadline - time.monotonic() + time.time()
    return Services(
        loop, supervisor, cores, environments, outputs, peers, limits,
        has_folders=not options.access, grace=_grace(options), ends_at=ends_at,
        cache_bytes=room_for_values(plan.scratch, plan.resources.mem),
    )  # fmt: skip


def _gpu_driver(resources: NodeResources) -> nvml.Driver | None:
    found = resources.found_gpus
    if not resources.gpus or found.variable != gpus.NVIDIA:
        return None
    try:
        return nvml.Driver((nvidia.ORDER, "PCI_BUS_ID") in found.numbered_by)
    except nvml.NoDriver as error:
        log(f"The use of GPUs will show as unknown: {error}.")
        return None


def _grace(options: WorkerOptions) -> float:
    return GRACE if options.grace is None else options.grace


def _peers(plan: _Plan, loop: EventLoop) -> Peers:
    """Listens for other workers: on `PQ_HOST`, on loopback if all is local, or everywhere."""
    if address := plan.environment.get("PQ_HOST"):
        with contextlib.suppress(OSError):  # it may be meant for the server's host
            return Peers(loop, address)
    is_local = plan.options.declared
    if not plan.options.access:  # an access file's loopback address may be a tunnel
        with contextlib.suppress(PilotError):
            is_local = is_local or all(map(is_loopback, plan.locate().addresses))
    try:
        return Peers(loop, "127.0.0.1" if is_local else None)
    except OSError as error:
        raise Refused(
            f"Cannot listen for other workers: {error.strerror}. Set PQ_HOST to a usable address."
        ) from None


def _profile(plan: _Plan, uid: str, contact: bytes) -> Profile:
    options, resources = plan.options, plan.resources
    return Profile(
        uid=uid,
        host=os.uname().nodename,
        pid=os.getpid(),
        cpus=resources.cpus,
        gpus=resources.gpus,
        mem=resources.mem,
        resources=options.resources,
        tags=options.tags,
        allocs=tuple(pool.name for pool in plan.division.pools) or options.allocs,
        backfill=options.backfill,
        group=options.group or (None if options.allocation else plan.batch_job.batch_id),
        allocation=options.allocation,
        batch_id=options.batch_id or plan.batch_job.batch_id,
        idle_timeout=options.idle_timeout,
        cpu_ids=tuple(sorted(thread_ids(resources.cores))),
        contact=contact,
        place=plan.batch_job.place,
        node_script=plan.node_script,
        pools=plan.division.pools,
        zones=plan.division.zones,
        version=__version__,
        features=tuple(sorted(features.OF_THIS_RELEASE)),
    )


def _allow_enough_files(cpus: int) -> None:
    """Raises the limit on open files as far as needed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096 + 4 * cpus, hard)), hard))


def _save(farewell: Farewell, plan: _Plan) -> None:
    """With a full disk, results are worth waiting for as long as it would take to redo them."""
    results = counted(len(farewell.ended), "result")
    began, has_said = time.monotonic(), False
    patience = max(_FULL_DISK_PATIENCE, sum(ended.duration for ended in farewell.ended))
    until = min(began + patience, plan.deadline or math.inf) if farewell.ended else began
    while True:
        waited = time.monotonic() - began
        aged = tuple(ended._replace(age=ended.age + waited) for ended in farewell.ended)
        try:
            data = wire.pack(farewell._replace(ended=aged))
            write_private(f"{plan.folder.farewells}/{farewell.uid}", data)
            return
        except OSError as error:
            trouble = f"Cannot save {results} in {plan.folder.path}: {error.strerror}."
            is_full = error.errno in NO_SPACE
        if not is_full or time.monotonic() + _SAVE_INTERVAL > until:
            break
        if not has_said:
            log(f"{trouble} Trying again for up to {format_duration(round(until - began))}.")
            has_said = True
        if _is_told_to_end(farewell.reason, _SAVE_INTERVAL):
            break
    if farewell.ended:
        log(f"{trouble} Those tasks will run again.")


def _is_told_to_end(reason: str, seconds: float) -> bool:
    """Whether an ending signal is the reason for leaving, or comes within so many seconds."""
    if any(number.name in reason for number in ENDING_SIGNALS):
        return True
    until = time.monotonic() + seconds
    while signal.sigpending().isdisjoint(ENDING_SIGNALS):  # all threads block them
        if time.monotonic() >= until:
            return False
        pause(0.1)
    return True
