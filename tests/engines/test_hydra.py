import json
import re
import signal

import pytest

from tests.engines.conftest import QUEUES
from tests.engines.helpers import (
    BAD_ENDS,
    copy_example,
    finish,
    placements,
    run,
    script,
    start,
    write,
)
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


def test_however_a_run_ends_it_fails_alone_and_so_does_the_sweep(pq):
    pq.start()
    pq.worker("--cpus", 1)
    write(pq, "ends.py", BAD_ENDS + "BAD_ENDS.append((int, '0'))")
    command = app(pq, "from ends import BAD_ENDS", "return BAD_ENDS[config.n][0]()")
    _, errors = run(pq, *command, "+n=range(9)", code=1)
    assert "SystemExit(0)" in errors
    assert [status for _, status, _ in results(pq)] == ["FAILED"] * 8 + ["COMPLETED"]


def test_the_launcher_knows_every_option_and_refuses_with_a_reason(pq):
    program = """
        import dataclasses, pilot, pytest
        from omegaconf import OmegaConf
        from pilot.client import keywords
        from pilot.integrations._hydra_options import LauncherOptions, request_of
        from pilot.model.options import KEYWORDS

        options = {*KEYWORDS, *keywords.SubmitOptions.__annotations__}
        options |= keywords.ExecutorOptions.__annotations__.keys()
        missing = options - {field.name for field in dataclasses.fields(LauncherOptions)}
        assert not missing, missing

        def request(**given):
            return request_of(OmegaConf.structured(LauncherOptions(**given)))

        # An option that executors lack must be carried out by the launcher, or be refused.
        for option in options - keywords.ExecutorOptions.__annotations__.keys():
            try:
                assert option not in request(**{option: "1"}).options, option
            except pilot.Refused as error:
                assert f"hydra.launcher.{option} cannot apply: " in str(error)

        assert request(nodes=2, cpus_per_task=6).options == {"nodes": 2, "cpus": 3}
        assert request(nodes_per_task=2, mem_per_task="2G,8G").options["mem"] == (
            "1.000000G,4.000000G"
        )
        for given, words in (
            ({"cpus": 2, "cpus_per_task": 2}, "both cpus_per_task and cpus"),
            ({"resources": {"a": 1}, "resources_per_task": {"b": 1}}, "both"),
            ({"max_parallel": 1, "max_tasks_at_once": 1}, "both"),
            ({"array": "1-3"}, "Sweep over"),
            ({"stdin": "-"}, "Name a file"),
            ({"after": 12.0}, "Quote"),
        ):
            with pytest.raises(pilot.Refused, match=words):
                request(**given)
    """
    script(pq, program)


def launcher(**options):
    return [f"hydra.launcher.{name}={value}" for name, value in options.items()]


def test_runs_get_the_options_of_submit(pq):
    pq.start(f"queues: {{}}\nserver:\n  notify: cat >> {pq.cwd}/notices")
    pq.worker("--cpus", 4)
    (pq.cwd / "elsewhere").mkdir()
    for n in range(2):
        write(pq, f"elsewhere/in.{n}", f"input {n}")
    write(pq, "setup.py", "import os\ndef prepare(word): os.environ['B'] = word")
    command = app(
        pq,
        "print('printed')",
        "return ' '.join([*map(os.getenv, ('PQ_CPUS', 'A', 'B')), os.popen('cat').read()])",
    )
    options = launcher(
        cpus=3, env="{A:a}", cwd="elsewhere", stdin="'in.${oc.select:n}'", name="mine"
    )
    options += launcher(campaign="scan", priority=4, stdout="'log.{task}'", mem="[1G,2G]")
    options += launcher(initializer="setup.prepare", initargs="[b]", notify=True)
    run(pq, *command, "+n=0,1", *options)
    assert [value for _, _, value in results(pq)] == ["3 a b input 0", "3 a b input 1"]
    (job,) = pq.json("jobs", "@scan")
    assert (job["name"], job["priority"], job["state"]) == ("mine", 4, "finished")
    assert (pq.cwd / "elsewhere/log.1").read_text() == "printed\n"
    assert (pq.cwd / "sweep/1/.hydra").is_dir()
    until(lambda: any("job_ended" in path.read_text() for path in pq.cwd.glob("notices")))

    command = app(pq, "Path('rank' + os.environ['RANK']).touch()", "return os.environ['RANK']")
    run(pq, *command, "+n=0", *launcher(each_rank=True, ranks_per_node=2))
    assert results(pq) == [[0, "COMPLETED", "0"]] and (pq.cwd / "rank1").exists()


def test_runs_wait_for_their_own_parents_and_for_one_release(pq):
    pq.start()
    pq.worker("--cpus", 2)
    wait = "until test -e go; do sleep 0.1; done; exit $PQ_TASK_ID"
    parent = pq.submit("--array", "0-1", "--", "sh", "-c", wait)
    command = app(pq, "return Path('go').exists()")
    child = start(pq, *command, "+n=0,1", *launcher(after=f"'{parent}.${{oc.select:n}}'"))
    until(lambda: len(pq.json("jobs")) == 3)
    (pq.cwd / "go").touch()
    finish(child, code=1)
    first, second = results(pq)
    assert first == [0, "COMPLETED", "True"]
    assert second[1] == "FAILED" and "did not start" in second[2]

    options = launcher(after_any=parent, hold=True, begin="1s")
    child = start(pq, *command, "+n=0,1", "hydra.sweeper.max_batch_size=1", *options)
    until(lambda: len(pq.json("jobs")) == 5)
    assert "pq release" in pq("why", "last").stdout
    pq("release", "last")
    finish(child)
    assert len(results(pq)) == 2

    child = start(pq, *command, "+n=0", *options)
    until(lambda: "start after job" in child.stdout.readline())
    child.send_signal(signal.SIGINT)
    finish(child, code=-signal.SIGINT)
    assert pq.json("jobs", "last")[0]["state"] == "canceled"


def test_with_a_key_a_second_sweep_runs_only_what_is_left(pq):
    pq.start()
    pq.worker("--cpus", 1)
    command = app(
        pq,
        "with open('ran', 'a') as file: file.write(str(config.n))",
        "assert config.n == 0 or Path('mended').exists()",
        "return config.n",
    )
    run(pq, *command, "+n=0,1", *launcher(key="scan"), code=1)
    (pq.cwd / "mended").touch()
    run(pq, *command, "+n=0,1", *launcher(key="scan"))
    assert results(pq) == [[0, "COMPLETED", "0"], [1, "COMPLETED", "1"]]
    assert (pq.cwd / "ran").read_text() == "011"
    _, errors = run(pq, *command[:-1], "+n=0", *launcher(key="scan"), code=1)
    assert "hydra.sweep.dir" in errors
