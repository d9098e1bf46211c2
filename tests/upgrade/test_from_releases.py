"""Real processes of each earlier release meet today's, in one environment upgraded in place."""

import shutil

import pytest

from pilot.version import __version__
from tests.cli.helpers import gated
from tests.releases import until_connected
from tests.support import until


def upgrade_and_restart(pq, installed, workers=1):
    installed.upgrade()
    pq("server", "restart")
    return until_connected(pq, workers)


def test_a_hand_started_worker_stays_and_gets_only_what_it_understands(pq, installed, release):
    pq.start()
    old = pq.worker("--cpus", 2)
    running = pq.submit(*gated("go"))
    pq.until_state(running, "running")
    (worker,) = upgrade_and_restart(pq, installed)
    assert (worker["state"], worker["outdated"]) == ("running", True)
    assert f"outdated (pq {release[0]})" in pq("worker", "list").stdout
    assert "older release" in pq("status").stdout

    driver = installed.driver()
    driver("from pilot import Client; future = Client().executor().submit(abs, -1)")
    assert "outdated" in pq.json("jobs", "last")[0]["stuck"]
    assert "function calls" in pq("why", "last").stdout
    assert pq("run", "--array", "1-50", "echo", "{task}").stdout.count("\n") == 50
    pq.worker("--cpus", 1)
    assert driver("future.result(60)") == 1

    (pq.cwd / "go").touch()
    pq("wait", running)
    assert pq.task(running)["attempt"] == 1 and old.poll() is None


def test_an_old_worker_gets_no_job_that_relies_on_the_site_s_scratch(pq, installed):
    pq.start()
    pq.worker("--cpus", 1)
    upgrade_and_restart(pq, installed)
    pq.submit("sh", "-c", "echo $SLURM_TMPDIR/*")
    assert "cannot take the site's scratch variables" in " ".join(pq("why", "last").stdout.split())


def test_an_old_driver_goes_on_with_a_worker_that_has_run_its_calls(pq, installed):
    pq.start()
    pq.worker("--cpus", 1)
    driver = installed.driver()
    driver("import pilot; client = pilot.Client(); pool = client.executor()")
    assert driver("pool.submit(abs, -1).result(60)") == 1
    upgrade_and_restart(pq, installed)
    assert driver("list(pool.map(abs, range(-99, 0), timeout=60))") == list(range(99, 0, -1))
    assert driver("client.executor().submit(abs, -2).result(60)") == 2  # in a new process


def test_what_an_old_driver_imports_later_works_or_says_why_not(pq, installed):
    pq.start()
    pq.worker("--cpus", 1)
    driver = installed.driver()
    driver(f"import pilot; client = pilot.Client(); job = client.submit({gated('go', 'echo hi')})")
    driver("import concurrent.futures as cf; waiter = cf.ThreadPoolExecutor().submit(job.wait)")
    upgrade_and_restart(pq, installed)
    (pq.cwd / "go").touch()
    assert driver("waiter.result(60)") == "finished"

    assert driver("job.logs()") == "hi\n"
    assert driver("client.submit(['echo', '{entry}'], each_line=['a']).wait(60)") == "finished"
    assert driver("client.load_queues({'queues': {}})") is None
    assert driver("[len(each) for each in (client.workers(), job.tasks())]") == [1, 1]
    driver("from pilot.integrations._pools import Pools")  # as its Hydra launcher does
    for line in ("client.executor()", "pilot.AsyncClient", "Pools(client, 'a').submit({}, int)"):
        assert "pq was upgraded" in driver(line)
    pq("server", "stop")
    assert driver("client.submit(['true']).id") == 3  # it starts a server of the new release
    assert pq.json("server", "status")["version"] == __version__


def test_nothing_breaks_between_the_upgrade_and_the_restart(pq, installed, release):
    pq.start()
    old = pq.worker("--cpus", 2, "--tag", "old")
    installed.upgrade()
    assert pq.json("server", "status")["version"] == release[0]
    new = pq.worker("--cpus", 1, "--tag", "new")
    hosts = pq("run", "--nodes", 2, "--each-node", "sh", "-c", "echo $PQ_NODE_RANK").stdout
    assert sorted(hosts.split()) == ["0", "1"]

    # The old server sends the old worker its first function call, and so makes it import.
    driver = installed.driver()
    driver("from pilot import Client; future = Client().executor(tags='old').submit(abs, -1)")
    until(lambda: pq("events").stdout.count('"task_started", "job": 2') > 1, what="its return")
    pq("server", "restart")
    assert [worker["outdated"] for worker in until_connected(pq, 2)] == [True, False]
    pq.worker("--cpus", 1, "--tag", "old")
    assert driver("future.result(60)") == 1
    assert driver("Client().executor(tags='new').submit(abs, -2).result(60)") == 2
    assert old.poll() is None and new.poll() is None


def test_a_new_executor_refuses_what_the_old_server_cannot_do(pq, installed):
    pq.start()
    installed.upgrade()
    driver = installed.driver()
    driver("import pilot; pool = pilot.Client().executor(max_parallel=1, no_check=True)")
    driver("first = pool.submit(abs, -1)")
    assert "has no futures" in driver("str(pool.submit(abs, first).exception())")
    driver("import unittest; refusal = unittest.TestCase().assertRaisesRegex")
    driver("_ = refusal(pilot.Refused, 'has no limits', pool.options(priority=1).submit, abs, 1)")
    assert driver("first.cancel()")


def test_a_local_allocation_is_replaced_for_function_calls(pq, installed):
    pq.start("queues: {here: {backend: local, cpus: 2, max_allocations: 1, idle_timeout: 1h}}")
    running = pq.submit(*gated("go"))
    pq.until_state(running, "running")
    upgrade_and_restart(pq, installed)
    driver = installed.driver()
    driver("from pilot import Client; future = Client().executor().submit(abs, -1)")
    until(lambda: pq.json("worker", "list")[0]["state"] == "draining", what="the drain")
    assert "being drained" in pq("why", "last").stdout
    (pq.cwd / "go").touch()
    assert driver("future.result(60)") == 1
    assert (pq.task(running)["state"], pq.task(running)["attempt"]) == ("finished", 1)


@pytest.mark.parametrize("fate", ["deleted", "put back"])
def test_an_old_worker_of_a_folder_that_was_replaced_is_told_so(pq, installed, fate):
    pq.start()
    with open(log := pq.cwd / "worker.log", "w") as file:
        worker = pq.worker("--cpus", 1, stderr=file)
    copy = pq.cwd / "copy"
    pq.kill_server()
    shutil.copytree(pq.dir, copy)
    for _ in range(2):
        pq("server", "start")
        until_connected(pq, 1)
        pq.kill_server()
    shutil.rmtree(pq.dir)
    installed.upgrade()
    if fate == "put back":
        copy.rename(pq.dir)
    pq.start()
    job = pq.submit("true")
    worker.wait(60)
    assert fate in log.read_text()
    assert (pq.task(job)["state"], pq.task(job)["attempt"]) == ("waiting", 0)


def test_a_purchase_that_the_old_server_could_not_make_is_made_after_the_restart(pq, installed):
    pq.start("{queues: {here: {backend: local, cpus: 1}}, server: {poll_interval: 1s}}")
    installed.upgrade()
    job = pq.submit("true")
    until(pq.allocations, what="the old server's try")
    pq("server", "restart")
    pq("wait", job)
