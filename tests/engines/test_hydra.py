import json
import re
import signal

import pytest

from tests.engines.conftest import QUEUES
from tests.engines.helpers import copy_example, finish, placements, run, start, write
from tests.support import until

SWEEP = ("--multirun", "hydra/launcher=pq", "hydra.sweep.dir=sweep")

# `body` is the task function's. What the launcher returns to the sweeper goes to results.json.
APP = """
import ctypes, json, os, signal, socket, time, hydra
from pathlib import Path
from hydra.core.hydra_config import HydraConfig
from hydra_plugins.pq_launcher import PqLauncher
from omegaconf import OmegaConf

signal.signal(signal.SIGINT, signal.default_int_handler)
OmegaConf.register_new_resolver("twice", lambda x: 2 * x)

def until(condition):
    while not condition():
        time.sleep(0.05)

@hydra.main(version_base="1.2")
def main(config):
    {body}

from pilot.integrations.hydra import TaskLauncher
launch, rows = TaskLauncher.launch, []
def recorded(*arguments, **keywords):
    results = launch(*arguments, **keywords)
    rows.extend([r.cfg.n, r.status.name, str(r._return_value)] for r in results)
    Path("results.json").write_text(json.dumps(rows))
    return results
TaskLauncher.launch = recorded
main()
"""


def app(pq, *lines):
    return "python", write(pq, "app.py", APP.format(body="\n    ".join(lines))), *SWEEP


def results(pq):
    return json.loads((pq.cwd / "results.json").read_text())


@pytest.mark.eight_cpus
def test_the_example_and_eight_runs_at_once_on_slurm(cluster):
    cluster.write_queues(QUEUES.replace("cpus: 2", "cpus: 8"))
    copy_example(cluster, "hydra")
    run(cluster, "python", "train.py", "-m", "gpus=0,1", "rate=0.1,0.5", "hydra.sweep.dir=out")
    places = [r"cn\d with GPUs \[\]"] * 2 + [r"gn\d with GPUs \[\d\]"] * 2
    for number, (loss, place) in enumerate(zip(["0.104", "0.000"] * 2, places, strict=True)):
        assert re.search(
            f"{loss} on {place}", (cluster.cwd / f"out/{number}/train.log").read_text()
        )
    assert placements(cluster) == [("cpu", "cpu", 1)] * 2 + [("gpu", "gpu", 1)] * 2

    command = app(
        cluster,
        "Path(f'{config.n}.began').touch()",
        "until(lambda: len(list(Path().glob('*.began'))) == 8)",
        "return socket.gethostname() + ':' + os.environ['CUDA_VISIBLE_DEVICES']",
    )
    options = ("hydra.launcher.gpus_per_task=1", "hydra.launcher.max_tasks_per_node=4")
    run(cluster, *command, "+n=range(8)", *options)
    everywhere = [f"gn{node}:{gpu}" for node in (1, 2) for gpu in range(4)]
    assert sorted(value for _, _, value in results(cluster)) == everywhere


def test_results_keep_their_order_and_a_run_fails_alone(pq):
    pq.start()
    pq.worker("--cpus", 2)
    command = app(
        pq,
        "Path(f'{config.n}.began').touch()",
        "if config.n == 0: until(Path('2.began').exists)  # so it ends after run 1",
        "if config.n == 2: raise ValueError('diverged')",
        "if config.n == 3: ctypes.string_at(0)",
        "return config.m, HydraConfig.get().job.num",
    )
    _, errors = run(pq, *command, "+n=range(5)", "+m='${twice:${n}}'", code=1)
    found = results(pq)
    assert found[3].pop().count("SIGSEGV") == 1
    assert found == [
        [0, "COMPLETED", "(0, 0)"],
        [1, "COMPLETED", "(2, 1)"],
        [2, "FAILED", "diverged"],
        [3, "FAILED"],
        [4, "COMPLETED", "(8, 4)"],
    ]
    assert "raise ValueError('diverged')" in errors
    assert [task["task"] for task in pq.json("tasks", "last", "--state", "failed")] == [2, 3]


def test_amounts_per_task_are_spread_over_its_nodes_in_every_batch(pq):
    pq.start("queues: {two: {backend: local, nodes: 2, cpus: 4, gpus: 2, mem: 1G}}")
    command = app(
        pq,
        "names = 'PQ_NUM_NODES', 'PQ_CPUS', 'CUDA_VISIBLE_DEVICES'",
        "return ' '.join([str(HydraConfig.get().job.num), *map(os.getenv, names)])",
    )
    amounts = {"nodes": 2, "cpus": 6, "gpus": 4, "mem": "2G"}
    options = [f"hydra.launcher.{name}_per_task={amount}" for name, amount in amounts.items()]
    run(pq, *command, "+n=0,1", "hydra.sweeper.max_batch_size=1", *options)
    assert [value for _, _, value in results(pq)] == ["0 2 3 0,1", "1 2 3 0,1"]
    for option, words in (("cpus_per_task=3", "multiple of 2"), ("alloc=tow", "'two'")):
        _, errors = run(pq, *command, "+n=0", options[0], f"hydra.launcher.{option}", code=1)
        assert words in errors and "Traceback" not in errors


def test_the_limit_per_node_holds_and_ctrl_c_cancels_the_sweep(pq):
    pq.start()
    pq.worker("--cpus", 4)
    command = app(pq, "Path(f'{config.n}.began').touch()", "time.sleep(999)")
    child = start(pq, *command, "+n=range(3)", "hydra.launcher.max_tasks_per_node=2")
    until(lambda: len(list(pq.cwd.glob("*.began"))) == 2)
    until(lambda: pq.json("jobs")[0]["tasks"]["waiting"] == 1)
    assert pq.json("jobs")[0]["tasks"]["running"] == 2
    child.send_signal(signal.SIGINT)
    finish(child, code=-signal.SIGINT)
    assert pq.json("jobs")[0]["tasks"]["canceled"] == 3
