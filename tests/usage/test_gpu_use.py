"""GPU use and blame, with the real nvidia-ml-py over a stand-in for the driver's library."""

import os
import time
from datetime import datetime

import pytest

import pilot
from tests.support import has_ended, until
from tests.usage.stand_in import CARD, SLEEPING, WORKING, holding, stand_in_driver

WAIT = "until [ -e go ]; do sleep 0.1; done"
NO_MEMORY = "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9 GiB' >&2; exit 1"
MOST = CARD * 9 // 10


@pytest.fixture
def driver(pq, tmp_path):
    pq.start()
    pq.env |= stand_in_driver(tmp_path / "driver")
    return tmp_path / "driver"


def shell(pq, code, *options):
    return pq.submit(*options, "sh", "-c", code)


def until_use(pq, job, **wanted):
    until(lambda: wanted.items() <= (pq.task(job)["use"] or {}).items(), what=wanted)


def test_each_task_shows_its_own_use_and_keeps_its_totals(pq, driver):
    pq.worker("--cpus", 4, "--gpus", 2)
    idle = shell(pq, WAIT, "--gpus", 1)
    works = shell(pq, f"{holding(WORKING, 57)}; {WAIT}", "--gpus", 0.5)
    sleeps = shell(pq, f"{holding(SLEEPING)}; {WAIT}", "--gpus", 0.5)
    plain = shell(pq, WAIT)
    until_use(pq, idle, gpu=0, gpu_mem=0)
    until_use(pq, works, gpu=0.98, gpu_mem=WORKING)
    until_use(pq, sleeps, gpu=0, gpu_mem=SLEEPING)
    assert pq.task(plain)["use"]["gpu"] is None
    (worker,) = pq.json("worker", "list")
    assert (worker["gpus_used"], worker["use"]["gpu"]) == (2, 0.98)
    assert worker["use"]["gpu_mem"] == WORKING + SLEEPING
    assert pq("tasks", works).stdout.split()[-2:] == ["98%", "1.2G"]
    assert "GPU 98%, GPU memory 1.2G" in pq("show", works).stdout
    (pq.cwd / "go").touch()
    pq("wait", "all")
    with pilot.Client(pq.dir) as client:
        tasks = [client.job(job).tasks()[0] for job in (idle, works, sleeps, plain)]
    assert [task.peak_gpu_mem for task in tasks] == [0, WORKING, SLEEPING, None]
    assert [task.gpu_time and True for task in tasks] == [0, True, 0, None]
    assert {task.use for task in tasks} == {None}


@pytest.mark.parametrize("fault", ["mute", "hung", "missing"])
def test_a_driver_that_tells_nothing_gives_unknown_and_stops_nothing(pq, driver, fault):
    (driver / fault).touch()
    pq.worker("--gpus", 1, env={"LD_LIBRARY_PATH": ""} if fault == "missing" else None)
    job = shell(pq, f"{holding(WORKING, 57)}; {WAIT}", "--gpus", 1)
    until(lambda: (pq.task(job)["use"] or {}).get("mem"))
    assert pq("tasks", job).stdout.split()[-2:] == ["?", "?"]
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert (pq.task(job)["gpu_time"], pq.task(job)["peak_gpu_mem"]) == (None, None)


def test_a_gpu_is_found_by_the_beginning_of_its_uuid(pq, driver):
    pq.worker(env={"CUDA_VISIBLE_DEVICES": "GPU-b4eca7c8"})
    job = shell(pq, f"echo 1 {WORKING} 57 > $NVML_FOLDER/$$; {WAIT}", "--gpus", 1)
    until_use(pq, job, gpu=0.98, gpu_mem=WORKING)


def test_a_worker_without_gpus_does_not_load_the_library(pq):
    pq.start()
    log = pq.cwd / "imports"
    with log.open("w") as file:
        pq.worker("--gpus", 0, env={"PYTHONPROFILEIMPORTTIME": "1"}, stderr=file)
    assert "pilot.worker.usage" in log.read_text() and "pynvml" not in log.read_text()


def test_the_task_over_its_share_is_blamed_and_its_victim_runs_again_for_free(pq, driver):
    pq.worker("--cpus", 4, "--gpus", 1)
    greedy = shell(
        pq, f"{holding(MOST)}; echo $$ > greedy; {WAIT}", "--gpus", 0.25, "--mem", "1G,2G"
    )
    until((pq.cwd / "greedy").exists)
    victim = shell(pq, f"! kill -0 $(cat greedy) || {{ {NO_MEMORY}; }}", "--gpus", 0.25)
    pq("wait", victim)
    first, second = pq.json("show", victim)["attempts"]
    assert (
        f"task {greedy}.0 held 126.36G of GPU memory, over its share of 35.1G" in first["message"]
    )
    assert second["state"] == "finished"
    task = pq.task(greedy)
    assert (task["state"], task["reason"], task["attempt"]) == ("failed", "memory", 1)
    assert task["peak_gpu_mem"] == MOST and f"task {victim}.0 ran out" in task["message"]
    assert f"`pq retry {greedy} --gpus 1`" in pq("why", greedy).stdout


