"""Runs a workload through one tool, on the lab's login host: `thrift_tools.py WORKLOAD TOOL SEED`.

Each tool is up, with no nodes, when the clock starts. It stays up until it has given every node
back by itself. Those that decide on a timer do so every second, to suit the short idle time.
"""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time

from thrift_work import CORES, IDLE, NODES, WALLTIME, stages

COMMAND = ["bash", os.path.abspath("task.sh")]


def task(command, argument, inputs=()):
    import subprocess

    subprocess.run([*command, argument], check=True)


@contextlib.contextmanager
def with_pq(work):
    from pilot import Client

    def run():
        jobs = {}
        for stage in work:
            jobs[stage.name] = {
                "command": [*COMMAND, "{entry}"],
                "name": stage.name,
                "each_line": stage.arguments(),
                "cpus": stage.cores,
                "after": jobs.get(stage.after),
            }
        for job in client.submit_many(list(jobs.values()), stdout="none", stderr="none"):
            assert job.wait() == "finished"

    queue = {"backend": "slurm", "partition": "cpu", "cpus": CORES, "walltime": WALLTIME}
    queue |= {"max_allocations": NODES, "max_pending": NODES, "idle_timeout": f"{IDLE}s"}
    os.mkdir("pq")
    with open("pq/queues.yaml", "w") as file:
        json.dump({"queues": {"cpu": queue}}, file)
    with Client("pq") as client:
        assert [each.name for each in client.queues()] == ["cpu"]
        yield run


@contextlib.contextmanager
def with_parsl(work):
    import parsl
    from parsl.addresses import address_by_interface
    from parsl.executors.high_throughput.manager_selector import BlockIdManagerSelector
    from parsl.providers import SlurmProvider

    class Executor(parsl.HighThroughputExecutor):
        def scale_in(self, blocks, max_idletime=None):
            """Told to drop no blocks, it drops all that are starting: a lone task never runs."""
            return super().scale_in(blocks, max_idletime) if blocks else []

    def executor(cores):
        """An executor's slots are all alike, so each size of task has its own."""
        return Executor(
            label=f"cores{cores}",
            address=address_by_interface("eth0"),
            cores_per_worker=cores,
            max_workers_per_node=CORES // cores,
            manager_selector=BlockIdManagerSelector(),  # packs tasks, so that blocks fall idle
            provider=SlurmProvider(
                "cpu", cores_per_node=CORES, init_blocks=0, max_blocks=NODES, walltime=WALLTIME
            ),
        )

    def run():
        futures = {None: []}
        for stage in work:
            app = parsl.python_app(task, executors=[f"cores{stage.cores}"])
            before = futures[stage.after]
            futures[stage.name] = [app(COMMAND, each, inputs=before) for each in stage.arguments()]
        for stage in work:
            for future in futures[stage.name]:
                future.result()

    config = parsl.Config(
        [executor(cores) for cores in sorted({stage.cores for stage in work})],
        strategy="htex_auto_scale",
        strategy_period=1,
        max_idletime=IDLE,
    )
    with parsl.load(config):
        yield run


@contextlib.contextmanager
def with_dask(work):
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    def run():
        """Its futures go when it returns: a worker that holds a result is not given back."""
        futures = {None: []}
        is_mixed = any(stage.cores > 1 for stage in work)
        for stage in work:
            futures[stage.name] = client.map(
                task,
                [COMMAND] * len(stage.seconds),
                stage.arguments(),
                inputs=futures[stage.after],
                key=stage.name,  # Dask learns durations by this name
                resources={"cores": stage.cores} if is_mixed else None,
            )
        awaited = {stage.after for stage in work}
        futures = [futures[stage.name] for stage in work if stage.name not in awaited]
        client.gather(futures)

    cluster = SLURMCluster(
        queue="cpu",
        cores=CORES,
        processes=1,  # threads do for tasks that are commands, and start sooner
        nanny=False,
        memory="8GiB",
        walltime=WALLTIME,
        interface="eth0",
        worker_extra_args=["--resources", f"cores={CORES}", "--no-dashboard"],
        scheduler_options={"dashboard_address": None},
        silence_logs=logging.ERROR,
    )
    with cluster, Client(cluster) as client:
        cluster.adapt(minimum_jobs=0, maximum_jobs=NODES, interval="1s", wait_count=IDLE)
        yield run


def until_released():
    """Slurm's queue must stay empty for a while, as a tool may still buy after the last task."""
    empty_since = time.time()
    while time.time() - empty_since < 3:
        time.sleep(1)
        if subprocess.run(["squeue", "-h"], check=True, capture_output=True).stdout:
            empty_since = time.time()


if __name__ == "__main__":
    workload, tool, seed = sys.argv[1:]
    tools = {"pq": with_pq, "parsl": with_parsl, "dask": with_dask}
    with tools[tool](stages(workload, int(seed))) as run_all:
        began = time.time()
        run_all()
        finished = time.time()
        until_released()
        with open("times", "w") as times:
            json.dump([began, finished], times)
