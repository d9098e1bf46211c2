"""Routing queues, limits, and sites that change how one asks."""

import os
import time
from datetime import datetime

import pytest

from tests.support import until

pytestmark = pytest.mark.lab(moms=("cn1", "gn1", "gn2"))

HELD = ("sh", "-c", 'until [ -e "$0" ]; do sleep 0.2; done')

ROUTES = """
set queue cpu from_route_only=true,resources_max.walltime=03:00:00,resources_max.ngpus=0
set queue gpu from_route_only=true,resources_max.walltime=02:00:00,resources_min.ngpus=1
set queue gpu resources_default.ngpus=0
create queue main queue_type=r,route_destinations="cpu,gpu",enabled=true,started=true
create queue theirs queue_type=e,enabled=true,started=true,acl_user_enable=true,acl_users=zshuser
create queue urgent queue_type=e,enabled=true,started=true,priority=200
set server default_queue=main
"""

NO_SELECT = """
if event.job.Resource_List["select"]:
    event.reject("this site takes totals")
"""

# Shows a job only from the fourth time that it is asked, and in a far zone.
CACHED_QSTAT = """#!/bin/bash
real={real}
[[ ${{!#}} == [0-9]* ]] || exec $real "$@"
for word; do
    [[ $word == [0-9]* ]] || continue
    echo >>{folder}/asked.$word
    if (($(wc -l <{folder}/asked.$word) < 4)); then echo "qstat: Unknown Job Id $word"
    else TZ=MST7 $real -xf $word; fi
done
"""


def paused_reason(pq, name):
    until(lambda: pq.queue(name)["state"] == "paused", what=f"the pause of {name}")
    return pq.queue(name)["reason"]