def test_nobody_is_ended_for_a_failure_of_another_kind(pq, driver):
    pq.worker("--cpus", 4, "--gpus", 1)
    greedy = shell(pq, f"{holding(MOST)}; {WAIT}", "--gpus", 0.25)
    broken = shell(pq, "until [ -e stop ]; do sleep 0.1; done; exit 3", "--gpus", 0.25)
    until_use(pq, broken, gpu_mem=0)
    until_use(pq, greedy, gpu_mem=MOST)
    (pq.cwd / "stop").touch()
    pq("wait", broken, code=None)
    task = pq.task(broken)
    assert (task["exit_code"], task["attempt"]) == (3, 1) and f"task {greedy}.0" in task["message"]
    (pq.cwd / "go").touch()
    pq("wait", greedy)
    assert "over its share" in pq.task(greedy)["message"]


def test_a_function_call_is_a_victim_like_any_task(pq, driver):
    pq.worker("--cpus", 4, "--gpus", 1)
    greedy = shell(pq, f"{holding(MOST)}; touch holds; {WAIT}", "--gpus", 0.25)
    until((pq.cwd / "holds").exists)

    def train():
        if os.environ["PQ_ATTEMPT"] == "1":
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return "trained"

    with pilot.Client(pq.dir) as client, client.executor(gpus=0.25) as pool:
        assert pool.submit(train).result() == "trained"
    assert pq.task(greedy)["reason"] == "memory"


def test_a_culprit_is_ended_although_its_victim_s_end_has_made_room(pq, driver):
    pq.worker("--cpus", 4, "--gpus", 1)
    ignores = "trap '' TERM; echo $$ > greedy"
    greedy = shell(
        pq, f"{holding(CARD * 7 // 10)}; {ignores}; {WAIT}", "--gpus", 0.25, "--grace", "3s"
    )
    dies = f"until [ -e stop ]; do sleep 0.1; done; rm -f $NVML_FOLDER/$(cat other); {NO_MEMORY}"
    code = f"{holding(CARD // 8)}; ! kill -0 $(cat greedy) || {{ {dies}; }}"
    shell(pq, f"{holding(CARD // 8)}; echo $$ > other; {WAIT}", "--gpus", 0.25)
    until((pq.cwd / "greedy").exists)
    victim = shell(pq, code, "--gpus", 0.25, "--max-restarts", 1)
    until(lambda: pq.json("worker", "list")[0]["use"]["gpu_mem"] == CARD * 7 // 10 + CARD // 8 * 2)
    (pq.cwd / "stop").touch()
    pq("wait", victim)
    first, second = pq.json("show", victim)["attempts"]
    assert pq.task(greedy)["reason"] == "memory"
    ended, started = (datetime.fromisoformat(t[:19]) for t in (first["ended"], second["started"]))
    assert (started - ended).total_seconds() >= 2  # the culprit's grace is not the victim's time


def test_a_warm_process_over_its_share_is_replaced_and_its_later_calls_are_not_blamed(pq, driver):
    pq.worker("--cpus", 4, "--gpus", 1)
    code = f"until [ -e pid ]; do sleep 0.1; done; ! kill -0 $(cat pid) || {{ {NO_MEMORY}; }}"
    victim = shell(pq, code, "--gpus", 0.25, "--max-restarts", 1)

    def hold(size, until_there_is):
        if size:
            (driver / str(os.getpid())).write_text(f"0 {size} 0")
        while not until_there_is.exists():
            time.sleep(0.05)
        return os.getpid()

    with pilot.Client(pq.dir) as client, client.executor(gpus=0.25) as pool:
        bloats = pool.submit(hold, MOST, pq.cwd / "seen")
        until(lambda: pq.json("worker", "list")[0]["use"]["gpu_mem"] == MOST)
        (pq.cwd / "seen").touch()
        (pq.cwd / "draft").write_text(str(bloats.result()))
        later = pool.submit(hold, 0, pq.cwd / "go")
        until(lambda: client.job(victim + 1).tasks("running"))
        (pq.cwd / "draft").rename(pq.cwd / "pid")
        try:
            pq("wait", victim)
        finally:
            (pq.cwd / "go").touch()
        assert later.result() != bloats.result()


def test_an_idle_process_makes_room_for_a_call_beside_a_command(pq, driver):
    pq.worker("--cpus", 4, "--gpus", 1)
    pq.until_state(shell(pq, WAIT, "--gpus", 0.5), "running")
    with (
        pilot.Client(pq.dir) as client,
        client.executor(gpus=0.5) as one,
        client.executor(gpus=0.5) as other,
    ):
        pid = one.submit(os.getpid).result()
        other.submit(os.getpid).result()
        until(lambda: has_ended(pid), timeout=30)  # an idle one goes after a minute anyway