def test_init_and_alloc_test_know_what_lies_behind_a_routing_queue(pq, lab):
    lab.qmgr(ROUTES)
    pq("init")
    queues = pq.json("alloc", "check")["queues"].values()
    found = {(queue["partition"], queue["gpus"]): queue["walltime"] for queue in queues}
    assert found == {("main", 0): 10800, ("main", 4): 7200, ("short", 0): 120}
    assert all(queue["mem"] for queue in queues)
    assert pq("run", "--gpus", 2, "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0,1\n"
    pq("server", "stop")

    pq.queues(good="gpus: 4, nodes: 2", long="walltime: 4h", wide="gpus: 1, nodes: [1, 3]")
    pq("alloc", "test", "good")
    for name, words in (("long", "above the 03:00:00"), ("wide", "there are 2")):
        done = pq("alloc", "test", name, code=1)
        assert words in done.stdout + done.stderr


def test_a_job_that_no_destination_takes_pauses_its_queue_with_the_limit(pq, lab):
    lab.qmgr(ROUTES)
    pq.queues(**dict.fromkeys(("at-once", "later", "forgotten"), "walltime: 4h, max_pending: 1"))

    def submit_while_stopped(name):
        lab.qmgr("set queue main started=false")
        pq.submit("--alloc", name, "true")
        until(lab.jobs, what="the job in the routing queue")
        lab.qmgr("set queue main started=true")

    def check(name):
        assert "walltime=04:00:00 is above the 03:00:00" in paused_reason(pq, name)
        assert len(pq.queue(name)["allocations"]) == 1

    pq.submit("--alloc", "at-once", "true")
    check("at-once")
    submit_while_stopped("later")
    check("later")
    lab.qmgr("set server job_history_enable=false")
    submit_while_stopped("forgotten")
    check("forgotten")


def test_a_site_that_forbids_select(pq, lab):
    lab.hook("totals", "queuejob", NO_SELECT)
    pq.queues(
        chunks="",
        one="omit: select, mem: 500M",
        two="omit: select, partition: gpu, nodes: 2, cpus: 2, gpus: 4",
        packed="omit: select, nodes: 2, max_pending: 1",
    )
    pq.submit("--alloc", "chunks", "true")
    assert "this site takes totals" in paused_reason(pq, "chunks")
    pq("run", "--alloc", "one", "true")

    # Stock PBS packs totals into one chunk, so the test spreads them, as such a site does.
    lab.until_empty()
    lab.qmgr("set queue gpu started=false")
    job = pq.submit("--alloc", "two", "--nodes", 2, "--gpus", 2, "true")
    ((batch_id, asked),) = until(lab.jobs, what="the request").items()
    assert (asked["Resource_List.ncpus"], asked["Resource_List.ngpus"]) == ("4", "8")
    lab.root(f"qalter -l select=2:ncpus=2:ngpus=4 -l place=scatter {batch_id}")
    lab.qmgr("set queue gpu started=true")
    pq("wait", job)
    assert sorted(pq.task(job)["nodes"]) == ["gn1", "gn2"]

    pq.submit("--alloc", "packed", "--nodes", 2, "true")
    until(lambda: "gave 1 of 2 hosts" in pq("alloc", "logs", "packed", code=None).stdout)


def test_a_cached_qstat_in_local_time_costs_no_allocation_even_across_a_restart(pq, lab):
    wrapper = pq.cwd / "bin" / "qstat"
    wrapper.parent.mkdir()
    wrapper.write_text(
        CACHED_QSTAT.format(real=f"{os.environ['PBS_EXEC']}/bin/qstat", folder=pq.cwd)
    )
    wrapper.chmod(0o755)
    pq.env["PATH"] = f"{wrapper.parent}:{pq.env['PATH']}"
    pq.queues(slow=f"setup: 'until [ -e {pq.cwd}/go ]; do sleep 0.2; done', budget: 5")
    lab.qmgr("set queue cpu started=false")
    job = pq.submit("true")
    until(lambda: [each["state"] for each in pq.allocations()] == ["pending"], what="its order")
    pq.kill_server()
    time.sleep(5)  # in the queue, and so not paid for
    began = time.time()
    lab.qmgr("set queue cpu started=true")
    until(lambda: [each["job_state"] for each in lab.jobs().values()] == ["R"], what="PBS's view")
    pq("server", "start")
    until(lambda: [each["state"] for each in pq.allocations()] == ["running"], what="its start")
    started = datetime.fromisoformat(pq.allocations()[0]["started"].replace("Z", "+00:00"))
    assert started.timestamp() > began - 2
    (pq.cwd / "go").touch()
    pq("wait", job)
    until(lambda: [each["state"] for each in pq.allocations()] == ["ended"], what="its end")
    (queue,) = pq.json("report")["queues"]
    assert 0 < queue["node_hours"]["paid"] * 3600 < time.time() - began


def test_an_idle_allocation_makes_way_for_pq_s_own_pending_one(pq, lab):
    lab.qmgr('set queue gpu max_run="[u:PBS_GENERIC=1]"')
    lazy = "idle_timeout: 1h, max_allocations: 1"
    pq.queues(
        a=f"cpus: 2, {lazy}",
        b=f"cpus: 2, {lazy}",
        c=f"partition: gpu, {lazy}",
        d=f"partition: gpu, {lazy}",
    )
    for name in "acbd":  # b waits for a's node, and d for c's place
        pq("run", "--alloc", name, "true")
    assert len(lab.jobs(ended_too=True)) == 4


def test_a_job_shrinks_to_fit_before_a_reservation_and_its_worker_knows(pq, lab):
    start = time.strftime("%Y%m%d%H%M.%S", time.localtime(time.time() + 1200))
    lab.as_user("pbs_rsub", "-R", start, "-D", "10:00:00", "-l", "select=1:ncpus=2:host=cn1")
    until(lambda: "RESV_CONFIRMED" in lab.root("pbs_rstat -f"), what="the reservation")
    pq.queues(q="walltime: 4h, min_walltime: 5m")
    job = pq.submit("--time", "1m", *HELD, "go")
    pq.until_state(job, "running")
    (worker,) = pq.json("worker", "list")
    assert 600 < worker["time_left"] <= 1200
